from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("scores", type=options.PATH, nargs=-1, required=True)
@click.option("--plot", type=options.PATH, metavar="FILE", help="Also plot AP by labelled images, as a PNG.")
@options.quiet
def tabulate(scores: tuple[Path, ...], plot: Path | None) -> None:
    """Put SCORES, the files that `evaluate --json` wrote, in one Markdown table.

    A row is named after its files. Where a labels.json lies beside a file, as `make compare` leaves it,
    there is a row for each number of labelled images too. Files that share a row are taken for repeats with
    other seeds, and give a mean and a standard deviation.

    \b
    Examples:
      aptdet tabulate out/recall/*.json
      aptdet tabulate out/compare/*/{none,stage2}.json --plot compare.png
    """
    from aptdet_cli.evaluation.comparison import as_markdown, gather_rows

    rows = gather_rows(scores)
    if plot:
        from aptdet_cli.pictures.comparison import plot_comparison

        plot_comparison([row for row in rows if row.labelled], plot)
    click.echo(as_markdown(rows))
