"""Video decoding to upright frames, and encoding with the same timestamps."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from ctx_tf.utils import limits
from ctx_tf.utils.errors import UserError
from ctx_tf.utils.files import write_atomically

_TIME_BASE = Fraction(1, 90_000)
_MAX_ENCODED_SIDE = 16_384  # x264's limit.


class Frame(NamedTuple):
    image: Image.Image
    seconds: float


class VideoReader:
    """Iterates over frames. A decoding error ends the iteration and sets `error_message`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.error_message: str | None = None
        try:
            # A playlist saved under a video's name must not reach the network.
            self._container = av.open(f"file:{path}", options={"protocol_whitelist": "file"})
        except av.FFmpegError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        if not self._container.streams.video:
            self.close()
            raise UserError(f"Cannot read {path}: it has no video stream.")
        self._stream = self._container.streams.video[0]
        if self._stream.codec_context is None:
            self.close()
            raise UserError(f"Cannot read {path}: FFmpeg has no decoder for its video codec.")
        rate = self._stream.average_rate or self._stream.guessed_rate or Fraction(25)
        self.frame_rate = Fraction(rate.numerator, rate.denominator)
        seconds = (self._container.duration or 0) / av.time_base
        self.expected_frame_count = self._stream.frames or round(seconds * self.frame_rate)

    def __iter__(self) -> Iterator[Frame]:
        frame_count = 0
        try:
            self._stream.codec_context.options = {"max_pixels": str(limits.MAX_PIXELS)}
            for frame in self._container.decode(self._stream):
                seconds = frame_count / self.frame_rate if frame.time is None else frame.time
                yield Frame(frame.to_image().rotate(frame.rotation, expand=True), float(seconds))
                frame_count += 1
        except av.FFmpegError as error:
            self.error_message = (
                f"Cannot read {self._path} past frame {frame_count}: {error.strerror}."
            )
        if not frame_count and not self.error_message:
            self.error_message = f"Cannot read {self._path}: it has no frames."

    def close(self) -> None:
        self._container.close()


def write_video(path: Path, frames: Iterator[Frame], frame_rate: Fraction) -> None:
    """Writes H.264 in MP4, which browsers play. Writes no file if `frames` is empty."""
    first_frame = next(frames, None)
    if first_frame is None:
        return
    with (
        write_atomically(path) as stage,
        stage.open("wb") as file,
        av.open(file, "w", "mp4") as container,
    ):
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast"})
        encoder = stream.codec_context
        # yuv420p needs an even width and height. The encoder scales frames to that size.
        encoder.pix_fmt = "yuv420p"
        size = first_frame.image.size
        scale = min(Fraction(_MAX_ENCODED_SIDE, max(size)), Fraction(1))
        encoder.width, encoder.height = (2 * math.ceil(side * scale / 2) for side in size)
        encoder.time_base = _TIME_BASE
        timestamp = -1
        for image, seconds in itertools.chain([first_frame], frames):
            frame = av.VideoFrame.from_image(image)
            timestamp = max(timestamp + 1, round((seconds - first_frame.seconds) / _TIME_BASE))
            frame.pts, frame.time_base = timestamp, _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
