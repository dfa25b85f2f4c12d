"""The built-in sample: cut-outs of scikit-image's public-domain photos, pasted on its textures."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from skimage import data

from aptdet_cli.boxes import Boxes, Classes, ImageSet, offsets_of
from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats.box_files import write_boxes

SIZE = (512, 384)
# Each class: its photo, and the box of the ellipse that is cut from it.
CUT_OUTS = {
    "cat": ("chelsea", (90, 20, 390, 290)),
    "cup": ("coffee", (80, 15, 485, 390)),
    "astronaut": ("astronaut", (150, 15, 300, 190)),
    "helmet": ("astronaut", (280, 345, 500, 510)),
    "coin": ("coins", (316, 156, 380, 218)),
}
TEXTURES = ("brick", "grass", "gravel")
MOST_OBJECTS = 6


def write_sample(folder: Path, count: int, seed: int) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder}: is not empty; choose a new folder")
    rng = np.random.default_rng(seed)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(folder) as partial:
        parts = {
            name: _write_images(partial / name, n, rng) for name, n in (("train", count), ("val", count // 3))
        }
    classes = Classes(tuple(range(1, len(CUT_OUTS) + 1)), tuple(CUT_OUTS))
    for name, objects in parts.items():
        names = np.array(list(objects), np.dtypes.StringDType())
        sizes = np.tile(np.array(SIZE, np.int32), (len(names), 1))
        images = ImageSet(folder.resolve() / name, names, np.arange(1, len(names) + 1), sizes)
        rows, offsets = np.concatenate(list(objects.values())), offsets_of(list(map(len, objects.values())))
        xywh, labels = rows[:, :4].astype(float), rows[:, 4].astype(np.int32)
        boxes = Boxes(images, classes, offsets, xywh, labels, origin=made_by("sample", seed=seed))
        write_boxes(boxes, folder / f"{name}.json")


def _write_images(folder: Path, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """File name -> [n, 5] x, y, width, height and label of its objects."""
    cut_outs = [_cut_out(photo, box) for photo, box in CUT_OUTS.values()]
    textures = [Image.fromarray(getattr(data, name)()) for name in TEXTURES]
    folder.mkdir(parents=True)
    objects = {}
    for number in range(count):
        name = f"{folder.name}-{number:03}.jpg"
        dark, light = (tuple(rng.integers(low, low + 70, 3).tolist()) for low in (30, 150))
        scene = ImageOps.colorize(textures[rng.integers(len(textures))].resize(SIZE), dark, light)
        objects[name] = _scatter(cut_outs, scene, rng)
        scene.save(folder / name, quality=92)
    return objects


def _cut_out(photo: str, box: tuple[int, int, int, int]) -> Image.Image:
    picture = Image.fromarray(getattr(data, photo)()).convert("RGB").crop(box)
    outline = Image.new("L", picture.size)
    ImageDraw.Draw(outline).ellipse((0, 0, picture.width - 1, picture.height - 1), fill=255)
    picture.putalpha(outline)
    return picture


def _scatter(cut_outs: list[Image.Image], scene: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """Paste objects where they cover no other."""
    taken = np.zeros(SIZE[::-1], bool)
    placed = []
    for label in rng.integers(len(cut_outs), size=MOST_OBJECTS):
        side = int(rng.integers(50, 190))
        picture = ImageOps.contain(cut_outs[label], (side, side))
        picture = ImageOps.mirror(picture) if rng.random() < 0.5 else picture
        x, y = rng.integers(np.subtract(SIZE, picture.size)).tolist()
        place = taken[y : y + picture.height, x : x + picture.width]
        if not place.any():
            place[:] = True
            scene.paste(picture, (x, y), picture)
            placed.append((x, y, *picture.size, label))
    return np.array(placed)
