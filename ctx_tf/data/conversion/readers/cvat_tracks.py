"""Conversion of the tracks of "CVAT for video" to the image elements of "CVAT for images"."""

import bisect
import collections
import functools
import itertools
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from ctx_tf.data.conversion.errors import InvalidInputError
from ctx_tf.data.conversion.image_index import IMAGE_NOT_FOUND, get_natural_sort_key
from ctx_tf.data.conversion.readers.context import ReaderContext
from ctx_tf.data.conversion.readers.parsing import get_field, parse_flag, parse_number

_FRAME_STEM = re.compile(r"frame_(\d{6,9})", re.IGNORECASE)
_FRAME_STEP = re.compile(r"step\s*=\s*([1-9]\d{0,8})")


class FrameFinder:
    """Finds the image of each frame, since a track states only frame numbers."""

    def __init__(self, context: ReaderContext) -> None:
        self.context = context

    def number_frames(self, path: Path, root: Element) -> list[tuple[int, Path]]:
        """Returns the frame number and the image of each frame of the file at `path`.

        CVAT names frames `frame_000000`. Images with other names, or numbered from 1, are taken
        in order if there is exactly one for each frame.
        """
        images = self._list_nearby_images(path)
        frames = _parse_frame_range(root)
        matches = [(_FRAME_STEM.fullmatch(image.stem), image) for image in images]
        numbered = [(int(match[1]), image) for match, image in matches if match]
        numbers = {number for number, _ in numbered}
        is_one_based = frames and frames[0] not in numbers and frames[-1] + 1 in numbers
        if numbered and not is_one_based:
            return [item for item in numbered if not frames or item[0] in frames]
        if not frames or len(images) != len(frames):
            raise InvalidInputError(
                f"its tracks need the video's frames, but the {len(images):,} images near it are "
                "neither numbered as CVAT numbers them (frame_000000) nor one for each frame. "
                "Export it again with 'Save images'."
            )
        self.context.log.repair(path, "images matched to frames in the order of their names")
        # CVAT sorts the files of an image task lexicographically by default.
        is_image_task = root.findtext("meta/*/mode") == "annotation"
        get_sort_key = str if is_image_task else get_natural_sort_key
        ordered = sorted(images, key=lambda image: get_sort_key(str(image)))
        return list(zip(frames, ordered, strict=True))

    def _list_nearby_images(self, path: Path) -> list[Path]:
        """Prefers the file's own directory, then a directory with its stem, then its ancestors."""
        by_ancestor, by_directory_name = self._image_groups
        is_only_file = self._xml_file_counts[path.parent] == 1
        groups = [
            by_ancestor.get(path.parent) if is_only_file else None,
            by_directory_name.get(path.stem),
            *map(by_ancestor.get, path.parents),
        ]
        return next(filter(None, groups), [])

    @functools.cached_property
    def _xml_file_counts(self) -> collections.Counter[Path]:
        return collections.Counter(path.parent for path in self.context.source.list_files(".xml"))

    @functools.cached_property
    def _image_groups(self) -> tuple[dict[Path, list[Path]], dict[str, list[Path]]]:
        by_ancestor: dict[Path, list[Path]] = collections.defaultdict(list)
        by_directory_name: dict[str, list[Path]] = collections.defaultdict(list)
        source = self.context.source
        for directory, group in itertools.groupby(self.context.index.images, lambda p: p.parent):
            images, names = list(group), source.parts(directory)
            for depth in range(len(names) + 1):
                by_ancestor[source.root.joinpath(*names[:depth])] += images
            for name in set(names):
                by_directory_name[name] += images
        return by_ancestor, by_directory_name


def convert_tracks_to_images(path: Path, root: Element, finder: FrameFinder) -> list[Element]:
    """Returns an <image> for each frame that has a file. A frame with no shape has no objects."""
    source, log = finder.context.source, finder.context.log
    subsets = {track.get("subset") for track in root.iterfind("track")}
    subsets |= {subset.text for subset in root.iterfind("meta/project/tasks/task/subset")}
    task_sizes = {
        task.findtext("id"): _get_size(task) for task in root.iterfind("meta//tasks/task")
    }
    size = {} if task_sizes else _get_size(root.find("meta"))
    images: dict[tuple[str | None, int], Element] = {}
    for number, file in finder.number_frames(path, root):
        subset = file.parent.name if file.parent.name in subsets else None
        name = "/".join(source.parts(file))
        if (other := images.get((subset, number))) is not None:
            raise InvalidInputError(
                f"frame {number} could be {other.get('name')} or {name}. "
                "Put each XML file into one directory with its own frames."
            )
        images[subset, number] = Element("image", {"name": name, **size})

    numbers = sorted({number for _, number in images})
    missing_numbers = set()
    for track in root.iterfind("track"):
        shapes = [(int(parse_number(get_field(s.attrib, "frame"))), s) for s in track]
        _check_interpolated(track, shapes, numbers)
        for number, shape in shapes:
            if parse_flag(shape.get("outside")):
                continue
            image = images.get((track.get("subset"), number), images.get((None, number)))
            if image is None:
                missing_numbers.add(number)
                continue
            shape.attrib |= {k: v for k, v in track.attrib.items() if k in ("label", "group_id")}
            image.attrib |= task_sizes.get(track.get("task_id"), {})
            image.append(shape)
    for number in sorted(missing_numbers):
        log.omit(path, IMAGE_NOT_FOUND, f"frame {number}")
    return list(images.values())


def _get_size(parent: Element | None) -> dict[str, str]:
    """Returns the `width` and `height` attributes of the frames of the task under `parent`."""
    sides = () if parent is None else parent.iterfind(".//original_size/*")
    return {side.tag: side.text or "" for side in sides}


def _parse_frame_range(root: Element) -> range:
    """Returns the frames of a task or a job, and an empty range for a project."""
    start = int(parse_number(root.findtext("meta/*/start_frame") or 0))
    match = _FRAME_STEP.search(root.findtext("meta/*/frame_filter", ""))
    step = int(match[1]) if match else 1
    if stop := root.findtext("meta/*/stop_frame"):
        return range(start, int(parse_number(stop)) + 1, step)
    return range(start, start + step * int(parse_number(root.findtext("meta/*/size") or 0)), step)


def _check_interpolated(
    track: Element, shapes: list[tuple[int, Element]], frame_numbers: list[int]
) -> None:
    """CVAT exports a shape on every frame. Without one, a visible object would be background."""
    for (number, shape), (next_number, _) in itertools.pairwise(shapes):
        index = bisect.bisect_right(frame_numbers, number)
        has_gap = index < len(frame_numbers) and frame_numbers[index] < next_number
        if has_gap and not parse_flag(shape.get("outside")):
            raise InvalidInputError(
                f"track {track.get('id')} has no shape on frame {frame_numbers[index]}, between "
                f"frames {number} and {next_number}. Export it from CVAT, which interpolates."
            )
