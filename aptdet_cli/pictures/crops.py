"""Crops of each class, which show at a glance what a pseudo-class stands for."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from aptdet_cli.boxes import Boxes
from aptdet_cli.files.images import BrokenImage
from aptdet_cli.pictures.drawing import corners, load_picture, shorten
from aptdet_cli.pictures.overlays import data_uri

MAX_CLASSES = 96
CROPS_PER_CLASS = 8
CROP_SIDE = 96
SOURCE_SIDE = 1024  # crops are cut from images of at most this size
CANDIDATES = 200  # the best boxes of a class, among which crops of different images are sought


@dataclass(frozen=True)
class ClassCrops:
    name: str
    count: int
    crops: list[tuple[str, str]] = field(default_factory=list)  # picture and image name


def class_crops(boxes: Boxes, seed: int) -> list[ClassCrops]:
    """The largest classes first, each with its best-scored boxes, or random ones where there is no score."""
    counts = np.bincount(boxes.labels, minlength=len(boxes.classes))
    labels = [label for label in np.argsort(-counts, kind="stable")[:MAX_CLASSES] if counts[label]]
    classes = [ClassCrops(shorten(boxes.classes.names[label]), int(counts[label])) for label in labels]
    wanted, random = defaultdict(list), np.random.default_rng(seed)
    for entry, label in zip(classes, labels, strict=True):
        for image, row in _examples(boxes, label, random):
            wanted[image].append((entry, row))
    for image, places in wanted.items():  # each image is opened once
        try:
            picture = load_picture(boxes.images.path(image), SOURCE_SIDE)
        except BrokenImage:
            continue
        frames = corners(boxes.take_images(np.array([image])), picture.size)
        for entry, row in places:
            left, top, right, bottom = frames[row - boxes.offsets[image]]
            if longest := max(right - left, bottom - top):
                width, height = (
                    max(1, round(side * CROP_SIDE / longest)) for side in (right - left, bottom - top)
                )
                crop = picture.resize((width, height), Image.Resampling.BICUBIC, (left, top, right, bottom))
                entry.crops.append((data_uri(crop), shorten(boxes.images.names[image])))
    return classes


def _examples(boxes: Boxes, label: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Image and row of the boxes to show. No image comes twice while others are left."""
    rows = np.flatnonzero(boxes.labels == label)
    order = (
        random.permutation(len(rows))
        if boxes.scores is None
        else np.argsort(-boxes.scores[rows], kind="stable")
    )
    rows = rows[order[:CANDIDATES]]
    images = np.searchsorted(boxes.offsets, rows, side="right") - 1
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(images, return_index=True)[1]] = False
    chosen = np.argsort(repeated, kind="stable")[:CROPS_PER_CLASS]
    return list(zip(images[chosen].tolist(), rows[chosen].tolist(), strict=True))
