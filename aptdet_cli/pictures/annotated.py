"""The images with their boxes drawn on them: a folder of PNG files, or a video."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.errors import UserError
from aptdet_cli.files.drawn import mark_drawn
from aptdet_cli.files.frames import file_of, split_frame
from aptdet_cli.files.images import BrokenImage, Skips
from aptdet_cli.files.output import atomic_path
from aptdet_cli.files.videos import write_video
from aptdet_cli.formats.locating import DRAWINGS_MARK
from aptdet_cli.pictures.colours import box_colours, class_palette
from aptdet_cli.pictures.drawing import draw_boxes, load_picture, side_by_side
from aptdet_cli.pictures.sampling import Choice
from aptdet_cli.progress import progress

LONGEST_SIDE = 1600
PHOTOS_PER_SECOND = 1.0

log = logging.getLogger(__name__)


def write_drawings(boxes: Boxes, truth: Boxes | None, choice: Choice, folder: Path) -> None:
    """`a/b.jpg` becomes `a/b.jpg.png`, so no two drawings share a name, and none replaces its photo."""
    chosen, paths = choice.images(boxes.images, truth), {}
    for image in chosen.tolist():
        parts = PurePosixPath(f"{boxes.images.names[image]}.png").parts
        paths[image] = folder.joinpath(*(part for part in parts if part.strip("/.")))
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / DRAWINGS_MARK).touch()
    _claim(list(paths.values()), boxes.images)
    for image, drawing in _draw_each(boxes, truth, choice, chosen):
        with atomic_path(paths[image]) as partial:
            drawing.save(partial, compress_level=1)


def write_drawn_video(boxes: Boxes, truth: Boxes | None, choice: Choice, path: Path) -> None:
    """A video's frames keep their pace. Images of another shape than the first are padded."""
    chosen = choice.images(boxes.images, truth)
    times = [frame[1] for name in boxes.images.names[chosen].tolist() if (frame := split_frame(name))]
    gaps = np.diff(times)[np.diff(times) > 0]  # milliseconds
    _claim([path], boxes.images)
    drawings = (drawing for _, drawing in _draw_each(boxes, truth, choice, chosen))
    if (first := next(drawings, None)) is None:
        raise UserError(f"{path}: there is no image to draw; give boxes that have some")
    frames = itertools.chain([first], (ImageOps.pad(drawing, first.size) for drawing in drawings))
    write_video(frames, path, 1000 / float(np.median(gaps)) if len(gaps) else PHOTOS_PER_SECOND)


def _claim(paths: list[Path], images: ImageSet) -> None:
    """Mark the files as drawings, which no command takes for photos. None may be one of the photos."""
    existing = {path.resolve() for path in paths if path.exists()}
    for image in range(len(images) if existing else 0):
        if (source := file_of(images.path(image))).resolve() in existing:
            raise UserError(f"{source}: is among the images, and would be drawn over; choose another -o")
    mark_drawn(paths)


def _draw_each(
    boxes: Boxes, truth: Boxes | None, choice: Choice, chosen: np.ndarray
) -> Iterator[tuple[int, Image.Image]]:
    files = [boxes] if truth is None else [boxes, truth]
    palette, skips = class_palette(files), Skips(len(chosen))
    columns = [choice.boxes_on(boxes.images, chosen, file) for file in files]
    for image, *views in progress(zip(chosen.tolist(), *columns, strict=True), len(chosen), "images"):
        try:
            picture = load_picture(boxes.images.path(image), LONGEST_SIDE)
        except BrokenImage as error:
            skips.add(str(boxes.images.names[image]), str(error))
            continue
        drawings = [draw_boxes(picture, view, box_colours(view, palette)) for view in views]
        yield image, drawings[0] if truth is None else side_by_side(*drawings)
    which = "" if boxes.scores is None else f", with {choice.description}"
    log.info("drew %d of %d images%s", len(chosen) - len(skips.finish()), len(boxes.images), which)
