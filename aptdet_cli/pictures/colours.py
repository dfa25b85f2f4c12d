"""A colour for each class, far from the others' (Glasbey's greedy palette)."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from aptdet_cli.boxes import ONE_CLASS, Boxes

Colour = tuple[int, int, int]
Palette = dict[str, Colour]

# The first differ in hue and have names. Distance alone gives several greens.
FIRST = "3090fc fc4830 30d848 fcc000 f048e4 18d8e4 a878fc c07824 fc9cb4 18a884"
SPREAD = 96  # colours that are chosen by distance; the eye cannot keep more apart
LUMA = (0.299, 0.587, 0.114)


def class_palette(files: Iterable[Boxes | None]) -> Palette:
    """By name, so that a class has one colour in all these files, however they number it."""
    names = sorted({name for boxes in files if boxes is not None for name in boxes.classes.names})
    return dict(zip(names, itertools.cycle(_colours())))


def box_colours(boxes: Boxes, palette: Palette) -> list[Colour]:
    """By class. Proposals have none, and overlap much, so each has its own."""
    if boxes.classes == ONE_CLASS:
        return [_colours()[row % SPREAD] for row in range(len(boxes))]
    return [palette[boxes.classes.names[label]] for label in boxes.labels]


def css(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"


@functools.cache
def _colours() -> list[Colour]:
    """About 30,000 that are not grey, bear black text and show on white."""
    grid = np.mgrid[0:256:6, 0:256:6, 0:256:6].reshape(3, -1).T
    grid = grid[(np.abs(grid @ LUMA - 150) < 50) & (np.ptp(grid, axis=1) > 70)]
    points = (grid * np.sqrt([2, 4, 3])).astype(np.float32)  # roughly as the eye weighs them
    chosen = [int(np.abs(grid - list(bytes.fromhex(code))).sum(axis=1).argmin()) for code in FIRST.split()]
    distances = np.full(len(grid), np.inf)
    for number in range(SPREAD - 1):
        distances = np.minimum(distances, np.square(points - points[chosen[number]]).sum(axis=1))
        if number == len(chosen) - 1:
            chosen.append(int(distances.argmax()))
    others = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(grid)), chosen))
    return list(map(tuple, grid[[*chosen, *others]].tolist()))
