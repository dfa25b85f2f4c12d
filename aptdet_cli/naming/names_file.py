"""Tile ids, and the CSV file that gives them names.

An id such as c3fa9c2d1_17_204 spells out its clustering and its pseudo-classes. So it means the same on
any machine, in any release and for any stage's boxes, and no spreadsheet takes it for a number.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Classes
from aptdet_cli.boxes.pairing import class_key
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import open_input
from aptdet_cli.formats.spreadsheets import from_text, rows_under_header

# What a pseudo-class can be, other than a position in the list of names.
UNNAMED, UNSURE, BACKGROUND = -1, -2, -3
MARKS = {"?": UNSURE, "-": BACKGROUND}


@dataclass(frozen=True)
class Names:
    names: tuple[str, ...]  # in alphabetical order, each as it was first spelt
    given: np.ndarray  # [K] each pseudo-class's position in `names`, or one of the three marks


def id_prefix(classes: Classes) -> str:
    return f"c{str(classes.clustering)[:8]}"


def tile_id(classes: Classes, members: Iterable[int]) -> str:
    return "_".join([id_prefix(classes), *(str(classes.ids[member]) for member in members)])


def read_names(path: Path, classes: Classes) -> Names:
    positions = {str(class_id): position for position, class_id in enumerate(classes.ids)}
    spellings: dict[str, str] = {}
    keys: dict[int, tuple[str, int]] = {}  # pseudo-class -> its name's key, and the line that gave it
    for line, tile, name in _named_rows(path):
        prefix, *members = tile.lower().split("_")
        if not (members and prefix.startswith("c")):
            raise UserError(f"{path}: line {line}: {tile!r} is no tile's id; copy the ids from the gallery")
        if prefix != id_prefix(classes).lower():
            raise UserError(
                f"{path}: line {line}: names a tile of another clustering ({prefix}, not "
                f"{id_prefix(classes)}); give the boxes of that gallery, or name a gallery of these"
            )
        key = class_key(name)
        spellings.setdefault(key, name)
        for member in members:
            if member not in positions:
                raise UserError(f"{path}: line {line}: there is no pseudo-class {member!r}; restore the id")
            earlier, earlier_line = keys.setdefault(positions[member], (key, line))
            if earlier != key:
                raise UserError(
                    f"{path}: lines {earlier_line} and {line} call one pseudo-class both "
                    f"{spellings[earlier]!r} and {name!r}; delete one of them"
                )
    real = sorted(spellings.keys() - MARKS.keys())
    if not real:
        raise UserError(f"{path}: names no tile; type some names into the gallery, and save again")
    codes = MARKS | {key: position for position, key in enumerate(real)}
    given = np.full(len(classes), UNNAMED)
    given[list(keys)] = [codes[key] for key, _ in keys.values()]
    return Names(tuple(spellings[key] for key in real), given)


def _named_rows(path: Path) -> list[tuple[int, str, str]]:
    """The line, id and name of each row that has a name."""
    with open_input(path) as opened:
        try:
            rows = list(rows_under_header(opened.file, lambda cells: {"id", "name"} <= set(_lower(cells))))
        except UnicodeError as error:
            raise UserError(f"{path}: is not UTF-8 text; save it as CSV UTF-8") from error
        except ValueError as error:
            raise UserError(f"{path}: {error}; save it as CSV UTF-8") from error
    if not rows:
        raise UserError(f"{path}: has no header id,name; give the file that the gallery saved")
    header, named = _lower(rows[0][1]), []
    for line, cells in rows[1:]:
        if any(cells[len(header) :]):
            raise UserError(f"{path}: line {line} has more cells than the header; put its name in quotes")
        row = dict(zip(header, cells, strict=False))
        # Files that were joined with cat repeat the header.
        if (name := " ".join(from_text(row.get("name", "")).split())) and _lower(cells) != header:
            named.append((line, row.get("id", ""), name))
    return named


def _lower(cells: list[str]) -> list[str]:
    return [cell.lower().removeprefix("\ufeff") for cell in cells]
