"""Which images and classes of two files are the same. Ids say nothing about that: names do."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from urllib.parse import unquote

import numpy as np

from aptdet_cli.boxes import Classes, ImageSet
from aptdet_cli.errors import UserError

# Label Studio's hash, which eight digits that spell a date are not.
UPLOAD_HASH = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)(?=.)")
ADDED_SUFFIX = re.compile(
    r"(?i)(\.(tiff?|hei[cf]|hif|jfif|jpe|jpe?g|png|webp|bmp)|#t=[\d.]+)\.(png|jpg|webp|bmp)$"
)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS spells accents in two characters


def original_name(path: str) -> str:
    """A file's name without what a labelling tool, or our copy for one, has added."""
    return ADDED_SUFFIX.sub(r"\1", UPLOAD_HASH.sub("", unquote(path.rpartition("/")[2])))


def is_renamed(path: str) -> bool:
    return original_name(path) != path.rpartition("/")[2]


def upload_key(path: str) -> str:
    """What is left of a file's name after an upload, which drops punctuation and spaces."""
    return re.sub(r"[^-\w.]", "", _plain(original_name(path)).replace(" ", "_"))


def class_key(name: str) -> str:
    """`Dog` and `dog ` are one class. `A` and `a` are two, as in a data set of letters."""
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    return name.casefold() if len(name) > 1 else name


class _Paths:
    """The paths of one file's images."""

    def __init__(self, images: ImageSet) -> None:
        self.root = _plain(str(images.root or ""))
        self.names = [_plain(name) for name in images.names.tolist()]

    def parts(self, image: int) -> tuple[str, ...]:
        """The whole path, from the file name backwards."""
        name = self.names[image]
        path = name if name.startswith("/") else f"{self.root}/{name}"
        return tuple(part for part in reversed(path.split("/")) if part)

    @cached_property
    def folders(self) -> set[tuple[str, ...]]:
        """Every ending of every folder that holds an image."""
        one_of_each = {name.rpartition("/")[0]: image for image, name in enumerate(self.names)}
        paths = [self.parts(image) for image in one_of_each.values()]
        return {parts[1:end] for parts in paths for end in range(2, len(parts) + 1)}


def pair_images(a: ImageSet, b: ImageSet) -> np.ndarray:
    """[len(a)] the position in `b` of each image of `a`, or -1, by the longest unique ending of the paths."""
    if a is b:
        return np.arange(len(a))
    partners = _pair_paths(a, b)
    # Only one of a pair may have a tool's name: 00000001-left.jpg is not 00000002-left.jpg.
    for renamed_side in (0, 1):
        rest = [np.flatnonzero(partners < 0), np.setdiff1d(np.arange(len(b)), partners)]
        if not all(map(len, rest)):
            break
        renamed = _renamed_among((a, b)[renamed_side].take(rest[renamed_side]))
        if renamed.any():
            free = rest[1 - renamed_side]
            rest[renamed_side] = rest[renamed_side][renamed]
            rest[1 - renamed_side] = np.flatnonzero(~_renamed_among((b, a)[renamed_side]))
            found = _pair_paths(_as_uploaded(a.take(rest[0])), _as_uploaded(b.take(rest[1])))
            pairs = np.array([rest[0][found >= 0], rest[1][found[found >= 0]]])
            ours, theirs = pairs[:, np.isin(pairs[1 - renamed_side], free)]
            partners[ours] = theirs
    return partners


def _renamed_among(images: ImageSet) -> np.ndarray:
    return np.array(list(map(is_renamed, images.names.tolist())), bool)


def _as_uploaded(images: ImageSet) -> ImageSet:
    names = ["".join(name.rpartition("/")[:2]) + upload_key(name) for name in images.names.tolist()]
    return replace(images, names=np.array(names, images.names.dtype))


def _pair_paths(a: ImageSet, b: ImageSet) -> np.ndarray:
    sides = _Paths(a), _Paths(b)
    namesakes: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate(sides):
        for image, name in enumerate(paths.names):
            namesakes[name.rpartition("/")[2]][side].append(image)
    partners = np.full(len(a), -1)
    for left, right in namesakes.values():
        if left and right:
            for ours, theirs in _pair_namesakes(*sides, left, right):
                partners[ours] = theirs
    return partners


def _pair_namesakes(a: _Paths, b: _Paths, left: list[int], right: list[int]) -> list[tuple[int, int]]:
    by_name = {b.names[image]: image for image in right}
    if sorted(a.names[image] for image in left) == sorted(by_name) and len(by_name) == len(right):
        return [(image, by_name[a.names[image]]) for image in left]
    return list(_pair_by_endings(a, b, {i: a.parts(i) for i in left}, {i: b.parts(i) for i in right}, 1))


def _pair_by_endings(
    a: _Paths, b: _Paths, left: dict[int, tuple[str, ...]], right: dict[int, tuple[str, ...]], shared: int
) -> Iterator[tuple[int, int]]:
    """Pair paths whose last `shared` parts are equal: first those that go on being equal."""
    groups: dict[str, tuple[dict, dict]] = defaultdict(lambda: ({}, {}))
    for side, paths in enumerate((left, right)):
        for image, parts in paths.items():
            if len(parts) > shared:
                groups[parts[shared]][side][image] = parts
    longer = [group for group in groups.values() if all(group)]
    for group in longer:
        yield from _pair_by_endings(a, b, *group, shared + 1)

    def undecided(paths: dict[int, tuple[str, ...]], other: _Paths) -> list[int]:
        # If the other file knows the folder cam1, and has no cam1/7.jpg, then its cam2/7.jpg is not ours.
        return [
            i
            for i, parts in paths.items()
            if len(parts) == shared or parts[1 : shared + 1] not in other.folders
        ]

    ours, theirs = undecided(left, b), undecided(right, a)
    if not (ours and theirs):
        return
    if len(ours) == len(theirs) == 1:
        # What is left over after longer endings is no pair for that reason alone.
        one, other = f"/{a.names[ours[0]]}", f"/{b.names[theirs[0]]}"
        if not longer or one.endswith(other) or other.endswith(one):
            yield ours[0], theirs[0]
    elif not longer:
        side_paths, many, one = (
            (a, ours, b.names[theirs[0]]) if len(ours) > 1 else (b, theirs, a.names[ours[0]])
        )
        raise UserError(
            f"{one}: ambiguous, it could be {side_paths.names[many[0]]} or {side_paths.names[many[1]]}; "
            "put the folder into the file name, or use only the right folder"
        )


def renumbered(classes: Classes, like: Classes) -> Classes:
    """The classes under the ids that `like` gives their names. Others get ids that it does not use."""
    spare = max((id_ for id_ in like.ids if isinstance(id_, int)), default=0) + 1
    positions = enumerate(match_classes(classes, like).tolist())
    return replace(
        classes, ids=tuple(like.ids[theirs] if theirs >= 0 else spare + ours for ours, theirs in positions)
    )


def match_classes(a: Classes, b: Classes) -> np.ndarray:
    """[len(a)] the position in `b` of each class of `a`, or -1. Pseudo-classes match within a clustering."""
    if a.clustering != b.clustering:
        return np.full(len(a), -1)
    if a == b:
        return np.arange(len(a))
    # Roboflow can list a name twice, first as an unused supercategory. The later one is the class.
    by_name = {_plain(name): position for position, name in enumerate(b.names)}
    # A file that itself lists both `ks` and `Ks` means two classes.
    twins = Counter(map(class_key, set(a.names))) | Counter(map(class_key, by_name))
    by_key = {class_key(name): position for name, position in by_name.items() if twins[class_key(name)] == 1}
    return np.array(
        [by_name.get(_plain(name), by_key.get(class_key(name), -1)) for name in a.names], np.int64
    )
