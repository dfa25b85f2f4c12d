from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("run", type=options.PATH)
@click.argument("images", type=options.PATH, required=False)
@options.output
@click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.0, metavar="S", help="Drop boxes under S."
)
@click.option(
    "--max-boxes", type=click.IntRange(1), default=100, metavar="N", help="Boxes an image, before NMS."
)
@click.option(
    "--nms", type=click.FloatRange(0, 1), default=0.55, metavar="IOU", help="Most overlap of two boxes."
)
@options.cache
@options.images
@options.shard
@options.device
@options.quiet
def relabel(
    run: Path,
    images: Path | None,
    output: Path | None,
    min_score: float,
    max_boxes: int,
    nms: float,
    cache: Path | None,
    images_dir: Path | None,
    shard: tuple[int, int] | None,
    device: str | None,
) -> None:
    """Label IMAGES with RUN's detector, for the next stage to train on.

    IMAGES is a folder, a boxes file or a list of paths. Each image gets its best 100 boxes, thinned by
    NMS across classes, with no score floor: hard objects score low, and the next stage learns most from
    them. Boxes keep the run's classes or pseudo-classes, and have masks if the run learnt masks.

    The output is COCO JSON, or HDF5 if FILE ends in .h5.

    \b
    Examples:
      aptdet relabel stage1 photos -o stage1.h5
      aptdet relabel labeller photos --min-score 0.2 -o warmup.h5
    """
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import made_by
    from aptdet_cli.formats.box_files import write_boxes
    from aptdet_cli.formats.runs import open_finished_run
    from aptdet_cli.formats.sources import find_images

    check_output(output, binary_data=False)
    trained, image_set = open_finished_run(run), find_images(images, images_dir)

    from aptdet_cli.inference import Selection, apply_run

    selection = Selection(max_boxes, min_score, nms)
    origin = made_by("relabel", model=trained.digest, **vars(selection))
    write_boxes(
        apply_run(trained, image_set, selection, origin, shard=shard, device=device, cache=cache), output
    )
