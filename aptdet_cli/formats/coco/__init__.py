"""COCO JSON: whole datasets and bare results lists."""

from aptdet_cli.formats.coco.reading import first_character, is_results_list, read_coco, read_coco_results
from aptdet_cli.formats.coco.writing import write_coco, write_coco_results

__all__ = [
    "first_character",
    "is_results_list",
    "read_coco",
    "read_coco_results",
    "write_coco",
    "write_coco_results",
]
