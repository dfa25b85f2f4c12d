"""Choosing, reading and writing the frames of a video, with PyAV."""

import collections
import contextlib
import importlib.util
import itertools
import math
import os
import threading
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path

# Only these containers: FFmpeg also takes playlists, whatever their names, and opens what they point to.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg"
WRITTEN_SUFFIXES = (".mp4", ".mov", ".mkv")
OPEN_VIDEOS = 4  # for each thread
SEEK_BEYOND = 2000  # milliseconds: up to here, decoding on is cheaper than going to a keyframe

_per_thread = threading.local()


class BrokenVideo(UserError):
    """One video cannot be read."""


class _Video:
    """An open video. Times are whole milliseconds from its first frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open()

    def _open(self) -> None:
        path = self.path
        self.container = _container(path)
        self.stream = self.container.streams.best("video")
        if self.stream is None or self.stream.codec_context is None:
            raise BrokenVideo(f"{path}: has no pictures that FFmpeg can decode; convert it to H.264")
        self.stream.codec_context.thread_count = 1  # callers decode in parallel, and fork
        # These do not record when each frame is shown, so theirs are counted from the start.
        kind = self.container.format.name
        self.is_counted = kind == "mpeg" or (kind == "avi" and self.stream.codec_context.has_b_frames)
        self.ahead: Iterator[tuple[int, Any]] = enumerate(self.container.decode(self.stream))
        self.current: Any = next(self.ahead, (0, None))[1]
        if self.current is None:
            raise BrokenVideo(f"{path}: has no frames, so it is cut short or damaged; copy it again")
        self.start = self.current.pts or 0
        self.now: float = 0  # the time of the current frame, and infinite at the end
        self.turn = round(self.current.rotation / 90) % 4 * 90  # anticlockwise
        # Some cameras store pixels that are not square. Players widen them.
        width = round(self.current.width * (self.stream.sample_aspect_ratio or 1))
        self.unturned_size = width, self.current.height

    def time_of(self, number: int, pts: int | None) -> int:
        if self.is_counted or pts is None:
            return round(number * 1000 / self.stream.guessed_rate)
        return round((pts - self.start) * self.stream.time_base * 1000)

    def frame_at(self, time: int) -> Any:
        """The first frame at or after `time`."""
        if time < self.now or (time > self.now + SEEK_BEYOND and not self.is_counted):
            self._seek(time)
        while self.now < time:
            self._advance()
        if self.current is None:
            raise BrokenVideo(f"{self.path}: ends before {time / 1000:g} s; copy it again if it is cut short")
        return self.current

    def _advance(self) -> None:
        number, self.current = next(self.ahead, (0, None))
        self.now = math.inf if self.current is None else self.time_of(number, self.current.pts)

    def _seek(self, time: int) -> None:
        """Containers without an index can land late, so step back until the place is early enough."""
        for margin in (0, 1000, 4000, 16000, 64000):
            if margin >= time or self.is_counted:
                break
            pts = self.start + math.ceil(Fraction(time - margin, 1000) / self.stream.time_base)
            self.container.seek(pts, stream=self.stream)
            self.ahead = enumerate(self.container.decode(self.stream))
            self._advance()
            if self.now <= time:
                return
        self._open()

    def upright(self, frame: Any) -> Image.Image:
        width, height = self.unturned_size
        pixels = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
        return Image.fromarray(pixels).rotate(self.turn, expand=True)


def can_read_videos() -> bool:
    return importlib.util.find_spec("av") is not None


def frame_size(path: Path) -> tuple[int, int]:
    """The upright width and height."""
    with _explained(path):
        video = _opened(path)
        return video.unturned_size[::-1] if video.turn % 180 else video.unturned_size


def read_frame(path: Path, time: int) -> Image.Image:
    """The upright frame. The video stays open, so frames that are read in order are decoded once."""
    with _explained(path):
        video = _opened(path)
        return video.upright(video.frame_at(time))


def frame_times(path: Path, every: float) -> list[int]:
    """The time of the first frame in each span of `every` seconds, or of all frames if that is 0."""
    with _explained(path):
        video = _Video(path)
        with video.container:
            times = _all_times(video)
    if not every:
        return times
    # Half a millisecond makes up for the rounding of the times.
    spans = itertools.groupby(times, lambda time: (time + 0.5) // (every * 1000))
    return [next(span) for _, span in spans]


def _all_times(video: _Video) -> list[int]:
    """From the packets, without decoding. A file that holds less than its header promises is refused."""
    with _container(video.path) as whole:
        stream = whole.streams[video.stream.index]
        times: list[int] = []
        end, damaged = 0.0, False
        for packet in whole.demux():
            pts = packet.dts if packet.pts is None else packet.pts
            if pts is not None:
                end = max(end, float((pts + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream is stream and not packet.is_discard:
                times.append(video.time_of(len(times), pts))
                damaged = packet.is_corrupt
        promised = (whole.duration or 0) / 1e6
        if whole.format.name == "avi":  # FFmpeg shortens its duration to fit the file
            promised = float(stream.frames * stream.time_base)
    if damaged or end < promised - 1:
        raise BrokenVideo(f"{video.path}: is cut short at {end:.1f} s of {promised:.1f}; copy it again")
    return sorted({time for time in times if time >= 0})


def write_video(frames: Iterable[Image.Image], path: Path, rate: float) -> None:
    """H.264 at `rate` frames a second, which browsers play. All frames take the size of the first."""
    av = _av(path)
    with atomic_path(path) as partial, av.open(str(partial), "w") as container:
        stream = container.add_stream("h264", rate=Fraction(rate).limit_denominator(1001))
        for number, image in enumerate(frames):
            if number == 0:  # its half-size colour planes need even sides
                stream.width, stream.height = (side + side % 2 for side in image.size)
                stream.pix_fmt = "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")))
        container.mux(stream.encode())


def _opened(path: Path) -> _Video:
    # A forked worker must not share its parent's position in the file.
    status = path.stat()
    key = os.getpid(), path, status.st_ino, status.st_ctime_ns
    videos = vars(_per_thread).setdefault("videos", collections.OrderedDict())
    videos[key] = videos.pop(key, None) or _Video(path)
    if len(videos) > OPEN_VIDEOS:
        videos.popitem(last=False)
    return videos[key]


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    av = _av(path)
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        vars(_per_thread).pop("videos", None)  # a decoder that has failed does not go on
        if isinstance(error, FileNotFoundError | PermissionError):
            raise BrokenVideo(f"{path}: {error.strerror}") from error
        raise BrokenVideo(f"{path}: is cut short, damaged or not a video; copy it again") from error


def _container(path: Path) -> Any:
    options = {"format_whitelist": CONTAINERS}
    return _av(path).open(str(path.absolute()), container_options=options, metadata_errors="ignore")


def _av(path: Path) -> Any:
    try:
        import av
    except ImportError as error:
        raise BrokenVideo(f"{path}: video needs an extra; pip install 'aptdet[video]'") from error
    return av
