from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("source", metavar="[BOXES]", type=options.PATH, required=False)
@click.option("--truth", type=options.PATH, required=True, metavar="BOXES", help="The real labels.")
@click.option("--class-agnostic", is_flag=True, help="Take all classes, on both sides, for one.")
@click.option("--classes", metavar="A,B,...", help="Score only these classes of the truth, by name or id.")
@click.option(
    "--max-boxes",
    type=click.IntRange(1),
    metavar="N",
    help="Score each image's N best boxes. Default: COCO's 100 of each class, or all in dense scenes.",
)
@click.option(
    "--min-score",
    type=float,
    metavar="S",
    help="Add precision, recall and F1 of the boxes that score S or more.",
)
@click.option("--masks/--no-masks", default=True, help="Score masks too, where both files have them.")
@click.option(
    "--missing",
    type=click.Choice(["refuse", "skip", "miss"]),
    default="refuse",
    help="True images that BOXES lacks: refuse them, leave them out, or count their objects as missed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object of fractions, not a table.")
@options.output
@options.quiet
def evaluate(
    source: Path | None,
    truth: Path,
    class_agnostic: bool,
    classes: str | None,
    max_boxes: int | None,
    min_score: float | None,
    masks: bool,
    missing: str,
    as_json: bool,
    output: Path | None,
) -> None:
    """Score boxes against the truth.

    Prints COCO's average precision and recall, overall, by size and by class, equal to those of
    pycocotools. BOXES is any boxes file, proposals, or COCO's bare results list. A box without a score
    counts as 1. No image is opened. If a true image has over 100 objects, COCO's limit of 100 boxes is
    lifted, and a line says so.

    It also splits the lost AP by type of error, and recommends the --min-score that gives the best F1,
    for all classes and for each. VOC07 is AP50 as the devkit of PASCAL VOC 2007 measures it.

    Images are paired by the longest unique ending of their paths, and classes by name. Only a bare results
    list goes by ids, which must be the truth's.

    Proposals and pseudo-classes have no real class, so they are scored class-agnostically, and a warning
    says so. For pseudo-classes, purity and NMI tell how well they follow the real classes of the objects
    that they hit at IoU 0.5.

    \b
    Examples:
      aptdet evaluate stage0.h5 --truth val.json --class-agnostic --max-boxes 36
      aptdet predict run val.json | aptdet evaluate --truth val.json --json
      aptdet evaluate found.json --truth val.json --min-score 0.3
      aptdet evaluate results.json --truth val.json --classes bird,bus,cow
    """
    import json

    from aptdet_cli.evaluation import scorecard
    from aptdet_cli.evaluation.table import as_table
    from aptdet_cli.files.inputs import open_input
    from aptdet_cli.files.output import open_output
    from aptdet_cli.formats.box_files import boxes_from, read_boxes
    from aptdet_cli.formats.coco import is_results_list, read_coco_results

    if str(truth) == "-" and str(source or "-") == "-":
        raise click.UsageError("BOXES and --truth cannot both be standard input")
    real = read_boxes(truth)
    if source and source.is_dir():
        found = read_boxes(source)
    else:
        with open_input(source) as opened:
            is_results = is_results_list(opened.head)
            found = read_coco_results(opened.file, opened.path, real) if is_results else boxes_from(opened)
    card = scorecard.evaluate(
        found,
        real,
        class_agnostic=class_agnostic,
        classes=classes,
        max_boxes=max_boxes,
        min_score=min_score,
        masks=masks,
        missing=missing,
    )
    with open_output(output, binary_data=False) as file:
        file.write(((json.dumps(card) if as_json else as_table(card)) + "\n").encode())
