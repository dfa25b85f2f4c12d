"""labelme, and AnyLabeling after it: one JSON file for each image."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import numpy as np

from aptdet_cli.boxes.shapes import box_around_ellipse, box_around_points
from aptdet_cli.formats.records import Record, Shape, polygon_shape, stated_size

BY_CORNERS = ("rectangle", "rotation", "oriented_rectangle", "mask")


def recognises(head: bytes) -> bool:
    return bool(re.search(rb'"(shapes|imagePath|imageData)"\s*:', head))


def parse(file: IO[bytes]) -> Iterator[Record]:
    data = json.load(file)
    record = Record(data.get("imagePath") or "", stated_size(data.get("imageWidth"), data.get("imageHeight")))
    objects = defaultdict(list)  # polygons of one class and group are parts of one object
    for number, shape in enumerate(data["shapes"]):
        kind, name = shape.get("shape_type") or "polygon", str(shape["label"])
        points = np.array(shape["points"], float)
        if kind in BY_CORNERS:
            record.shapes.append(
                Shape(name, box_around_points(points), difficult=bool(shape.get("difficult")))
            )
        elif kind == "circle":
            record.shapes.append(Shape(name, box_around_ellipse(points[0], [math.dist(*points)] * 2)))
        elif kind == "polygon":
            group = shape.get("group_id")
            objects[name, group, number if group is None else None].append(points)
        else:
            record.passed_over.append(kind)
    record.shapes += [polygon_shape(name, parts, record.size) for (name, _, _), parts in objects.items()]
    yield record
