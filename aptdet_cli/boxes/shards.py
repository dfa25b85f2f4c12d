"""Splitting a list of images between jobs, and checking that their results make one whole."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import Origin

MOST_NAMED = 8  # missing shards in a message


def take_shard(images: ImageSet, shard: tuple[int, int] | None) -> tuple[ImageSet, dict[str, Any]]:
    """Part I of N, and its mark for origin["shard"]. Parts are consecutive, so joining only appends."""
    if shard is None:
        return images, {}
    index, count = shard
    digest = hashlib.sha256(json.dumps([images.names.tolist(), images.ids.tolist()]).encode()).hexdigest()
    chosen = np.arange(len(images) * index // count, len(images) * (index + 1) // count)
    return images.take(chosen), {"index": index, "count": count, "images": len(images), "digest": digest[:32]}


def shard_order(parts: Sequence[tuple[str, Boxes]]) -> list[int] | None:
    """The positions of the named parts from shard 0 to the last, or None if none is a shard."""
    marks = [boxes.origin.get("shard") for _, boxes in parts]
    if not any(marks):
        return None
    # Most parts are right, so blame the one that differs from most, even if it is named first.
    wholes = [json.dumps(_whole_of(boxes), sort_keys=True) for _, boxes in parts]
    votes = Counter(whole for whole, mark in zip(wholes, marks, strict=True) if mark)
    usual = wholes.index(votes.most_common(1)[0][0])
    positions: dict[int, int] = {}
    for position, (name, boxes) in enumerate(parts):
        if wholes[position] != wholes[usual]:
            raise UserError(f"{name}: {_why_foreign(boxes, *parts[usual])}")
        mark = boxes.origin["shard"]
        earlier = positions.setdefault(mark["index"], position)
        if earlier != position:
            which = f"shard {mark['index']}/{mark['count']}"
            raise UserError(f"{name}: repeats {which}, which {parts[earlier][0]} holds; give each shard once")
    count = parts[usual][1].origin["shard"]["count"]
    if missing := [f"{index}/{count}" for index in range(count) if index not in positions]:
        more = f" and {len(missing) - MOST_NAMED} more" if len(missing) > MOST_NAMED else ""
        listed = ", ".join(missing[:MOST_NAMED]) + more
        which = f"shard {listed} is" if len(missing) == 1 else f"shards {listed} are"
        raise UserError(f"{parts[usual][0]}: is one of {count} shards, and {which} missing; give them all")
    return [positions[index] for index in range(count)]


def first_difference(ours: Origin, theirs: Origin) -> str | None:
    """The first setting in which two origins differ, as in `encoder (a against b)`."""
    for key in sorted(ours.keys() | theirs.keys()):
        mine, other = ours.get(key), theirs.get(key)
        if mine != other:
            nested = isinstance(mine, dict) and isinstance(other, dict)
            return first_difference(ours[key], theirs[key]) if nested else f"{key} ({mine} against {other})"
    return None


def _whole_of(boxes: Boxes) -> dict[str, Any]:
    """What all shards of one job agree on."""
    mark = boxes.origin.get("shard") or {}
    return {
        "count": mark.get("count"),
        "digest": mark.get("digest"),
        "root": str(boxes.images.root),
        "origin": {key: value for key, value in boxes.origin.items() if key not in ("shard", "skipped")},
    }


def _why_foreign(boxes: Boxes, other_name: str, other: Boxes) -> str:
    ours, theirs = _whole_of(boxes), _whole_of(other)
    if ours["count"] is None:
        return f"is not a shard, but {other_name} is; join the shards on their own"
    if ours["count"] != theirs["count"]:
        return f"is one of {ours['count']} shards, but {other_name} of {theirs['count']}; leave it out"
    if ours["digest"] != theirs["digest"]:
        return f"is a shard of another list of images than {other_name}; make it again from the same list"
    if difference := first_difference(ours["origin"], theirs["origin"]):
        return f"differs from {other_name} in its {difference}; make it again with the same settings"
    return (
        f"is a shard of {ours['root']}, but {other_name} of {theirs['root']}; "
        "leave it out, or give --images if both are copies of one folder"
    )
