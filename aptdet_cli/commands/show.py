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
    help="A folder for PNG drawings, NAME.mp4, or NAME.html. Default: a report on standard output.",
)
@click.option("--truth", type=options.PATH, metavar="BOXES", help="Real labels to show beside the boxes.")
@click.option(
    "--count",
    type=click.IntRange(1),
    metavar="N",
    help="Show N random images. Default: 200 drawings, all in a video, 8 in a report (48 at most).",
)
@click.option(
    "--max-boxes",
    type=click.IntRange(1),
    metavar="N",
    help="Draw the N best-scored boxes. Default: 15, or all with --min-score.",
)
@click.option("--min-score", type=float, metavar="S", help="Draw and count the boxes that score S or more.")
@options.seed
@options.images
@options.quiet
def show(
    sources: tuple[Path, ...],
    output: Path | None,
    truth: Path | None,
    count: int | None,
    max_boxes: int | None,
    min_score: float | None,
    seed: int,
    images_dir: Path | None,
) -> None:
    """Draw boxes, or write an HTML report.

    With -o FOLDER, draws the boxes and masks of one boxes file on its images, as PNG files. With --truth,
    the real labels stand on the right. Boxes without scores are all drawn. With -o NAME.mp4, .mov or
    .mkv, the drawings become a video. Other commands never take drawings for photos.

    With -o NAME.html, writes one page that needs no other file and no network. Each INPUT is a boxes file,
    proposals, or a run folder, and they stand side by side in the order given. The page has sample images,
    crops of the largest classes, the numbers and sizes of boxes, each run's loss and AP, and scores against
    --truth. Runs given alone bring the labels that they were trained on. The page does not grow with the
    data.

    Detections with --truth add what the detector gets wrong: precision-recall curves, AP by class and by
    type of error, a confusion matrix, the worst photos, likely mistakes in the labels, and the step that
    would help most. Beside a run, detections are shown from the score that gives the best F1, or from 0.3
    without --truth.

    \b
    Examples:
      aptdet show stage0.h5 --truth val.json -o drawings
      aptdet predict run photos | aptdet show --min-score 0.3 -o drawings
      aptdet predict run clip.mp4 --every 0 | aptdet show --min-score 0.3 -o drawn.mp4
      aptdet show finetune found.json --truth val.json -o report.html
      aptdet show stage0.h5 stage1 stage1.h5 stage2 stage2.h5 -o report.html
    """
    import sys
    from dataclasses import replace

    from aptdet_cli.files.frames import VIDEO_SUFFIXES
    from aptdet_cli.files.output import check_output, is_stdout, open_output
    from aptdet_cli.files.videos import WRITTEN_SUFFIXES
    from aptdet_cli.formats.box_files import read_boxes
    from aptdet_cli.pictures.annotated import write_drawings, write_drawn_video
    from aptdet_cli.pictures.report import build_report, read_located
    from aptdet_cli.pictures.sampling import Choice

    inputs = list(sources) or [Path("-")]
    if output is None and sys.stdout.isatty():
        raise click.UsageError("give -o FOLDER for drawings, or -o NAME.html for a report")
    real = replace(read_boxes(truth), scores=None) if truth else None  # corrected boxes may keep scores
    choice = Choice(count, max_boxes, min_score, seed)
    if output is None or is_stdout(output) or output.suffix.lower() in (".html", ".htm"):
        check_output(output, binary_data=False)
        page = build_report(inputs, real, images_dir, choice)
        with open_output(output, binary_data=False) as file:
            file.write(page.encode())
    elif len(inputs) > 1 or inputs[0].is_dir():
        raise click.UsageError(
            "drawings are made from one boxes file; for runs or several files, give -o NAME.html"
        )
    elif output.suffix.lower() in VIDEO_SUFFIXES:
        if output.suffix.lower() not in WRITTEN_SUFFIXES:
            raise click.UsageError(f"-o {output}: a video's name must end in {' or '.join(WRITTEN_SUFFIXES)}")
        check_output(output, binary_data=True)
        write_drawn_video(read_located(inputs[0], images_dir), real, choice, output)
    elif output.is_file() or output.suffix.lower() == ".png":
        raise click.UsageError(f"-o {output}: drawings need a folder, as each image makes one")
    else:
        write_drawings(read_located(inputs[0], images_dir), real, replace(choice, count=count or 200), output)
