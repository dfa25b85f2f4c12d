"""Replacing each video in a set of images by some of its frames."""

import logging
from pathlib import Path

from aptdet_cli.boxes import ImageSet
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.copies import difference
from aptdet_cli.errors import UserError
from aptdet_cli.files.frames import VIDEO_SUFFIXES, frame_name
from aptdet_cli.files.images import Skips
from aptdet_cli.files.videos import BrokenVideo, can_read_videos, frame_times, read_frame
from aptdet_cli.progress import progress

EVERY = 1.0  # seconds
NEW_ENOUGH = 3.0  # times the difference that re-saving explains

log = logging.getLogger(__name__)


def with_frames(images: ImageSet, every: float | None, distinct: bool) -> ImageSet:
    """Frames that are already named, as in a saved list, stay as they are."""
    every = EVERY if every is None else every
    if not every >= 0:
        raise UserError(f"--every {every}: give a number of seconds")
    names, suffixes = images.names.tolist(), tuple(VIDEO_SUFFIXES)
    videos = {name: images.path(row) for row, name in enumerate(names) if name.lower().endswith(suffixes)}
    if not videos:
        return images
    kept = [name for name in names if name not in videos]
    if kept and not can_read_videos():
        log.warning("left out %d videos; to use their frames, pip install 'aptdet[video]'", len(videos))
        return image_set(images.root, kept)
    skips = Skips(len(names))
    for name, path in videos.items():
        try:
            times = frame_times(path, every)
            new = _distinct(path, times) if distinct else times
        except BrokenVideo as error:
            if len(names) == 1 or not can_read_videos():
                raise
            skips.add(name, str(error))
            continue
        dropped = f", less {len(times) - len(new)} that hardly differ" if len(new) < len(times) else ""
        log.info("%s: took %d frames%s", name, len(times), dropped)
        kept += [frame_name(name, time) for time in new]
    return image_set(images.root, sorted(set(kept)))


def _distinct(path: Path, times: list[int]) -> list[int]:
    """Each frame is compared with the last one kept, so that slow changes add up."""
    kept, last = [], None
    for time in progress(times, len(times), "frames"):
        frame = read_frame(path, time).convert("L")
        if last is None or difference(frame, last) > NEW_ENOUGH:
            kept.append(time)
            last = frame
    return kept
