"""The gallery: one self-contained page of tiles to name. Its size depends on the tiles alone."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image

from aptdet_cli.boxes import Boxes
from aptdet_cli.files.images import BrokenImage, Skips, image_size, open_image
from aptdet_cli.formats.locating import checked_images
from aptdet_cli.formats.spreadsheets import DELIMITERS, NOT_TEXT
from aptdet_cli.naming.listing import ShownTile
from aptdet_cli.naming.names_file import id_prefix
from aptdet_cli.pictures.drawing import shorten
from aptdet_cli.pictures.overlays import data_uri
from aptdet_cli.pictures.pages import render
from aptdet_cli.progress import progress

CROP_SIDE = 144
PHOTO_SIDE = 640
CONTEXT = 1.3  # a crop's side over its box's: the surroundings show whether the box is tight and whole
LEAST_WINDOW = 40  # pixels of the photo in a crop


def gallery_page(tiles: list[ShownTile], boxes: Boxes) -> str:
    images = checked_images(boxes)
    shown: list[dict[str, Any]] = [
        {"id": tile.id, "boxes": tile.boxes, "crops": [None] * len(tile.crops)} for tile in tiles
    ]
    wanted = defaultdict(list)
    for entry, tile in zip(shown, tiles, strict=True):
        for place, (image, xywh) in enumerate(tile.crops):
            wanted[image].append((entry["crops"], place, np.array(xywh)))
    photos: list[dict[str, str]] = []
    skips = Skips(len(wanted))
    for image in progress(sorted(wanted), len(wanted), "photos"):  # each is opened once, and frames in order
        try:
            size = np.array(image_size(images.path(image)))
            smallest = min(_window(bbox, size)[2] for *_, bbox in wanted[image])
            width, height = map(math.ceil, size * min(1, max(CROP_SIDE / smallest, PHOTO_SIDE / size.max())))
            picture = open_image(images.path(image), (width, height))
        except BrokenImage as error:
            skips.add(images.names[image], str(error))
            continue
        for crops, place, bbox in wanted[image]:
            crops[place] = _crop(picture, size, bbox) | {"photo": len(photos)}
        picture.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        photos.append({"name": shorten(images.names[image]), "uri": data_uri(picture, quality=45)})
    skips.finish()
    for entry in shown:
        entry["crops"] = list(filter(None, entry["crops"]))
    rules = {"prefix": id_prefix(boxes.classes), "delimiters": DELIMITERS, "notText": NOT_TEXT.pattern}
    return render("gallery.html", data=rules | {"tiles": shown, "photos": photos})


def _window(bbox: np.ndarray, size: np.ndarray) -> tuple[float, float, float]:
    """The left, top and side of a square around the box, inside the photo as far as it fits."""
    side = max(LEAST_WINDOW, min(CONTEXT * bbox[2:].max(), size.max()))
    corner = bbox[:2] + (bbox[2:] - side) / 2
    left, top = np.where(side > size, (size - side) / 2, corner.clip(0, (size - side).clip(0)))
    return left, top, side


def _crop(picture: Image.Image, size: np.ndarray, bbox: np.ndarray) -> dict[str, Any]:
    """The picture, and the box in percent of it and of the photo. `picture` may be smaller than `size`."""
    left, top, side = _window(bbox, size)
    scale = picture.width / size[0]
    edges = (np.array([left, top, left + side, top + side]) * scale).round()
    crop = picture.crop(tuple(edges.tolist())).resize((CROP_SIDE, CROP_SIDE), Image.Resampling.BICUBIC)
    in_crop = (bbox * scale - [*edges[:2], 0, 0]) / np.tile(edges[2:] - edges[:2], 2)
    in_photo = bbox / np.tile(size, 2)
    frames = {"inCrop": in_crop, "inPhoto": in_photo}
    return {"uri": data_uri(crop)} | {key: (100 * frame).round(2).tolist() for key, frame in frames.items()}
