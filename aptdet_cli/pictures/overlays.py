"""A photo in the report, and the boxes that lie over it."""

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.files.images import BrokenImage, Skips
from aptdet_cli.pictures import drawing
from aptdet_cli.pictures.colours import Colour, css

PHOTO_SIDE = 560
MAX_SHAPES = 300  # further boxes are painted into one picture, whose size has a bound


@dataclass(frozen=True)
class Overlay:
    shapes: list[dict[str, Any]]
    masks: str | None
    painted: str | None


def data_uri(picture: Image.Image, **settings: Any) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "WEBP", method=2, **({"quality": 70} | settings))
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def photos(images: ImageSet, chosen: Iterable[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The place in `chosen` of each image that can be read, and what the page needs of it."""
    skips = Skips(len(images))
    for number, image in enumerate(chosen):
        try:
            picture = drawing.load_picture(images.path(image), PHOTO_SIDE)
        except BrokenImage as error:
            skips.add(images.names[image], str(error))
        else:
            yield number, {"name": images.names[image], "uri": data_uri(picture), "size": picture.size}


def overlay(boxes: Boxes, colours: list[Colour], size: tuple[int, int]) -> Overlay:
    """Of one image's boxes. Small ones come last, where the pointer reaches them."""
    frames = drawing.corners(boxes, size).round().astype(int).tolist()
    shapes = [
        {"corners": frames[row], "colour": css(colours[row]), "text": drawing.caption(boxes, row)}
        for row in np.argsort(-boxes.xywh[:MAX_SHAPES, 2:].prod(axis=1))
    ]
    painted = None
    if len(boxes) > MAX_SHAPES:
        layer = Image.new("RGBA", size)
        drawing.draw_frames(layer, frames[MAX_SHAPES:], colours[MAX_SHAPES:])
        painted = data_uri(layer, lossless=True)
    masks = data_uri(drawing.mask_layer(boxes, colours, size), lossless=True) if boxes.masks else None
    return Overlay(shapes, masks, painted)
