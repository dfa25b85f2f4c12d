"""The names of video frames: `clip.mp4#t=00012.500` is the frame 12.5 seconds into clip.mp4.

That is the W3C's media fragment, which browsers open too. The zeros make the names sort by time.
"""

import re
from pathlib import Path

VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"),
}
FRAME_NAME = re.compile(r"(.+(\.\w+))#t=(\d+(?:\.\d+)?)", re.DOTALL)


def frame_name(video: str, milliseconds: int) -> str:
    return f"{video}#t={milliseconds / 1000:09.3f}"


def split_frame(path: Path | str) -> tuple[Path, int] | None:
    """The video and the time in milliseconds, if `path` names a frame."""
    match = FRAME_NAME.fullmatch(str(path)) if "#t=" in str(path) else None
    if match is None or match[2].lower() not in VIDEO_SUFFIXES:
        return None
    return Path(match[1]), round(float(match[3]) * 1000)


def file_of(path: Path) -> Path:
    """The file on disk that holds an image: itself, or a frame's video."""
    frame = split_frame(path)
    return frame[0] if frame else path
