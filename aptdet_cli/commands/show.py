from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("sources", metavar="[INPUT]...", type=options.PATH, nargs=-1)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="PATH",
    help="A folder for PNG drawings, or NAME.html for a report. Default: a report on standard output.",
)
@click.option("--truth", type=options.PATH, metavar="BOXES", help="Real labels to show beside the boxes.")
@click.option(
    "--count",
    type=click.IntRange(1),
    metavar="N",
    help="Show N random images. Default: 200 drawings, or 8 in a report, which takes 48 at most.",
)
@click.option(
    "--max-boxes", type=click.IntRange(1), default=15, metavar="N", help="Draw the N best-scored boxes."
)
@click.option("--min-score", type=float, metavar="S", help="Draw only boxes that score S or more.")
@options.seed
@options.images
@options.quiet
def show(
    sources: tuple[Path, ...],
    output: Path | None,
    truth: Path | None,
    count: int | None,
    max_boxes: int,
    min_score: float | None,
    seed: int,
    images_dir: Path | None,
) -> None:
    """Draw boxes, or write an HTML report.

    With -o FOLDER, draws the boxes and masks of one boxes file on its images, as PNG files. With --truth,
    the real labels stand on the right. Boxes without scores are all drawn.

    With -o NAME.html, writes one page that needs no other file and no network. Each INPUT is a boxes file,
    proposals, or a run folder, and they stand side by side in the order given. The page has sample images,
    crops of the largest classes, the numbers and sizes of boxes, each run's loss and AP, and scores against
    --truth. Runs given alone bring the labels that they were trained on. The page does not grow with the
    data.

    \b
    Examples:
      aptdet show stage0.h5 --truth val.json -o drawings
      aptdet predict run photos | aptdet show --min-score 0.3 -o drawings
      aptdet show stage0.h5 stage1 stage1.h5 stage2 stage2.h5 -o report.html
    """
    import sys

    from aptdet_cli.files.output import check_output, is_stdout, open_output
    from aptdet_cli.formats.box_files import read_boxes
    from aptdet_cli.pictures.folder import write_drawings
    from aptdet_cli.pictures.report import build_report, read_located
    from aptdet_cli.pictures.sampling import Choice

    inputs = list(sources) or [Path("-")]
    if output is None and sys.stdout.isatty():
        raise click.UsageError("give -o FOLDER for drawings, or -o NAME.html for a report")
    real = read_boxes(truth) if truth else None
    if output is None or is_stdout(output) or output.suffix.lower() in (".html", ".htm"):
        check_output(output, binary_data=False)
        page = build_report(inputs, real, images_dir, Choice(count or 8, max_boxes, min_score, seed))
        with open_output(output, binary_data=False) as file:
            file.write(page.encode())
    elif len(inputs) > 1 or inputs[0].is_dir():
        raise click.UsageError(
            "drawings are made from one boxes file; for runs or several files, give -o NAME.html"
        )
    elif output.is_file() or output.suffix.lower() == ".png":
        raise click.UsageError(f"-o {output}: drawings need a folder, as each image makes one")
    else:
        write_drawings(
            read_located(inputs[0], images_dir),
            real,
            Choice(count or 200, max_boxes, min_score, seed),
            output,
        )
