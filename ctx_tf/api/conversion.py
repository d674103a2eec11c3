"""Dataset conversion."""

from __future__ import annotations  # Lets `inspect.signature` work without the slow imports.

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctx_tf.data.dataset import Dataset


from ctx_tf.api.arguments import PathLike, parse_path, translate_os_errors


@translate_os_errors()
def convert(data: PathLike, output: PathLike, *, format: str | None = None) -> Dataset:
    """Writes labelled images as TFRecords and dataset.json.

    Args:
        data: A directory of images and annotations, or a zip archive of one.
        output: A new or empty directory, or an earlier conversion.
        format: The name of the annotation format. None detects it.
    """
    from ctx_tf.data.conversion.converter import convert_dataset

    return convert_dataset(parse_path(data), parse_path(output), format)
