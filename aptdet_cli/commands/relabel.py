from pathlib import Path
from typing import Any

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("images", type=options.PATH, nargs=-1)
@options.output
@options.min_score
@options.max_boxes
@click.option(
    "--nms",
    "overlap",
    type=click.FloatRange(0, 1),
    default=0.55,
    metavar="IOU",
    help="Most overlap of two boxes.",
)
@options.masks
@options.scale
@options.every
@options.cache
@options.images
@options.shard
@options.device
@options.quiet
def relabel(
    run: Path,
    images: tuple[Path, ...],
    output: Path | None,
    every: float | None,
    images_dir: Path | None,
    **settings: Any,
) -> None:
    """Label IMAGES with RUN's detector, for the next stage to train on.

    IMAGES are as for `aptdet predict`. Each image gets its best boxes, which are then thinned by
    NMS across classes, with no score floor: hard objects score low, and the next stage learns most from
    them. Boxes keep the run's classes or pseudo-classes.

    The output is COCO JSON, or HDF5 if FILE ends in .h5.

    \b
    Examples:
      aptdet relabel stage1 photos -o stage1.h5
      aptdet relabel labeller photos --min-score 0.2 -o warmup.h5
    """
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import PSEUDO_LABELS, made_by
    from aptdet_cli.formats.box_files import write_boxes
    from aptdet_cli.formats.runs import open_finished_run
    from aptdet_cli.formats.sources import find_images

    check_output(output, binary_data=False)
    trained, image_set = open_finished_run(run), find_images(images, images_dir, every, distinct=True)

    from aptdet_cli.inference.image_sets import plan_job

    chosen = {name: settings[name] for name in ("max_boxes", "min_score", "overlap", "scale")}
    origin = made_by("relabel", model=trained.digest, **chosen) | PSEUDO_LABELS
    write_boxes(plan_job(trained, image_set, origin, **settings).all(), output)
