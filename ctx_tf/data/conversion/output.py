"""Replaces an earlier conversion atomically, and never touches a file that is not part of one."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ctx_tf.data.dataset import MANIFEST, is_converted_dataset, is_dataset_file
from ctx_tf.utils.directory_walk import is_os_metadata
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import PARTIAL_PREFIX, write_atomically


def check_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise UserError(f"{target} is a file. Choose a new directory for the output.")
    is_conversion = is_converted_dataset(target)
    for name in sorted(path.name for path in target.iterdir()):
        if (
            not (is_conversion and is_dataset_file(name))
            and not is_os_metadata(name)
            and not name.startswith(PARTIAL_PREFIX)
        ):
            raise UserError(
                f"{target} holds {name}, which no conversion wrote. "
                "Choose a new or empty directory for the output."
            )


def create_temporary_directory(target: Path) -> tempfile.TemporaryDirectory[str]:
    """Creates a hidden directory on the file system of `target`, which outlasts its replacement."""
    parent = target if _must_stay(target) else next(x for x in target.parents if x.is_dir())
    return tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent)


@contextlib.contextmanager
def replace_dataset(target: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files replace those of `target` if the block succeeds."""
    if _must_stay(target):
        # The manifest is removed first and added last, so that a mixture of old and new shards is
        # never a dataset.
        with create_temporary_directory(target) as stage_name:
            yield Path(stage_name)
            check_replaceable(target)
            for path in sorted(target.iterdir(), key=lambda path: path.name != MANIFEST):
                if is_dataset_file(path.name):
                    path.unlink()
            for path in sorted(Path(stage_name).iterdir(), key=lambda path: path.name == MANIFEST):
                path.rename(target / path.name)
        return
    with contextlib.ExitStack() as cleanup, write_atomically(target) as stage:
        stage.mkdir()
        yield stage
        check_replaceable(target)
        if target.exists():  # It is deleted only after the new directory has its name.
            trash = cleanup.enter_context(create_temporary_directory(target))
            target.rename(Path(trash, target.name))


def _must_stay(target: Path) -> bool:
    """A mount point and the working directory cannot be replaced by renaming."""
    return target.is_mount() or target == Path.cwd()
