"""Output directories that hold the files of one run, beside any files of the user's.

A manifest lists the SHA-256 of each file that the last run wrote. Only a file that still has that
digest is replaced or removed.
"""

import contextlib
import json
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import PARTIAL_PREFIX, hash_file, write_json
from ctx_tf.utils.output_files import get_manifest_name
from ctx_tf.utils.stored_formats import report_corruption


class OutputDirectory:
    def __init__(self, path: Path, mode: str, owned_names: Collection[str] = ()) -> None:
        """Each `mode` has its own manifest. Files in `owned_names` are replaceable without one."""
        self.path = path
        self._manifest = path / get_manifest_name(mode)
        self._owned_names = owned_names

    def check_replaceable(self, names: Collection[str]) -> None:
        """Rejects the directory if any of these relative paths is taken by a foreign file."""
        self._reject_foreign(names, self._find_previous_files(names))

    @contextlib.contextmanager
    def replace_files(self) -> Iterator[Path]:
        """Yields an empty directory, whose files replace the previous run's if the block ends."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=self.path) as stage:
                yield Path(stage)
                self._publish(Path(stage))
        finally:
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def _publish(self, stage: Path) -> None:
        files = (path for path in stage.rglob("*") if path.is_file())
        digests = {path.relative_to(stage).as_posix(): hash_file(path) for path in files}
        previous = self._find_previous_files()
        self._reject_foreign(digests, previous)
        for name in previous:
            (self.path / name).unlink()
        # The manifest precedes its files, so an interrupted run leaves none that looks foreign.
        write_json(self._manifest, digests)
        for name in digests:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).replace(self.path / name)
        parents = {parent for name in previous for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):  # It still holds files.
                (self.path / parent).rmdir()

    def _find_previous_files(self, names: Collection[str] | None = None) -> set[str]:
        """The unchanged files of the previous run, optionally only those among `names`."""
        unchanged = {name for name in self._owned_names if (self.path / name).is_file()}
        if not self._manifest.is_file():
            return unchanged
        root = self.path.resolve()
        with report_corruption(self._manifest, "Choose another output directory."):
            for name, digest in json.loads(self._manifest.read_bytes()).items():
                path = self.path / name
                if (
                    (names is None or name in names)
                    and path.is_file()
                    and path.resolve().is_relative_to(root)
                    and hash_file(path) == digest
                ):
                    unchanged.add(name)
        return unchanged

    def _reject_foreign(self, names: Collection[str], previous: Collection[str]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose a directory for the output.")
        for name in names:
            if name not in previous and (self.path / name).exists(follow_symlinks=False):
                raise UserError(
                    f"{self.path / name} would be overwritten, but ctx-tf did not write it or it "
                    "has been edited. Move it, or choose another output directory."
                )
