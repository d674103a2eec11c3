"""Runs a predictor over files or a dataset, and writes detections, drawings and labels."""

import contextlib
import dataclasses
import itertools
import json
import os
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from PIL import Image
from rich.progress import Progress

from ctx_tf.images.drawing import draw_detections
from ctx_tf.images.loading import load_upright_rgb
from ctx_tf.serving import predict_output
from ctx_tf.serving.inputs import InputImage, Inputs, collect_inputs
from ctx_tf.serving.predictor import MAX_CONCURRENT_IMAGES, Predictor
from ctx_tf.serving.prelabels.formats import LabelFormat, LabelledImage, get_label_format
from ctx_tf.serving.prelabels.writer import LabelWriter, open_label_writer
from ctx_tf.utils.console import create_progress_bar, logger
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.output_directory import OutputDirectory
from ctx_tf.utils.output_files import PREDICTIONS_FILE
from ctx_tf.utils.parallel import map_in_threads

_MAX_JPEG_SIZE = (65500, 65500)
_THREAD_COUNT = MAX_CONCURRENT_IMAGES + min(os.process_cpu_count() or 1, 12) // 2


@dataclasses.dataclass
class PredictResult:
    predictions: Path
    drawn: Path
    labels: Path | None = None
    pictures: int = 0  # The number of images and video frames.
    detections: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)  # One message a failed input.
    # The images and videos of which the detection limit may have excluded confident detections.
    reached_limit: list[str] = dataclasses.field(default_factory=list)


class _ImageResult(NamedTuple):
    file_name: str
    entries: list[dict[str, Any]]
    reached_limit: bool
    labelled_image: LabelledImage | None


@dataclasses.dataclass(frozen=True)
class PredictionPlan:
    inputs: Inputs
    output: OutputDirectory
    image_drawings: list[str]  # For each input image, its drawing's path within `output`.
    video_drawings: list[str]
    label_format: LabelFormat | None


def plan_prediction(
    source: Path, output_directory: Path, split: str | None = None, labels: str | None = None
) -> PredictionPlan:
    """Lists the inputs and checks the output directory. Needs no model, and writes nothing.

    Args:
        source: An image, a video, a directory or glob of them, or a converted dataset.
        output_directory: May hold other files, which are kept.
        split: The dataset's split. By default val, or else test, or else train.
        labels: The format of the pre-labelled dataset to write, if any.
    """
    label_format = None if labels is None else get_label_format(labels)
    inputs = collect_inputs(source, split)
    image_drawings = predict_output.name_drawings(inputs.image_names, ".jpg")
    video_drawings = predict_output.name_drawings(inputs.videos, ".mp4")
    output = predict_output.open_output_directory(
        output_directory, image_drawings + video_drawings, inputs.paths
    )
    if label_format:
        predict_output.check_no_labels(output_directory)
    return PredictionPlan(inputs, output, image_drawings, video_drawings, label_format)


def run_prediction(predictor: Predictor, plan: PredictionPlan) -> PredictResult:
    """Replaces the output of an earlier run, once all inputs are processed.

    The predictor's `min_score` is the threshold of every output. Without one, all detections are
    listed, and those that reach its `score_threshold` are drawn and labelled.
    """
    inputs, root = plan.inputs, plan.output.path
    result = PredictResult(root / PREDICTIONS_FILE, root / predict_output.DRAWN_DIRECTORY)
    with contextlib.ExitStack() as stack:
        stage = stack.enter_context(plan.output.replace_files())
        label_writer = None
        if plan.label_format:
            result.labels = root / predict_output.LABELS_DIRECTORY
            metadata, file_names = predictor.backend.metadata, [*inputs.image_names, *inputs.videos]
            label_writer = stack.enter_context(
                open_label_writer(result.labels, plan.label_format, metadata, file_names)
            )
        (stage / predict_output.DRAWN_DIRECTORY).mkdir()
        (stage / predict_output.DRAWN_MARKER_PATH).touch()
        file = stack.enter_context((stage / result.predictions.name).open("w", encoding="utf-8"))
        progress_bar = stack.enter_context(create_progress_bar())
        run = _PredictRun(predictor, inputs, result, file, label_writer, progress_bar)
        file.write("[")
        run.process_images([stage / name for name in plan.image_drawings])
        for (name, path), drawing in zip(inputs.videos.items(), plan.video_drawings, strict=True):
            run.process_video(name, path, stage / drawing)
        file.write("\n]\n")
    _log_summary(predictor, result)
    return result


def _log_summary(predictor: Predictor, result: PredictResult) -> None:
    logger.info(f"Images: {result.pictures:,}. Detections: {result.detections:,}.")
    threshold = predictor.score_threshold if predictor.min_score is None else predictor.min_score
    directories = " and ".join(str(path) for path in (result.drawn, result.labels) if path)
    logger.info(f"Wrote {result.predictions}.")
    logger.info(f"Wrote {directories}, with the detections that score {threshold:.3g} or more.")
    if result.reached_limit:
        first_name, *others = result.reached_limit
        subject = f"{first_name} and {len(others):,} more" if others else first_name
        logger.warning(predictor.describe_limit(subject))


class _PredictRun:
    """Worker threads read, detect and draw. The calling thread records results in input order."""

    def __init__(
        self,
        predictor: Predictor,
        inputs: Inputs,
        result: PredictResult,
        predictions_file: TextIO,
        label_writer: LabelWriter | None,
        progress_bar: Progress,
    ) -> None:
        self._predictor = predictor
        self._inputs = inputs
        self._result = result
        self._predictions_file = predictions_file
        self._label_writer = label_writer
        self._progress_bar = progress_bar
        self._total_count = len(inputs.image_names) + len(inputs.videos)
        self._progress_task = progress_bar.add_task("Predicting", total=self._total_count)
        self._model_semaphore = threading.Semaphore(MAX_CONCURRENT_IMAGES)

    def process_images(self, drawing_paths: list[Path]) -> None:
        jobs = (
            partial(self._process_image, image, path, self._allocate_label_stem(name))
            for image, name, path in zip(
                self._inputs.images, self._inputs.image_names, drawing_paths, strict=True
            )
        )
        with contextlib.closing(_run_jobs(jobs)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, UserError):
                    self._record_failure(outcome)
                else:
                    self._record_image(outcome)
                self._progress_bar.advance(self._progress_task)

    def process_video(self, file_name: str, path: Path, drawing_path: Path) -> None:
        from ctx_tf.images import video  # FFmpeg is slow to load.

        try:
            reader = video.VideoReader(path)
        except UserError as error:
            self._record_failure(error)
            self._progress_bar.advance(self._progress_task)
            return

        def process_frame(
            index: int, frame: video.Frame, label_stem: str
        ) -> tuple[_ImageResult, video.Frame]:
            keys = {"file_name": file_name, "frame": index}
            outcome, drawing = self._detect_and_draw(frame.image, None, keys, label_stem)
            return outcome, frame._replace(image=drawing)

        def iterate_drawn_frames() -> Iterator[video.Frame]:
            for outcome, frame in outcomes:
                self._record_image(outcome)
                self._progress_bar.advance(self._progress_task)
                yield frame

        other_count, count_before = self._total_count - 1, self._result.pictures
        expected_count = other_count + max(reader.expected_frame_count, 1)
        self._progress_bar.update(self._progress_task, total=expected_count)
        outcomes = _run_jobs(
            partial(process_frame, index, frame, self._allocate_label_stem(file_name, index))
            for index, frame in enumerate(reader)
        )
        with contextlib.closing(reader), contextlib.closing(outcomes):
            video.write_video(drawing_path, iterate_drawn_frames(), reader.frame_rate)
        self._total_count = other_count + self._result.pictures - count_before
        self._progress_bar.update(self._progress_task, total=self._total_count)
        if reader.error_message:
            self._record_failure(UserError(reader.error_message))

    def _allocate_label_stem(self, file_name: str, frame_index: int | None = None) -> str:
        writer = self._label_writer
        return writer.allocate_stem(file_name, frame_index) if writer else ""

    def _process_image(
        self, source: InputImage, drawing_path: Path, label_stem: str
    ) -> _ImageResult | UserError:
        pixel_format = self._predictor.backend.metadata.pixel_format
        try:
            encoded = source.read_bytes()
            image = load_upright_rgb(encoded, source.display_name, pixel_format)
        except UserError as error:
            return error
        outcome, drawing = self._detect_and_draw(image, encoded, source.entry_keys, label_stem)
        drawing.thumbnail(_MAX_JPEG_SIZE)
        drawing_path.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(drawing_path, "JPEG", quality=90)
        return outcome

    def _detect_and_draw(
        self, image: Image.Image, encoded: bytes | None, keys: dict[str, Any], label_stem: str
    ) -> tuple[_ImageResult, Image.Image]:
        """`image` is upright RGB. The model gets `encoded`, if any, as it does in evaluation."""
        with self._model_semaphore:
            prediction = self._predictor.detect(encoded or image, name=keys["file_name"])
        confident = prediction[prediction.scores >= prediction.score_threshold]
        labelled_image = None
        if self._label_writer:
            labelled_image = self._label_writer.write_image(label_stem, image, encoded, confident)
        entries = [keys | entry for entry in prediction.to_dicts()]
        outcome = _ImageResult(keys["file_name"], entries, prediction.reached_limit, labelled_image)
        return outcome, draw_detections(image, confident, self._predictor.classes)

    def _record_image(self, outcome: _ImageResult) -> None:
        result = self._result
        if outcome.entries:
            self._predictions_file.write(",\n" if result.detections else "\n")
            self._predictions_file.write(",\n".join(map(json.dumps, outcome.entries)))
        result.pictures += 1
        result.detections += len(outcome.entries)
        if outcome.reached_limit and result.reached_limit[-1:] != [outcome.file_name]:
            result.reached_limit.append(outcome.file_name)
        if self._label_writer and outcome.labelled_image:
            self._label_writer.images.append(outcome.labelled_image)

    def _record_failure(self, error: UserError) -> None:
        self._result.failures.append(str(error))
        logger.warning(str(error))


def _run_jobs[Result](jobs: Iterator[Callable[[], Result]]) -> Generator[Result]:
    # The first job runs alone, or each thread would optimize the model's graph separately.
    yield from (job() for job in itertools.islice(jobs, 1))
    yield from map_in_threads(lambda job: job(), jobs, _THREAD_COUNT, _THREAD_COUNT + 1)
