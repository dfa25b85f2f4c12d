"""Tiny images of coloured shapes with known boxes, and a tiny recipe that learns them."""

import json

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
CATEGORY_IDS = {"red": 7, "green": 3, "blue": 90}

TINY_RECIPE = """
extends = "quick"
[model]
backbone = "test_resnet"
weights = "none"
options = { width = 16 }
[input]
short_side = 64
long_side = 96
[augment]
crop = 64
[schedule]
steps = 4
"""


def write_shapes(folder, count=6, seed=0):
    """Each image has a rectangle in its left half and one in its right. Returns the COCO file."""
    rng = np.random.default_rng(seed)
    (folder / "images").mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        picture = Image.new("RGB", (192, 128))
        for left, name in zip((0, 96), rng.permutation(list(COLOURS)), strict=False):
            w, h = rng.integers(40, 80, 2).tolist()
            x, y = left + int(rng.integers(2, 94 - w)), int(rng.integers(2, 126 - h))
            ImageDraw.Draw(picture).rectangle((x, y, x + w - 1, y + h - 1), COLOURS[name])
            annotation = {"id": len(annotations) + 1, "image_id": 100 + number, "bbox": [x, y, w, h]}
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            annotations.append(annotation | {"category_id": CATEGORY_IDS[name], "segmentation": outline})
        picture.save(folder / "images" / f"{seed}-{number}.png")
        images.append({"id": 100 + number, "file_name": f"{seed}-{number}.png", "width": 192, "height": 128})
    categories = [{"id": number, "name": name} for name, number in CATEGORY_IDS.items()]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(coco))
    (folder / "tiny.toml").write_text(TINY_RECIPE)
    return folder / "labels.json"
