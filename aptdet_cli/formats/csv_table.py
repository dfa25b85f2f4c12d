"""CSV with a row for each box. Its header says which columns it has."""

import codecs
import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.shapes import voc_box
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.files.output import open_output
from aptdet_cli.formats.records import Record, Shape, stated_size
from aptdet_cli.formats.spreadsheets import as_text, find_header, from_text, rows_under_header

# Headings count by their letters and digits alone, in lower case. The first of a list that is there is taken.
FILE = (
    "filename",
    "imagename",
    "imagepath",
    "imagefile",
    "filepath",
    "image",
    "file",
    "path",
    "img",
    "imageid",
)
CLASS = (
    "classname",
    "labelname",
    "categoryname",
    "class",
    "label",
    "category",
    "name",
    "classid",
    "categoryid",
)
SCORE = ("score", "confidence", "conf")
BOX_COLUMNS: dict[tuple[str, ...], str] = {
    ("xmin", "ymin", "xmax", "ymax"): "voc",
    ("x1", "y1", "x2", "y2"): "corners",
    ("left", "top", "right", "bottom"): "corners",
    **{
        (x, y, *extent): kind
        for kind, starts in {
            "corner": [("x", "y"), ("xmin", "ymin"), ("left", "top"), ("bboxx", "bboxy")],
            "centre": [("xcenter", "ycenter"), ("centerx", "centery"), ("cx", "cy")],
        }.items()
        for x, y in starts
        for extent in [("bboxwidth", "bboxheight"), ("bboxw", "bboxh"), ("w", "h"), ("width", "height")]
    },
}
WITHOUT_HEADER = ["path", "x1", "y1", "x2", "y2", "class"]  # keras-retinanet's
WRITTEN = ["file_name", "class", "score", "x", "y", "width", "height", "image_width", "image_height"]

log = logging.getLogger(__name__)


def recognises(head: bytes) -> bool:
    return find_header(head.decode("utf-8-sig", "ignore").splitlines(), _starts_table) is not None


def _headings(cells: list[str]) -> list[str]:
    return [re.sub("[^a-z0-9]", "", cell.lower()) for cell in cells]


def _box_columns(headings: list[str]) -> tuple[str, ...] | None:
    return next((columns for columns in BOX_COLUMNS if set(columns) <= set(headings)), None)


def _is_header(cells: list[str]) -> bool:
    headings = _headings(cells)
    return bool(set(headings) & set(FILE) and _box_columns(headings))


def _starts_table(cells: list[str]) -> bool:
    is_bare_row = len(cells) == len(WITHOUT_HEADER) and Path(cells[0]).suffix.lower() in IMAGE_SUFFIXES
    # With a class at the end that is a number, the columns could be in any order.
    is_bare_row = is_bare_row and bool(re.fullmatch(r"([\d.]+,){4}.*[^\d.].*|,{4}", ",".join(cells[1:])))
    return is_bare_row or _is_header(cells)


def parse(file: IO[bytes]) -> Iterator[Record]:
    header, headings, columns = None, WITHOUT_HEADER, tuple(WITHOUT_HEADER[1:5])
    for number, (line, cells) in enumerate(rows_under_header(file, _starts_table)):
        if number == 0 and _is_header(cells):
            header, headings = cells, _headings(cells)
            columns = _box_columns(headings) or columns
            if set(headings).isdisjoint(CLASS):
                log.warning("no column is headed class or label, so every box is an 'object'")
        elif cells != header:  # files that were joined with cat repeat it
            try:
                if any(cells[len(headings) :]) or not set(columns) <= set(headings[: len(cells)]):
                    raise ValueError(f"it has {len(cells)} cells for {len(headings)} columns")
                yield _record(dict(zip(headings, cells, strict=False)), columns)
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from error


def _record(row: dict[str, str], columns: tuple[str, ...]) -> Record:
    def cell(*headings: str) -> str:
        return from_text(next((row[key] for key in headings if key in row and key not in columns), ""))

    size = (cell(f"image{side}", f"img{side}", side) for side in ("width", "height"))
    record = Record(
        cell(*FILE), stated_size(*(text and _number(text) for text in size)), folder=cell("imagefolder")
    )
    if not record.name:
        raise ValueError("it names no image")
    if any(row.get(key) for key in columns):  # a row without a box is an image without objects
        if not cell(*CLASS) and row.keys() & CLASS:
            raise ValueError("its box has no class")
        xywh = _box(BOX_COLUMNS[columns], *(_number(row.get(key, "")) for key in columns))
        score = _number(cell(*SCORE)) if cell(*SCORE) else None
        crowd, difficult = (cell(key).lower() in ("1", "1.0", "true") for key in ("iscrowd", "difficult"))
        record.shapes.append(Shape(cell(*CLASS) or "object", xywh, score, crowd, difficult))
    return record


def _number(text: str) -> float:
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise ValueError(f"the comma in {text} could mark thousands or decimals, so write a point or nothing")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None


def _box(kind: str, a: float, b: float, c: float, d: float) -> list[float]:
    if kind == "corner":
        return [a, b, c, d]
    if kind == "centre":
        return [a - c / 2, b - d / 2, c, d]
    if kind == "voc" and all(edge.is_integer() for edge in (a, b, c, d)):  # fractions number no pixels
        return voc_box(a, b, c, d)
    return [min(a, c), min(b, d), round(abs(c - a), 9), round(abs(d - b), 9)]


def write_csv(parts: Iterable[Boxes], output: Path | None) -> None:
    """Each part is written and flushed before the next is asked for. The first decides the columns."""
    marks = None
    with open_output(output, binary_data=False) as file:
        for boxes in parts:
            text = io.StringIO()
            writer = csv.writer(text, lineterminator="\n")
            if marks is None:
                marks = {"iscrowd": "crowd", "difficult": "difficult"} if boxes.crowd is not None else {}
                if not "".join([*boxes.classes.names, *boxes.images.names.tolist()]).isascii():
                    file.write(codecs.BOM_UTF8)  # or Excel takes UTF-8 for the system's code page
                writer.writerow([*WRITTEN, *marks, "image_folder"])
            for image in range(len(boxes.images)):
                writer.writerows(_rows(boxes, image, list(marks.values())))
                file.write(text.getvalue().encode())
                text.seek(0)
                text.truncate()
            file.write(text.getvalue().encode())
            file.flush()


def _rows(boxes: Boxes, image: int, marks: list[str]) -> Iterator[list]:
    name, size = as_text(str(boxes.images.names[image])), boxes.images.sizes[image].tolist()
    folder, rows = str(boxes.images.root or ""), range(*boxes.offsets[image : image + 2])
    if not rows:
        yield [name, *[""] * 6, *size, *[""] * len(marks), folder]
    for row in rows:
        score = "" if boxes.scores is None else boxes.scores.item(row)
        flags = [
            int(column is not None and column[row]) for column in (getattr(boxes, mark) for mark in marks)
        ]
        class_name = as_text(boxes.classes.names[boxes.labels[row]])
        yield [name, class_name, score, *boxes.xywh[row].tolist(), *size, *flags, folder]
