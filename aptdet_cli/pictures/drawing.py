"""Drawing one image's boxes and masks."""

import colorsys
import functools
import zlib
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.files.images import image_size, open_image

MASK_OPACITY = 95  # of 255
GAP = 8  # pixels between the boxes and the truth
LONGEST_NAME = 80


def shorten(text: str) -> str:
    """A name that fits on a line."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME // 2]}…{text[-LONGEST_NAME // 2 :]}"


def colour(boxes: Boxes, row: int) -> tuple[int, int, int]:
    """By class, the same in every file that has that name. Where there is one class, by box."""
    name = boxes.classes.names[boxes.labels[row]]
    number = zlib.crc32(name.encode(errors="replace")) if len(boxes.classes) > 1 else row
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.75, 1)  # the golden ratio spreads hues
    return round(255 * red), round(255 * green), round(255 * blue)


def caption(boxes: Boxes, row: int) -> str:
    name = shorten(boxes.classes.names[boxes.labels[row]])
    score = "" if boxes.scores is None else f" {boxes.scores[row]:.2f}"
    return name + score + (" (crowd)" if boxes.crowd is not None and boxes.crowd[row] else "")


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


def mask_layer(boxes: Boxes, size: tuple[int, int]) -> Image.Image:
    """A transparent picture of one image's masks, with small ones on top."""
    layer = Image.new("RGBA", size)
    for row in np.argsort(-boxes.xywh[:, 2:].prod(axis=1)):
        if boxes.masks and (mask := decode_mask(boxes.masks, row)) is not None:
            shape = Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)
            # A mask that covers most of the picture is fainter, or it would hide it.
            layer.paste((*colour(boxes, row), round(MASK_OPACITY * (1 - 0.8 * mask.mean()))), mask=shape)
            rim = np.array(shape)
            rim[1:-1, 1:-1] &= ~(rim[:-2, 1:-1] & rim[2:, 1:-1] & rim[1:-1, :-2] & rim[1:-1, 2:])
            layer.paste((255, 255, 255, 170), mask=Image.fromarray(rim))  # tells masks of one class apart
    return layer


def draw_boxes(picture: Image.Image, boxes: Boxes) -> Image.Image:
    """A copy of `picture` with the masks, boxes and captions of its image."""
    drawing = Image.alpha_composite(picture.convert("RGBA"), mask_layer(boxes, picture.size)).convert("RGB")
    pen, font = ImageDraw.Draw(drawing), _font(max(10, max(picture.size) // 60))
    places = corners(boxes, picture.size).round().tolist()
    for row, (left, top, right, bottom) in enumerate(places):
        frame = left, top, max(left, right - 1), max(top, bottom - 1)
        pen.rectangle(frame, outline=colour(boxes, row), width=max(1, round(max(picture.size) / 350)))
    for row, (left, top, _, _) in reversed(list(enumerate(places))):
        text = caption(boxes, row)
        width, height = pen.textlength(text, font) + 4, font.size + 3
        left, top = max(0, min(left, picture.width - width)), max(0, top - height)
        pen.rectangle((left, top, left + width, top + height), fill=colour(boxes, row))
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
