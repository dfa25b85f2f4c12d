"""Photos with known things in them, and pseudo-labels such as a detector gives."""

import json
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw
from program import aptdet

from aptdet_cli.boxes import Boxes, Classes, offsets_of
from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.centroids import pack_centroids
from aptdet_cli.files.provenance import MEASURED, PSEUDO_LABELS, made_by
from aptdet_cli.formats.box_files import write_boxes

CLUSTERING = "0123456789abcdef"
SIZE = (320, 240)
# Each pseudo-class: its box in every photo, its score, and its centroid's direction.
THINGS = {
    "cat": ([10, 10, 60, 60], 0.80, {0: 1}),
    "same cat": ([80, 10, 60, 60], 0.78, {0: 1, 8: 0.1}),
    "tabby": ([150, 10, 60, 60], 0.76, {0: 1, 1: 0.86}),
    "dog": ([10, 90, 60, 60], 0.70, {2: 1}),
    "ball": ([80, 90, 40, 40], 0.60, {3: 1}),
    "ear": ([12, 12, 20, 20], 0.75, {4: 1}),
    "floor": ([0, 170, 320, 70], 0.90, {5: 1}),
    "smudge": ([250, 90, 30, 30], 0.05, {6: 1}),
}
CLASS_ID = {thing: number for number, thing in enumerate(THINGS, 1)}


def pseudo_labels(folder, count=12, things=THINGS):
    """Scores fall a little from photo to photo."""
    (folder / "photos").mkdir(exist_ok=True)
    names = [f"{number:02}.png" for number in range(count)]
    for number, name in enumerate(names):
        blocks = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        photo = Image.fromarray(blocks).resize(SIZE, Image.Resampling.NEAREST)
        ImageDraw.Draw(photo).rectangle((10, 90, 69, 149), (255, 0, 0))  # the dog
        photo.save(folder / "photos" / name)
    centroids = np.zeros((len(things), 16))
    for row, (*_, direction) in enumerate(things.values()):
        centroids[row, list(direction)] = list(direction.values())
    balanced = np.vstack([centroids, -centroids])  # so that centring leaves the directions as they are
    ids = tuple(range(1, len(balanced) + 1))
    boxes, scores = (np.array([thing[column] for thing in things.values()], float) for column in (0, 1))
    return Boxes(
        image_set(folder / "photos", names, list(range(count)), [SIZE] * count),
        Classes(ids, tuple(f"pseudo-{number}" for number in ids), CLUSTERING, pack_centroids(balanced)),
        offsets_of([len(things)] * count),
        np.tile(boxes, (count, 1)),
        np.tile(np.arange(len(things), dtype=np.int32), count),
        np.outer(np.linspace(1, 0.9, count), scores).ravel(),
        origin=made_by("relabel") | MEASURED | PSEUDO_LABELS,
    )


def saved(boxes, path):
    write_boxes(boxes, path)
    return path


def true_labels(boxes, path, names, photos=4):
    """Real labels of the first photos. `names` gives some of the things a class."""
    classes = sorted(set(names.values()))
    places = np.array([classes.index(names[thing]) if thing in names else -1 for thing in THINGS], np.int32)
    few = boxes.take_images(np.arange(photos))
    few = replace(few, labels=places[few.labels], scores=None, origin={}).keep(places[few.labels] >= 0)
    return saved(replace(few, classes=Classes(tuple(range(11, 11 + len(classes))), tuple(classes))), path)


def tile_of(*things):
    return "_".join([f"c{CLUSTERING[:8]}", *(str(CLASS_ID[thing]) for thing in things)])


def tiles_in(path, *options):
    return json.loads(aptdet("gallery", path, "--json", *options).stdout)
