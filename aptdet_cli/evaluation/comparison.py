"""Scores of several runs and seeds, side by side."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from aptdet_cli.errors import UserError
from aptdet_cli.formats.box_files import read_boxes

FIGURES = ("AP", "AP50", "AR100")


@dataclass
class Row:
    name: str
    labelled: int | None  # images, where known
    repeats: list[dict[str, float]] = field(default_factory=list)

    def mean(self, figure: str) -> float:
        return fmean(repeat[figure] for repeat in self.repeats)

    def spread(self, figure: str) -> float:
        return stdev(repeat[figure] for repeat in self.repeats) if len(self.repeats) > 1 else 0.0


def gather_rows(files: Iterable[Path]) -> list[Row]:
    rows: dict[tuple[str, int | None], Row] = {}
    for file in files:
        try:
            card = json.loads(file.read_bytes())
            figures = {name: 100 * card[name] for name in FIGURES} | {"boxes": card["boxes_per_image"]}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{file}: holds no scores; give what `aptdet evaluate --json` wrote") from error
        labels = file.with_name("labels.json")
        key = file.stem, len(read_boxes(labels).images) if labels.exists() else None
        rows.setdefault(key, Row(*key)).repeats.append(figures)
    return sorted(rows.values(), key=lambda row: row.labelled or 0)


def as_markdown(rows: list[Row]) -> str:
    def cell(row: Row, figure: str) -> str:
        return f"{row.mean(figure):.1f}" + (f" ± {row.spread(figure):.1f}" if len(row.repeats) > 1 else "")

    names = [row.name.replace("|", r"\|") for row in rows]
    figures = {figure: [cell(row, figure) for row in rows] for figure in FIGURES}
    if any(row.labelled for row in rows):
        columns = {"Labelled images": [str(row.labelled or "") for row in rows], "Start": names, **figures}
        columns["Seeds"] = [str(len(row.repeats)) for row in rows]
    else:
        columns = {"Boxes from": names, **figures, "Boxes an image": [cell(row, "boxes") for row in rows]}
    padded = []
    for title, cells in columns.items():
        width = max(map(len, [title, *cells]))
        padded.append([text.ljust(width) for text in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
