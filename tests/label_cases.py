"""Writing label files in tests, and saying what `convert` makes of them."""

import json

from program import aptdet

BOX = [16, 12, 32, 24]  # the middle of a 64 x 48 image
YOLO_LINE = "0 0.5 0.5 0.5 0.5\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8")
    return folder


def voc(name="cat", corners=(17, 13, 48, 36), more=""):
    edges = "".join(
        f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<annotation><object><name>{name}</name><bndbox>{edges}</bndbox>{more}</object></annotation>"


def converted(*arguments):
    """Each image's classes and boxes by its name, and the messages."""
    result = aptdet("convert", *arguments)
    data = json.loads(result.stdout)
    classes = {entry["id"]: entry["name"] for entry in data["categories"]}
    return {
        image["file_name"]: [
            (classes[box["category_id"]], box["bbox"])
            for box in data["annotations"]
            if box["image_id"] == image["id"]
        ]
        for image in data["images"]
    }, result.stderr


def labels(*arguments):
    return converted(*arguments)[0]


def refusal(*arguments):
    return aptdet("convert", *arguments, status=1).stderr
