"""Several sets of boxes as one: the shards of a job, or separate files."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes, Classes, ImageSet, Masks, Ragged, offsets_of
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.boxes.shards import shard_order
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import made_by

Parts = Sequence[tuple[str, Boxes]]  # each with its name, for messages
# In the origin of labels whose format tells an image without objects from one that nobody has looked at.
EMPTY_IS_CHECKED = {"empty_is_checked": True}


def join_boxes(parts: Parts) -> Boxes:
    """Shards, in any order, give the unsharded result. Other files follow one another as given."""
    order = shard_order(parts)
    if order is None and len(parts) == 1:
        return parts[0][1]
    parts = parts if order is None else [parts[position] for position in order]
    sets = [boxes for _, boxes in parts]
    classes, places = merge_classes([(name, boxes.classes) for name, boxes in parts])
    origin = {key: value for key, value in sets[0].origin.items() if key not in ("shard", "skipped")}
    if order is None and any(boxes.origin.get(key) != origin[key] for boxes in sets for key in origin):
        origin = made_by("convert", files=len(sets))
    if skipped := [entry for boxes in sets for entry in boxes.origin.get("skipped", [])]:
        origin["skipped"] = skipped
    return Boxes(
        _join_separate_images(parts) if order is None else _append_images([boxes.images for boxes in sets]),
        classes,
        offsets_of(np.concatenate([np.diff(boxes.offsets) for boxes in sets])),
        np.concatenate([boxes.xywh for boxes in sets]),
        np.concatenate([place[boxes.labels] for place, boxes in zip(places, sets, strict=True)]),
        scores=_join_optional([b.scores for b in sets], [np.broadcast_to(1.0, len(b)) for b in sets]),
        crowd=_join_optional([b.crowd for b in sets], [np.broadcast_to(False, len(b)) for b in sets]),
        difficult=_join_optional([b.difficult for b in sets], [np.broadcast_to(False, len(b)) for b in sets]),
        areas=_join_optional([b.areas for b in sets], (b.xywh[:, 2] * b.xywh[:, 3] for b in sets)),
        masks=_join_masks(sets),
        origin=origin,
    )


def _join_optional(columns: list[np.ndarray | None], defaults: Iterable[np.ndarray]) -> np.ndarray | None:
    if all(column is None for column in columns):
        return None
    pairs = zip(columns, defaults, strict=True)
    return np.concatenate([default if column is None else column for column, default in pairs])


def _join_masks(sets: list[Boxes]) -> Masks | None:
    if all(boxes.masks is None for boxes in sets):
        return None
    masks = [b.masks or Masks(Ragged.of([b""] * len(b)), np.zeros((len(b), 2), np.int32)) for b in sets]
    offsets = offsets_of(np.concatenate([np.diff(part.runs.offsets) for part in masks]))
    runs = Ragged(np.concatenate([part.runs.data for part in masks]), offsets)
    return Masks(runs, np.concatenate([part.grids for part in masks]))


def merge_classes(lists: Sequence[tuple[str, Classes]]) -> tuple[Classes, list[np.ndarray]]:
    """One class list, and where each named list's classes stand in it. Real classes are matched by name."""
    first_name, first = lists[0]
    ids, names, places = list(first.ids), list(first.names), []
    for name, classes in lists:
        if classes.clustering != first.clustering:
            raise UserError(
                f"{name}: its classes and those of {first_name} are not from one clustering; "
                "give all the proposals to one aptdet cluster, and keep real labels apart"
            )
        positions = match_classes(classes, Classes(tuple(ids), tuple(names), first.clustering))
        for new in np.flatnonzero(positions < 0):
            positions[new] = len(ids)
            ids.append(classes.ids[new])
            names.append(classes.names[new])
        places.append(positions.astype(np.int32))
    if len(set(ids)) < len(ids) or len(set(map(type, ids))) > 1:
        ids[len(first) :] = _fresh_ids(first.ids, len(ids) - len(first))
    return replace(first, ids=tuple(ids), names=tuple(names)), places


def _fresh_ids(taken: tuple[int | str, ...], count: int) -> range:
    start = 1 + max((int(value) for value in taken if str(value).isdecimal()), default=0)
    return range(start, start + count)


def _append_images(sets: list[ImageSet]) -> ImageSet:
    filled = [images for images in sets if len(images)] or sets  # the ids of no images are of no known type
    ids = [images.ids for images in filled]
    if len({part.dtype.kind for part in ids}) > 1:
        ids = [part.astype(np.dtypes.StringDType()) for part in ids]
    names, sizes = (np.concatenate([getattr(s, column) for s in filled]) for column in ("names", "sizes"))
    return ImageSet(filled[0].root, names, np.concatenate(ids), sizes)


def _join_separate_images(parts: Parts) -> ImageSet:
    """Images under the folder that holds all their folders, numbered afresh if their ids collide."""
    roots = {boxes.images.root for _, boxes in parts}
    root = Path(os.path.commonpath([folder for folder in roots if folder])) if any(roots) else None
    sets = []
    holders: dict = {}
    for position, (name, boxes) in enumerate(parts):
        images = boxes.images
        if images.root is None and root is not None:
            raise UserError(f"{name}: its images were not found, unlike the other files'; give --images")
        if images.root is not None and root is not None and images.root != root:
            prefix = f"{images.root.relative_to(root).as_posix()}/"
            images = replace(images, root=root, names=np.strings.add(prefix, images.names))
        for image in images.names.tolist():
            if holders.setdefault(image, position) != position:
                raise UserError(f"{name}: {image} is in {parts[holders[image]][0]} too; give each image once")
        sets.append(images)
    joined = _append_images(sets)
    if len(set(joined.ids.tolist())) < len(joined):
        return replace(joined, ids=np.arange(1, len(joined) + 1))
    return joined
