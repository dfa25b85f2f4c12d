"""CSV as spreadsheets save it, and as they open it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What a spreadsheet would run as a formula, or turn into a number, date or truth value. 7 survives; 007 not.
NOT_TEXT = re.compile(
    rf"\s*[-=+@'].*|[\t\r].*|(?!(0|[1-9]\d{{0,10}})$)[\d.,:/% -]+(e[-+]?\d+)?|true|false"
    rf"|({MONTHS})[a-z]*[-/ ]?\d+|\d+[-/ ]?({MONTHS})[a-z]*",
    re.IGNORECASE | re.DOTALL,
)


def as_text(name: str) -> str:
    """With an apostrophe in front, where a spreadsheet would take the name for something else."""
    return f"'{name}" if NOT_TEXT.fullmatch(name) else name


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and NOT_TEXT.fullmatch(cell[1:]) else cell


def find_header(lines: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str] | None:
    """The position of the header among a file's first lines, and the delimiter that makes it one."""
    for position, line in enumerate(lines[:MOST_TITLE_LINES]):
        for delimiter in DELIMITERS:
            if is_header([cell.strip().strip('"') for cell in line.split(delimiter)]):
                return position, delimiter
    return None


def rows_under_header(
    file: IO[bytes], is_header: Callable[[list[str]], bool]
) -> Iterator[tuple[int, list[str]]]:
    """The header, if there is one, and every later row that is not empty, with their line numbers."""
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    try:
        lines = list(itertools.islice(text, MOST_TITLE_LINES))
        if found := find_header(lines, is_header):
            start, delimiter = found
            rows = csv.reader(
                itertools.chain(lines[start:], text), delimiter=delimiter, skipinitialspace=True
            )
            for row in rows:
                if any(cells := [cell.strip() for cell in row]):
                    yield start + rows.line_num, cells
    except csv.Error as error:
        raise ValueError(str(error)) from error
    finally:
        if not file.closed:
            text.detach()  # the caller closes the file
