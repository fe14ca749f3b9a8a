"""An episode's camera frames, decoded from an untrusted MP4 file only when they are indexed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.trajectories.trajectories import Array

MAX_PIXELS = 4096 * 4096
MAX_SKIPPED_FRAMES = 16
"""A longer gap between two requested frames is crossed by seeking rather than by decoding."""
_FFMPEG_OPTIONS = {
    # An MP4 file can refer to other files and to URLs. These settings forbid opening any.
    "enable_drefs": "0",
    "protocol_whitelist": "none",
    "codec_whitelist": "av1,libdav1d,libaom-av1,h264,hevc,vp9,mpeg4",
    "max_pixels": str(MAX_PIXELS),
}
_FIX = "Download the dataset again. Its videos must be MP4 files in AV1, H.264, HEVC or VP9."


@dataclass(frozen=True, eq=False)
class Video:
    """Behaves like a read-only uint8 array of shape (steps, height, width, 3), in RGB."""

    path: Path
    times: Array
    """The time of each step's frame in the file, in seconds."""
    fps: float
    height: int
    width: int

    def __len__(self) -> int:
        return len(self.times)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.height, self.width, 3

    def __getitem__(self, steps: int | slice | Array) -> Array:
        wanted = self.times[steps]
        times, positions = np.unique(wanted, return_inverse=True)
        try:
            import av
        except ImportError as error:
            raise InputError(f"Decoding {self.path} needs PyAV. Run: pip install av") from error
        # The format is fixed and FFmpeg gets an open file, so the file cannot act as a playlist,
        # and its name cannot be taken for a URL.
        with (
            as_input_error(f"{self.path} cannot be decoded", _FIX),
            self.path.open("rb") as file,
            av.open(file, mode="r", format="mp4", options=_FFMPEG_OPTIONS) as container,
        ):
            frames = np.array(list(self._decode(container, times)), dtype=np.uint8)
        return np.asarray(frames[positions].reshape(*np.shape(wanted), *self.shape[1:]))

    def _decode(self, container: Any, times: Array) -> Iterator[Array]:
        """The frame at each of the ascending `times`."""
        stream = container.streams.video[0]
        if stream.codec_context.name not in _FFMPEG_OPTIONS["codec_whitelist"].split(","):
            raise InputError(f"{self.path} has the codec {stream.codec_context.name}. {_FIX}")
        stream.codec_context.options = {"max_pixels": _FFMPEG_OPTIONS["max_pixels"]}
        stream.codec_context.thread_count = 1
        tolerance = 0.5 / self.fps
        frames: Iterator[Any] = iter(())
        previous = -np.inf
        for time in times:
            if time - previous > MAX_SKIPPED_FRAMES / self.fps:
                # As in LeRobot, one tick is subtracted so that rounding cannot skip the frame.
                container.seek(round(time / stream.time_base) - 1, stream=stream)
                frames = container.decode(stream)
            previous = time
            frame = next((x for x in frames if x.time > time - tolerance), None)
            if frame is None or frame.time >= time + tolerance:
                raise InputError(f"{self.path} has no frame at {time:.3f} seconds. {_FIX}")
            if (frame.height, frame.width) != (self.height, self.width):
                raise InputError(
                    f"{self.path} has frames of {frame.height} x {frame.width} pixels, but the "
                    f"dataset's metadata says {self.height} x {self.width}. {_FIX}"
                )
            yield frame.to_ndarray(format="rgb24")
