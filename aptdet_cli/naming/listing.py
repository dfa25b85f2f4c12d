"""The gallery's content, which the page and the JSON share."""

from dataclasses import dataclass

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.naming.names_file import tile_id
from aptdet_cli.naming.survey import survey_classes
from aptdet_cli.naming.tiles import make_tiles, typical_rows


@dataclass(frozen=True)
class ShownTile:
    id: str
    boxes: int  # that its name would label; estimated from a sample where there are many photos
    crops: list[tuple[int, list[float]]]  # each one's position in the images, and its x, y, width and height


def list_tiles(boxes: Boxes, source: object, count: int) -> list[ShownTile]:
    survey = survey_classes(boxes, source)
    images = survey.images[survey.sure.image_of_rows()]
    share = len(survey.images) / np.count_nonzero(np.diff(boxes.offsets))
    return [
        ShownTile(
            tile_id(boxes.classes, tile.members),
            round(len(tile.rows) / share),
            [(int(images[row]), survey.sure.xywh[row].tolist()) for row in typical_rows(tile, survey)],
        )
        for tile in make_tiles(survey)[:count]
    ]


def as_json(tiles: list[ShownTile], boxes: Boxes) -> list[dict]:
    names = boxes.images.names
    return [
        {"id": tile.id, "crops": [{"file_name": names[image], "bbox": bbox} for image, bbox in tile.crops]}
        for tile in tiles
    ]
