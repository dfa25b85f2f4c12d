"""YOLO: a text file for each image, with `class x y width height` as shares of its size."""

from aptdet_cli.formats.yolo.layout import is_label_file
from aptdet_cli.formats.yolo.reading import read_input, read_yolo
from aptdet_cli.formats.yolo.settings import is_class_list, recognises
from aptdet_cli.formats.yolo.writing import write_yolo

__all__ = ["is_class_list", "is_label_file", "read_input", "read_yolo", "recognises", "write_yolo"]
