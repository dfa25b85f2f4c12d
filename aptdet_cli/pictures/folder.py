"""A folder of PNG drawings, one for each image."""

import logging
from pathlib import Path, PurePosixPath

from aptdet_cli.boxes import Boxes
from aptdet_cli.files.images import BrokenImage, Skips
from aptdet_cli.files.output import atomic_path
from aptdet_cli.formats.locating import DRAWINGS_MARK
from aptdet_cli.pictures.drawing import draw_boxes, load_picture, side_by_side
from aptdet_cli.pictures.sampling import Choice
from aptdet_cli.progress import progress

LONGEST_SIDE = 1600

log = logging.getLogger(__name__)


def write_drawings(boxes: Boxes, truth: Boxes | None, choice: Choice, folder: Path) -> None:
    """`a/b.jpg` becomes `a/b.jpg.png`, so no two drawings share a name, and none replaces its photo."""
    chosen = choice.images(boxes.images, truth)
    columns = [
        choice.boxes_on(boxes.images, chosen, source) for source in (boxes, truth) if source is not None
    ]
    skips = Skips(len(chosen))
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / DRAWINGS_MARK).touch()
    for image, *views in progress(zip(chosen, *columns, strict=True), len(chosen), "images"):
        name = str(boxes.images.names[image])
        try:
            picture = load_picture(boxes.images.path(image), LONGEST_SIDE)
        except BrokenImage as error:
            skips.add(name, str(error))
            continue
        drawings = [draw_boxes(picture, view) for view in views]
        path = folder.joinpath(*(part for part in PurePosixPath(f"{name}.png").parts if part.strip("/.")))
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as partial:
            (drawings[0] if truth is None else side_by_side(*drawings)).save(partial, compress_level=1)
    log.info("drew %d of %d images in %s", len(chosen) - len(skips.finish()), len(boxes.images), folder)
