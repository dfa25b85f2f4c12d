"""The report's charts, as SVG. Users' names never enter them: the page writes the legends."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

COLOURS = ("#2f6fde", "#e8890c", "#1a9e77", "#c2417f", "#7a5bd1", "#1aa3c4", "#9a7b24", "#d6453d")
MAX_POINTS = 200
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "aptdet",  # equal inputs give equal pages
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.2,
    **dict.fromkeys(
        ("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), "#7d8590"
    ),
}

Series = tuple[str, np.ndarray, np.ndarray]  # name, x, y


@dataclass(frozen=True)
class Chart:
    title: str
    uri: str
    legend: list[tuple[str, str]]  # name and colour


def line_chart(
    title: str,
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    steps: bool = False,
    colours: Sequence[str] = COLOURS,
) -> Chart:
    """With `steps`, each series is a histogram: x holds the edges of its bins."""
    legend = [(name, colours[number % len(colours)]) for number, (name, _, _) in enumerate(series)]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 3), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        for (_, x, y), (_, colour) in zip(series, legend, strict=True):
            if steps:
                axes.stairs(y, x, color=colour, fill=True, alpha=0.12)
                axes.stairs(y, x, color=colour, linewidth=1.5)
            else:
                axes.plot(
                    _thinned(x), _thinned(y), color=colour, marker="o" if len(x) < 20 else "", markersize=3
                )
        axes.set_ylim(bottom=0)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None})
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", legend)


def _thinned(values: np.ndarray) -> list[float]:
    return [part.mean() for part in np.array_split(values, min(len(values), MAX_POINTS))]


def training_charts(metrics: list[dict[str, Any]]) -> list[Chart]:
    """Loss and AP by step, as far as the log has them."""

    def curves(names: Sequence[str], scale: float) -> list[Series]:
        logged = (
            (name, [(row["step"], row[name]) for row in metrics if row.get(name) is not None])
            for name in names
        )
        return [(name, np.array(rows)[:, 0], scale * np.array(rows)[:, 1]) for name, rows in logged if rows]

    parts = sorted({name for row in metrics for name in row if name.startswith("loss/")})[: len(COLOURS) - 1]
    panels = [
        ("Loss", curves(["loss", *parts], 1), "loss"),
        ("Validation", curves(["AP", "AP50"], 100), "percent"),
    ]
    return [line_chart(title, series, "step", unit) for title, series, unit in panels if series]
