"""The argument of every reader: the source, its image index, the log and shared file access."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND, ImageIndex, ImageReference
from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.readers.mask_files import MaskFile
from ctx_tf.data.conversion.readers.parsing import ObjectHook, read_json, read_xml
from ctx_tf.data.conversion.readers.signatures import (
    JsonSignature,
    read_json_signature,
    read_xml_root_tag,
)
from ctx_tf.data.conversion.source import Source
from ctx_tf.data.conversion.splits import infer_split, is_split_name

_ANNOTATION_NAME = re.compile("annotation|instances|coco", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, slots=True)
class SidecarFile[Content]:
    """A parsed annotation file of one image."""

    path: Path
    content: Content
    scores: list[float | None]  # the confidence of each object, if it has one


@dataclasses.dataclass
class ReaderContext:
    """Each reader gets a copy with its own `log`. The copies share the other fields.

    A JSON or XML file is sampled once for all readers, and parsed only by a reader whose keys or
    root tag it has.
    """

    source: Source
    index: ImageIndex
    log: ConversionLog
    is_format_forced: bool = False  # `--format` selected this reader
    mask_files: dict[Path, MaskFile] = dataclasses.field(default_factory=dict)  # not in `index`
    accepted_scored_paths: set[Path] = dataclasses.field(default_factory=set)
    skipped_scored_paths: set[Path] = dataclasses.field(default_factory=set)
    _get_json_signature: Callable[[Path], JsonSignature] = dataclasses.field(
        default_factory=lambda: functools.cache(read_json_signature)
    )
    _get_xml_root_tag: Callable[[Path], str] = dataclasses.field(
        default_factory=lambda: functools.cache(read_xml_root_tag)
    )

    def iterate_json_files(
        self,
        *key_sets: Collection[str],
        top_level_type: type = dict,
        is_sidecar: bool = False,
        object_hook: ObjectHook | None = None,
    ) -> Iterator[tuple[Path, Any]]:
        """Yields the path and the document of each JSON file that has one of `key_sets`.

        A key set matches if all of its keys occur, at any depth, in the first 256 KiB or the last
        64 KiB; "key[]" also requires an array as the value. A matching file that cannot be parsed
        is logged as a problem. So is a truncated file that has any of the keys or the name of an
        annotation file: with `is_sidecar`, the stem of an image.
        """
        all_keys = {key for keys in key_sets for key in keys}
        for path in self.source.list_files(".json"):
            document = None
            with self.log.reading(path):
                signature = self._get_json_signature(path)
                if signature.top_level_type not in (top_level_type, None):
                    continue
                if any(map(signature.keys.issuperset, key_sets)) or (
                    signature.is_truncated
                    and (all_keys & signature.keys or self._has_annotation_name(path, is_sidecar))
                ):
                    document = read_json(path, object_hook)
            if isinstance(document, top_level_type):
                yield path, document

    def iterate_xml_files(
        self, root_tag: str, *, is_sidecar: bool = False
    ) -> Iterator[tuple[Path, ElementTree.Element]]:
        """Yields the path and the root element of each XML file whose root is `root_tag`.

        Tags are in lower case and have no namespace. A matching file that cannot be parsed is
        logged as a problem, as is a file with no element and the name of an annotation file.
        """
        for path in self.source.list_files(".xml"):
            root = None
            with self.log.reading(path):
                tag = self._get_xml_root_tag(path)
                is_truncated = root_tag.startswith(tag) and path.stat().st_size < 2**20
                if tag == root_tag or (
                    is_truncated and self._has_annotation_name(path, is_sidecar)
                ):
                    root = read_xml(path)
            if root is not None and root.tag == root_tag:
                yield path, root

    def find_sidecar_images(self, stated_paths: dict[Path, str]) -> dict[Path, Path]:
        """Maps one-image annotation files to their images, and logs those that have none.

        `stated_paths` maps each annotation file to the image path that it states, or to "".
        """
        references = [ImageReference(*item, is_sidecar=True) for item in stated_paths.items()]
        images = {}
        for path, image in zip(
            stated_paths, self.index.resolve_references(references, self.log), strict=True
        ):
            if image:
                images[path] = image
            else:
                self.log.omit(path, IMAGE_NOT_FOUND)
        return images

    def skip_detections(self, path: Path, scores: Iterable[float | None]) -> bool:
        """Returns whether to skip `path`, a file or a directory, as the output of a model.

        `scores` has the confidence of each of its objects, or None for an object without one.
        Format detection runs the readers again, with `path` accepted, if it is needed as labels.
        """
        has_fraction = False
        for score in scores:
            if score is None:
                return False
            has_fraction |= score not in (0, 1, 100)
        if has_fraction and path in self.accepted_scored_paths:
            self.log.repair(path, "scored detections read as labels, since there are no others")
            return False
        if has_fraction:
            self.skipped_scored_paths.add(path)
        return has_fraction

    def drop_detection_directories[Content](
        self, files: Sequence[SidecarFile[Content]]
    ) -> dict[Path, Content]:
        """Returns the content of `files` by path, after `skip_detections` on each directory."""
        scores: dict[Path, list[float | None]] = collections.defaultdict(list)
        for file in files:
            scores[file.path.parent] += file.scores
        skipped = {path for path in scores if self.skip_detections(path, scores[path])}
        return {file.path: file.content for file in files if file.path.parent not in skipped}

    def _has_annotation_name(self, path: Path, is_sidecar: bool) -> bool:
        if is_sidecar:
            return self.index.has_image(path.stem)
        is_blank_split_file = infer_split([path.stem]) and not path.stat().st_size
        return bool(
            _ANNOTATION_NAME.search(path.stem) or is_split_name(path.stem) or is_blank_split_file
        )
