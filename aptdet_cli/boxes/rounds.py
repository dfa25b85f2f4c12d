"""Joining rounds of labelling, in which a photo may come up more than once."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.boxes.joining import EMPTY_IS_CHECKED, Parts, join_boxes
from aptdet_cli.boxes.pairing import upload_key

log = logging.getLogger(__name__)


def join_rounds(parts: Parts) -> Boxes:
    """As `join_boxes`, but a photo that several parts hold has the labels of the last.

    Most exports also list the photos that nobody labelled, so there one without boxes replaces nothing.
    """
    if len(parts) == 1 or any(
        boxes.origin.get("shard") or boxes.origin.get("sizes_measured") for _, boxes in parts
    ):
        return join_boxes(parts)  # a program's output has no rounds
    names, rounds = [name for name, _ in parts], [boxes for _, boxes in parts]
    keys = [set(map(upload_key, boxes.images.names.tolist())) for boxes in rounds]
    for new in range(1, len(rounds)):
        for old in (old for old in range(new) if not keys[old].isdisjoint(keys[new])):
            if not rounds[new].origin.keys() & EMPTY_IS_CHECKED:
                empty = np.flatnonzero(np.diff(rounds[new].offsets) == 0)
                known = _held_by(rounds[new].images.take(empty), rounds[old].images)
                rounds[new] = _without(rounds[new], empty[known])
            if len(replaced := np.flatnonzero(_held_by(rounds[old].images, rounds[new].images))):
                log.info("%s: replaces the labels of %d images of %s", names[new], len(replaced), names[old])
                rounds[old] = _without(rounds[old], replaced)
    # A round of which nothing is left keeps its classes, but has no say in where the images are.
    root = next((boxes.images.root for boxes in rounds if len(boxes.images)), None)
    rounds = [b if len(b.images) else replace(b, images=replace(b.images, root=root)) for b in rounds]
    return join_boxes(list(zip(names, rounds, strict=True)))


def _without(boxes: Boxes, images: np.ndarray) -> Boxes:
    return boxes.take_images(np.setdiff1d(np.arange(len(boxes.images)), images)) if len(images) else boxes


def _held_by(ours: ImageSet, theirs: ImageSet) -> np.ndarray:
    """[len(ours)] which are among `theirs`, by path or as a tool's copy. Cameras reuse names."""
    paths = {theirs.path(image) for image in range(len(theirs))}
    held = np.array([ours.path(image) in paths for image in range(len(ours))], bool)
    namesakes = defaultdict(list)
    for image, name in enumerate(theirs.names.tolist()):
        namesakes[upload_key(name)].append(image)
    keys = {image: upload_key(str(ours.names[image])) for image in np.flatnonzero(~held).tolist()}
    left = np.array([image for image, key in keys.items() if key in namesakes], int)
    right = np.array(sorted({other for image in left for other in namesakes[keys[image]]}), int)
    if len(left):
        held[left] = is_copy(ours.take(left), theirs.take(right))
    return held
