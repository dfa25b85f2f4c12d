"""Drawing one image's boxes and masks."""

import functools
from collections import Counter
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.files.images import image_size, open_image
from aptdet_cli.pictures.colours import Colour

MASK_OPACITY = 95  # of 255
GAP = 8  # pixels between the boxes and the truth
LONGEST_NAME = 80
MAX_CAPTIONS = 50  # more would hide the picture, so the classes are listed in its corner
MAX_LISTED_CLASSES = 12


def shorten(text: str) -> str:
    """A name that fits on a line."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME // 2]}…{text[-LONGEST_NAME // 2 :]}"


def caption(boxes: Boxes, row: int) -> str:
    name = shorten(boxes.classes.names[boxes.labels[row]])
    score = "" if boxes.scores is None else f" {boxes.scores[row]:.2f}"
    if boxes.crowd is None or not boxes.crowd[row]:
        return name + score
    return (
        f"{name}{score} ({'difficult' if boxes.difficult is not None and boxes.difficult[row] else 'crowd'})"
    )


def corners(boxes: Boxes, size: tuple[int, int]) -> np.ndarray:
    """[B, 4] left, top, right and bottom of one image's boxes, inside a picture of it of this size."""
    xyxy = np.hstack([boxes.xywh[:, :2], boxes.xywh[:, :2] + boxes.xywh[:, 2:].clip(0)])
    return (xyxy / np.tile(boxes.images.sizes[0], 2)).clip(0, 1) * np.tile(size, 2)


def load_picture(path: Path, longest_side: int) -> Image.Image:
    """The image, shrunk if it is larger than this."""
    size = image_size(path)
    scale = min(1, longest_side / max(size))
    width, height = (max(1, round(side * scale)) for side in size)
    return open_image(path, (width, height)).resize((width, height), Image.Resampling.BICUBIC)


def mask_layer(boxes: Boxes, colours: list[Colour], size: tuple[int, int]) -> Image.Image:
    """A transparent picture of one image's masks, with small ones on top."""
    layer = Image.new("RGBA", size)
    for row in np.argsort(-boxes.xywh[:, 2:].prod(axis=1)):
        if boxes.masks and (mask := decode_mask(boxes.masks, row)) is not None:
            shape = Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)
            if not (extent := shape.getbbox()):
                continue
            shape = shape.crop(extent)
            # A mask that covers most of the picture is fainter, or it would hide it.
            layer.paste((*colours[row], round(MASK_OPACITY * (1 - 0.8 * mask.mean()))), extent, shape)
            rim = np.array(shape)
            rim[1:-1, 1:-1] &= ~(rim[:-2, 1:-1] & rim[2:, 1:-1] & rim[1:-1, :-2] & rim[1:-1, 2:])
            layer.paste((255, 255, 255, 170), extent, Image.fromarray(rim))  # tells masks of one class apart
    return layer


def draw_frames(picture: Image.Image, frames: list[list], colours: list[Colour], width: int = 1) -> None:
    """Outlines with these corners. The first, which is the best, lies on top."""
    pen = ImageDraw.Draw(picture)
    for (left, top, right, bottom), colour in zip(frames[::-1], colours[::-1], strict=True):
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=width)


def draw_boxes(picture: Image.Image, boxes: Boxes, colours: list[Colour]) -> Image.Image:
    """A copy of `picture` with the masks, boxes and captions of its image."""
    drawing = picture.convert("RGB")
    if boxes.masks:
        layer = mask_layer(boxes, colours, picture.size)
        drawing.paste(layer, mask=layer)
    frames = corners(boxes, picture.size).round().tolist()
    draw_frames(drawing, frames, colours, width=max(1, round(max(picture.size) / 350)))
    pen, font = ImageDraw.Draw(drawing), _font(max(10, max(picture.size) // 60))
    height = font.size + 3
    if len(boxes) <= MAX_CAPTIONS:
        captions = [(caption(boxes, row), *frames[row][:2], colours[row]) for row in range(len(boxes))]
    else:
        labels = boxes.labels.tolist()
        captions = [
            (
                f"{shorten(boxes.classes.names[label])}: {count}",
                0,
                line * height,
                colours[labels.index(label)],
            )
            for line, (label, count) in enumerate(Counter(labels).most_common(MAX_LISTED_CLASSES), 1)
        ]
    for text, left, bottom, colour in reversed(captions):
        width = pen.textlength(text, font) + 4
        left, top = max(0, min(left, picture.width - width)), max(0, bottom - height)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + 2, top), text, fill="black", font=font)
    return drawing


def side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    sheet = Image.new("RGB", (left.width + GAP + right.width, left.height), "white")
    sheet.paste(left)
    sheet.paste(right, (left.width + GAP, 0))
    return sheet


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """matplotlib's, which has more scripts than Pillow's own."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
