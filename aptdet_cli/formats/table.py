"""The label formats that aptdet reads, besides its own HDF5."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.joining import EMPTY_IS_CHECKED
from aptdet_cli.files.inputs import Input
from aptdet_cli.formats import csv_table, cvat, json_lines, label_studio, labelme, voc, yolo
from aptdet_cli.formats.coco import reading as coco
from aptdet_cli.formats.records import Parser, parse_records, read_records

SNIFFED_BYTES = 1 << 17  # COCO's licences and categories may come before its images


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]  # of the files that are looked into when a folder is searched
    recognises: Callable[[bytes], bool]  # by a file's first bytes
    parse: Parser | None = None
    read_whole: Callable[[Input, Path | None], Boxes] | None = None  # for `parse`, where classes have ids
    file_per_image: bool = False
    empty_is_checked: bool = False  # an image without boxes has been looked at

    def read(self, opened: Input, images_dir: Path | None) -> Boxes:
        if self.read_whole:
            return self.read_whole(opened, images_dir)
        assert self.parse
        return self.marked(read_records(parse_records(opened, self.parse, self.name), opened, images_dir))

    def marked(self, boxes: Boxes) -> Boxes:
        return replace(boxes, origin=boxes.origin | EMPTY_IS_CHECKED) if self.empty_is_checked else boxes


COCO = Format("COCO JSON", (".json",), coco.recognises, read_whole=coco.read_input)
YOLO = Format("YOLO", (), yolo.recognises, read_whole=yolo.read_input)  # a folder's is not one file
# Where two formats in a folder label one image, the earlier counts: the later is likelier a conversion.
FORMATS = (
    Format("VOC XML", (".xml",), voc.recognises, voc.parse, file_per_image=True, empty_is_checked=True),
    Format("CVAT XML", (".xml",), cvat.recognises, cvat.parse),
    Format(
        "Label Studio JSON", (".json",), label_studio.recognises, label_studio.parse, empty_is_checked=True
    ),
    Format("JSON lines", (".jsonl", ".ndjson"), json_lines.recognises, json_lines.parse),
    Format(
        "labelme JSON",
        (".json",),
        labelme.recognises,
        labelme.parse,
        file_per_image=True,
        empty_is_checked=True,
    ),
    COCO,
    YOLO,
    Format("CSV", (".csv", ".tsv"), csv_table.recognises, csv_table.parse),
)
FORMAT_NAMES = ", ".join(format_.name for format_ in FORMATS)


def format_of(opened: Input) -> Format | None:
    """By its contents, not its name. Nothing is read away."""
    head = opened.head
    if opened.file.seekable():
        start = opened.file.tell()
        head = opened.file.read(SNIFFED_BYTES)
        opened.file.seek(start)
    head = head.replace(b"\0", b"")  # so that UTF-16 reaches its reader, which reads it or names the cause
    if coco.is_ours(head):  # the settings in its origin may have any keys
        return COCO
    return next((format_ for format_ in FORMATS if format_.recognises(head)), None)
