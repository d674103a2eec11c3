"""A directory of checkpoints named ckpt-STEP. Each is complete once its index file exists."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from ctx_tf.runtime.tensorflow_errors import describe_error
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import (
    DIGEST_LENGTH,
    hash_file,
    use_glob_safe_path,
    write_atomically,
    write_text,
)

_FILE_NAME = re.compile(r"ckpt-(\d+)(\.index|\.data-.*|_temp.*)")


class Checkpoints:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _list_files(self) -> list[tuple[int, Path]]:
        paths = sorted(self.directory.iterdir()) if self.directory.is_dir() else []
        return [(int(match[1]), x) for x in paths if (match := _FILE_NAME.fullmatch(x.name))]

    def list_steps(self) -> list[int]:
        return sorted(step for step, path in self._list_files() if path.suffix == ".index")

    def get_prefix(self, step: int) -> str:
        return str(self.directory / f"ckpt-{step}")

    def save(self, checkpoint: tf.train.Checkpoint, step: int, max_to_keep: int) -> None:
        """Removes older checkpoints only after the new one is complete."""
        try:
            checkpoint.write(self.get_prefix(step))
        except tf.errors.OpError as error:
            raise UserError(
                f"Cannot save {self.get_prefix(step)}: {describe_error(error.message)}. "
                "Earlier checkpoints are intact."
            ) from error
        finally:
            self.remove_except(self.list_steps()[-max_to_keep:])
        # For tf.train.latest_checkpoint.
        write_text(self.directory / "checkpoint", f'model_checkpoint_path: "ckpt-{step}"\n')

    def copy(self, step: int, target: Checkpoints) -> None:
        for _, path in sorted(file for file in self._list_files() if file[0] == step):
            with write_atomically(target.directory / path.name) as stage:
                shutil.copyfile(path, stage)

    def remove_except(self, steps: list[int]) -> None:
        """Removes the other checkpoints, index first, and the files of an interrupted save."""
        for step, path in reversed(self._list_files()):
            if path.is_dir():
                shutil.rmtree(path)
            elif step not in steps:
                path.unlink()

    def restore(self, checkpoint: tf.train.Checkpoint, step: int) -> None:
        """Every variable of `checkpoint.model` must be stored. The optimizer's need not be."""
        try:
            with use_glob_safe_path(self.directory) as directory:
                prefix = Checkpoints(directory).get_prefix(step)
                status = tf.train.Checkpoint(model=checkpoint.model).read(prefix).expect_partial()
                status.assert_existing_objects_matched()
                if hasattr(checkpoint, "optimizer"):
                    checkpoint.read(prefix).expect_partial()
        except tf.errors.ResourceExhaustedError, tf.errors.PermissionDeniedError:
            raise
        except (AssertionError, ValueError) as error:
            raise UserError(
                f"{self.get_prefix(step)} is corrupt, or does not fit the model in params.yaml."
            ) from error
        except (tf.errors.OpError, IndexError, RuntimeError) as error:
            earlier = [other for other in self.list_steps() if other < step]
            advice = f" Delete its files to go back to step {earlier[-1]}." if earlier else ""
            raise UserError(f"{self.get_prefix(step)} is corrupt.{advice}") from error


class StoredCheckpoint(NamedTuple):
    name: str  # "latest" or "best"
    checkpoints: Checkpoints
    step: int

    def compute_digest(self) -> str:
        """Identifies the weights: the index file holds a checksum of every tensor."""
        return hash_file(Path(f"{self.checkpoints.get_prefix(self.step)}.index"))[:DIGEST_LENGTH]
