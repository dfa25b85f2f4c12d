from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("source", metavar="[BOXES]", type=options.PATH, required=False)
@click.option(
    "--fraction",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="F",
    help="Keep this share of the images.",
)
@click.option("--shots", type=click.IntRange(1), metavar="K", help="Keep K boxes of each class.")
@click.option("--suggest", type=click.IntRange(1), metavar="N", help="Keep the N images to label next.")
@click.option("--labels", type=options.PATH, metavar="BOXES", help="For --suggest: the labels so far.")
@click.option("--classes", metavar="A,B,...", help="Keep only these classes, by name or id.")
@click.option(
    "--without",
    type=options.PATH,
    multiple=True,
    metavar="IMAGES",
    help="Drop these photos, and their copies. May be repeated.",
)
@click.option("--rest", is_flag=True, help="Keep what the same command would leave out.")
@options.seed
@options.images
@options.output
@options.quiet
def subset(
    source: Path | None,
    fraction: float | None,
    shots: int | None,
    suggest: int | None,
    labels: Path | None,
    classes: str | None,
    without: tuple[Path, ...],
    rest: bool,
    seed: int,
    images_dir: Path | None,
    output: Path | None,
) -> None:
    """Keep part of a labelled set.

    --fraction keeps a random share of the images, at least one, with all their boxes. With one seed, a
    smaller fraction is part of every larger one.

    --shots keeps exactly K boxes of each class, or all of a rarer class, and no crowd box. It prefers images
    whose boxes all fit, since an object without its box is learnt as background.

    --suggest takes pseudo-labels from `aptdet cluster`, and keeps the images that together cover the
    pseudo-classes best. They are crowded, so they save photos but not boxes. For later rounds it takes a
    fine-tuned run's predictions and --labels, and draws at random, which did better for each box than
    seeking uncertain ones. No photo of --labels comes up again.

    --classes drops the other classes and their boxes, and keeps every image. It applies before the others.

    --without drops the photos of a folder, list or boxes file, even where they have been copied, renamed or
    saved again. It applies first, and --rest does not bring them back.

    --rest keeps the images that the others leave out, which makes a split. With --classes alone it keeps
    the other classes. Image and category ids never change.

    \b
    Examples:
      aptdet subset train.json --fraction 0.05 --seed 1 -o few.json
      aptdet subset train.json --fraction 0.05 --seed 1 --rest -o others.json
      aptdet subset train.json --classes bird,bus,cow --shots 10 -o novel.json
      aptdet subset labels.json --without val.json -o train.json
      aptdet subset stage0.h5 --suggest 20 | aptdet list > to-label.txt
      aptdet predict tuned photos | aptdet subset --suggest 20 --labels labels.json -o next.json
    """
    import logging
    from dataclasses import replace

    import numpy as np

    from aptdet_cli.data import subsets
    from aptdet_cli.data.labels import read_labels
    from aptdet_cli.data.suggesting import suggest_images
    from aptdet_cli.errors import UserError
    from aptdet_cli.files.provenance import LABELLED_IMAGES, MEASURED, PSEUDO_LABELS, made_by
    from aptdet_cli.formats.box_files import read_boxes, write_boxes
    from aptdet_cli.formats.sources import find_images

    ways = sum(way is not None for way in (fraction, shots, suggest))
    if ways > 1 or not (ways or classes or without):
        raise click.UsageError(
            "give one of --fraction, --shots and --suggest, or --classes or --without alone"
        )
    if rest and not (ways or classes):
        raise click.UsageError("--rest needs --fraction, --shots, --suggest or --classes")
    if fraction and np.isnan(fraction):
        raise click.UsageError("--fraction nan is not a share")
    if labels and not suggest:
        raise click.UsageError("--labels is for --suggest")
    whole = boxes = read_boxes(source, images_dir)
    labelled = read_labels(labels, None, class_agnostic=False) if labels else None
    if dropped := [*map(find_images, without), *([labelled.images] if labelled else [])]:
        boxes = subsets.without_photos(boxes, dropped)
    if classes:
        chosen = subsets.choose_classes(boxes.classes, classes)
        if rest and not ways:
            chosen = np.setdiff1d(np.arange(len(boxes.classes)), chosen)
        boxes = subsets.only_classes(boxes, chosen)
    if ways:
        if fraction:
            images = subsets.fraction_of_images(boxes, fraction, seed)
        elif shots:
            images, wanted = subsets.shots_per_class(boxes, shots, seed)
            boxes = boxes if rest else boxes.keep(wanted)
        elif suggest:
            if boxes.classes.clustering:
                images = suggest_images(boxes, suggest)
            elif labelled and boxes.scores is not None:
                images = subsets.shuffled_images(boxes, seed)[:suggest]
            else:
                raise UserError(
                    f"{source or 'standard input'}: has no pseudo-classes; "
                    "give the output of `aptdet cluster`, or predictions and --labels"
                )
        boxes = boxes.take_images(np.setdiff1d(np.arange(len(boxes.images)), images) if rest else images)
    if not (len(boxes.images) and len(boxes.classes)):
        raise UserError(f"{source or 'standard input'}: nothing is left of it; keep more")
    origin = made_by(
        "subset",
        fraction=fraction,
        shots=shots,
        suggest=suggest,
        classes=classes,
        rest=rest,
        seed=seed,
        without=len(without),
    )
    origin |= {
        key: whole.origin[key] for key in (*MEASURED, *PSEUDO_LABELS, LABELLED_IMAGES) if key in whole.origin
    }
    write_boxes(replace(boxes, origin=origin | ({"input": whole.origin} if whole.origin else {})), output)
    logging.getLogger(__name__).info(
        "kept %d of %d images and %d of %d boxes",
        len(boxes.images),
        len(whole.images),
        len(boxes),
        len(whole),
    )
