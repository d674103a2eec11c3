"""The files of a raw dataset, listed once."""

from collections.abc import Collection
from pathlib import Path, PurePath

from ctx_tf.data.conversion.splits import SplitNames
from ctx_tf.data.dataset import MANIFEST, is_converted_dataset, is_dataset_file
from ctx_tf.utils.directory_walk import LABELS_MARKER, walk_directory
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import path_exists
from ctx_tf.utils.output_files import DOCUMENT_FILES, SAVED_MODEL_FILE, get_manifest_name

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".webp", ".gif", ".avif", ".heic", ".jp2", ".pgm", ".ppm"}

_ARCHIVE_SUFFIX = ".zip"
_RECORD_SUFFIXES = (".record", ".tfrec")
_DOCUMENT_SUFFIXES = (".csv", ".json", ".tsv", ".xml")  # Such a file may describe a whole split.
_LABEL_SUFFIXES = (*_DOCUMENT_SUFFIXES, ".txt", ".yaml", ".yml")
_LABELME_PREFIX_BYTES = 4096

# What ctx-tf and other tools write, which users often keep inside their data.
_ULTRALYTICS_RUNS = {("runs", task) for task in ("detect", "obb", "pose", "segment")}
_SAVED_MODEL_DIRECTORIES = ("assets", "assets.extra", "variables")
_PREDICT_MANIFEST = get_manifest_name("predict")


class Source:
    """A directory of images and annotations, or the zip archives that hold them.

    Attributes:
        path: The directory or archive, resolved.
        root: The directory that `files` are relative to.
        files: Every file but hidden ones, OS metadata and outputs, in a fixed order.
        images: The image files.
        records: The TFRecord files.
        archives: The zip files, if there are no images outside them.
        skipped_prelabels: The datasets that `predict --labels` wrote beside other files, and that
            are still in its output directory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.skipped_prelabels: list[Path] = []
        if path.is_dir():
            self.root = self.path
            files = list(walk_directory(self.root, self._select_outputs))
            if not files and len(self.skipped_prelabels) == 1:
                files = list(walk_directory(self.skipped_prelabels.pop()))
        elif path.is_file() and path.suffix.lower() == _ARCHIVE_SUFFIX:
            # The name of a link counts, since a download cache stores its target under a digest.
            self.root = path.parent.resolve()
            self.path = self.root / path.name
            files = [self.path]
        else:
            cause = "is a file" if path_exists(path) else "does not exist"
            raise UserError(
                f"{path} {cause}. Give the directory or .zip file that holds the images and labels."
            )
        self.images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        self.records = [file for file in files if is_record_file(file)]
        stems = {image.stem for image in self.images}
        self.files = [x for x in files if x.name not in DOCUMENT_FILES or x.stem in stems]
        archives = self.list_files(_ARCHIVE_SUFFIX)
        self.archives = archives if archives and not self.has_unpacked_images() else []

        label_directories = {file.parent for file in self.list_files(*_LABEL_SUFFIXES)}
        documents = [x for x in self.list_files(*_DOCUMENT_SUFFIXES) if x.stem not in stems]
        self._split_names = SplitNames(
            image_directories=map(self.parts, {image.parent for image in self.images}),
            other_paths=map(self.parts, [*label_directories, *documents, *self.records]),
        )

    def list_files(self, *suffixes: str) -> list[Path]:
        """Returns the files with one of these lower-case suffixes, in any letter case."""
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def parts(self, path: Path) -> tuple[str, ...]:
        """Returns the components of `path` relative to the root."""
        return path.parts[len(self.root.parts) :]

    def split(self, path: Path) -> str | None:
        """Returns the split that a directory, or a file of many images, is named for or lies in."""
        return self._split_names.get_split(self.parts(path))

    def has_unpacked_images(self) -> bool:
        """Whether any image is a file, or may be embedded in a TFRecord or LabelMe file."""
        return bool(self.images or self.records) or any(map(_is_labelme, self.list_files(".json")))

    def _select_outputs(self, directory: Path, names: Collection[str]) -> Collection[str]:
        """Selects the entries that a tool wrote, and none of the user's files beside them."""
        if directory == self.root:
            return ()
        if "pyvenv.cfg" in names or directory.parts[-2:] in _ULTRALYTICS_RUNS:
            return names
        if LABELS_MARKER in names and (directory.parent / _PREDICT_MANIFEST).exists():
            self.skipped_prelabels.append(directory)
            return names
        if MANIFEST in names and is_converted_dataset(directory):
            return [name for name in names if is_dataset_file(name)]
        return _SAVED_MODEL_DIRECTORIES if SAVED_MODEL_FILE in names else ()


def is_record_file(path: PurePath) -> bool:
    """True for train.record, train.tfrecord-00000-of-00010 and train-00000-of-00010."""
    suffix = path.suffix.lower()
    return suffix.startswith(_RECORD_SUFFIXES) or (not suffix and "-of-0" in path.name)


def _is_labelme(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(_LABELME_PREFIX_BYTES)
    return b'"shapes"' in prefix or b'"imageData"' in prefix
