"""Comparison of trained models."""

from __future__ import annotations  # Lets `inspect.signature` work without the slow imports.

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from ctx_tf.api.arguments import Options, PathLike, parse_path, parse_paths, translate_os_errors

if TYPE_CHECKING:
    from ctx_tf.evaluation.comparison import Comparison


@translate_os_errors()
def compare(
    model_dirs: Sequence[PathLike],
    data: PathLike | None = None,
    *,
    split: str | None = None,
    checkpoint: str = "latest",
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Compares models with the first one, on the images that none of them was trained on.

    `data` and `split` default to those of `evaluate` for the first model. `options` apply to every
    model. With `output`, it also writes comparison.json there.
    """
    from ctx_tf.configs.resolver import parse_request
    from ctx_tf.training.compare import compare_models
    from ctx_tf.training.model_directory import ModelDirectory

    return compare_models(
        [ModelDirectory(path) for path in parse_paths(model_dirs)],
        None if data is None else parse_path(data),
        split,
        checkpoint,
        parse_request(**options),
        None if output is None else parse_path(output),
    )
