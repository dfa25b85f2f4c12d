"""Small COCO files, as a user's tool might write them."""

import json
import zlib

import numpy as np
from PIL import Image


def coco(
    names=("a.jpg", "b.jpg"), boxes=((0, 0, [10, 8, 20, 16]), (1, 1, [4, 4, 30, 20])), classes=("cat", "dog")
):
    """`boxes` holds positions of image and class, and a bbox. Ids count from 1, and images are 64 x 48."""
    return {
        "images": [
            {"id": n, "file_name": name, "width": 64, "height": 48} for n, name in enumerate(names, 1)
        ],
        "annotations": [
            {"id": n, "image_id": image + 1, "category_id": label + 1, "bbox": list(bbox)}
            for n, (image, label, bbox) in enumerate(boxes, 1)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(classes, 1)],
    }


def save(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def photos(folder, *names, size=(64, 48)):
    for name in names or ("a.jpg", "b.jpg"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, "gray").save(folder / name)
    return folder


def distinct_photos(folder, *names, size=(64, 48)):
    """Pictures that differ by their name and the name of `folder`, so that none is a copy of another."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(f"{folder.name}/{name}".encode()))
        coarse = Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(folder / name)
    return folder
