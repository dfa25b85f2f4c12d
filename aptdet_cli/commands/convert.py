from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("sources", metavar="[INPUT]...", type=options.PATH, nargs=-1)
@click.option(
    "--split", metavar="NAME", help="Read only this split of a VOC or YOLO folder: train, val and so on."
)
@click.option(
    "--to",
    type=click.Choice(["boxes", "yolo"]),
    default="boxes",
    help="Write a boxes file, or a folder for ultralytics at -o.",
)
@click.option("--val", type=options.PATH, metavar="INPUT", help="With --to yolo: the validation labels.")
@options.images
@options.output
@options.quiet
def convert(
    sources: tuple[Path, ...],
    split: str | None,
    to: str,
    val: Path | None,
    images_dir: Path | None,
    output: Path | None,
) -> None:
    """Join shards, and translate between box formats.

    An INPUT is COCO JSON, HDF5 boxes or proposals, a PASCAL VOC folder, or a YOLO folder or its data.yaml.
    The output is HDF5 under a name that ends in .h5, and COCO JSON anywhere else.

    The shards of one job, in any order, give exactly the unsharded result. A missing, repeated or foreign
    shard is refused. Other inputs follow one another, with their classes matched by name.

    Labels from other tools are checked against the sizes of their images, where those are at hand. Boxes of
    zero size are dropped and boxes over the edge are clipped. VOC's difficult objects become crowd boxes,
    which count neither for nor against a detector.

    --to yolo writes data.yaml, label files and links to the images. It leaves out crowd boxes, masks and
    scores.

    \b
    Examples:
      aptdet convert shards/*.h5 -o stage1.h5
      aptdet convert VOC2007 VOC2012 --split trainval -o voc.json
      aptdet convert dataset/data.yaml --split val -o val.json
      aptdet convert train.json --val val.json --to yolo -o dataset
    """
    from aptdet_cli.files.output import check_output, is_stdout
    from aptdet_cli.formats.box_files import join_boxes, write_boxes
    from aptdet_cli.formats.importing import import_boxes
    from aptdet_cli.formats.sources import locate_images
    from aptdet_cli.formats.yolo_writing import write_yolo

    if to == "yolo" and is_stdout(output):
        raise click.UsageError("--to yolo needs -o FOLDER")
    if to == "boxes":
        if val:
            raise click.UsageError("--val needs --to yolo")
        check_output(output, binary_data=False)
    boxes = join_boxes(
        [(str(source), import_boxes(source, images_dir, split)) for source in sources or [Path("-")]]
    )
    if to == "yolo" and output:
        write_yolo(
            locate_images(boxes), locate_images(import_boxes(val, images_dir)) if val else None, output
        )
    else:
        write_boxes(boxes, output)
