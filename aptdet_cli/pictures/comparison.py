"""The plot of `make compare`: AP by number of labelled images, a line for each start."""

from pathlib import Path

from matplotlib.figure import Figure

from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.comparison import Row
from aptdet_cli.files.output import open_output


def plot_comparison(rows: list[Row], output: Path) -> None:
    if not rows:
        raise UserError(f"{output}: no score has a labels.json beside it to plot against; drop --plot")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row.name for row in rows):
        points = [(row.labelled, row.mean("AP"), row.spread("AP")) for row in rows if row.name == name]
        counts, means, spreads = zip(*points, strict=True)
        axes.errorbar(counts, means, spreads, marker="o", capsize=3, label=name.replace("$", r"\$"))
    axes.set(
        xscale="log", xlabel="labelled images", ylabel="AP (mean and standard deviation)", ylim=(0, None)
    )
    ticks = sorted({row.labelled or 0 for row in rows})
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(title="start")
    with open_output(output, binary_data=True) as file:
        figure.savefig(file, format="png", dpi=150)
