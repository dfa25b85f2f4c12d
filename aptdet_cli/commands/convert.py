from pathlib import Path

import click

from aptdet_cli.commands import options

FOLDERS = ("yolo", "label-studio", "cvat")


@click.command()
@click.argument("sources", metavar="[INPUT]...", type=options.PATH, nargs=-1)
@click.option(
    "--split", metavar="NAME", help="Read only this split of a folder or data.yaml: train, val and so on."
)
@click.option(
    "--to",
    type=click.Choice(["boxes", "csv", "jsonl", *FOLDERS]),
    default="boxes",
    help="Write a boxes file, a table, JSON lines, or a folder for another tool at -o.",
)
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    metavar="S",
    help="Drop boxes under S. Default: 0.3 for detections that go into a folder, and otherwise 0.",
)
@click.option("--val", type=options.PATH, metavar="INPUT", help="With --to yolo: the validation labels.")
@click.option("--link", is_flag=True, help="With --to yolo: link to the images, where a copy is too large.")
@options.images
@options.output
@options.quiet
def convert(
    sources: tuple[Path, ...],
    split: str | None,
    to: str,
    min_score: float | None,
    val: Path | None,
    link: bool,
    images_dir: Path | None,
    output: Path | None,
) -> None:
    """Join shards or rounds of labelling, and translate between box formats.

    An INPUT is HDF5 boxes or proposals, COCO JSON, CVAT's XML, Label Studio's JSON, CSV, JSON lines, YOLO's
    data.yaml, or a folder with any of those or with VOC, labelme or YOLO files. The output is HDF5, CSV or
    JSON lines under a name that ends in .h5, .csv or .jsonl, and COCO JSON anywhere else.

    The shards of one job, in any order, give exactly the unsharded result. A missing, repeated or foreign
    shard is refused. Other inputs follow one another, with their classes matched by name. A photo that
    several have keeps the labels of the last, so name the newest round last.

    Labels from other tools are checked against the sizes of their images, where those are at hand. Boxes of
    zero size are dropped and boxes over the edge are clipped. Rotated shapes get upright boxes.

    --to yolo writes data.yaml, label files and copies of the images. The photos of --val are left out of
    training. --to label-studio and --to cvat write the images with their boxes already drawn, and the list
    of classes for the tool. All three leave out crowd boxes and masks.

    \b
    Examples:
      aptdet convert shards/*.h5 -o stage1.h5
      aptdet convert VOC2007 VOC2012 --split trainval -o voc.json
      aptdet convert dataset/data.yaml --split val -o val.json
      aptdet convert train.json --val val.json --to yolo -o dataset
      aptdet predict tuned next.txt | aptdet convert --to label-studio -o round2
      aptdet convert labels.json export.json -o labels2.json
    """
    from aptdet_cli.files.output import check_output, is_stdout
    from aptdet_cli.formats import exporting
    from aptdet_cli.formats.box_files import STREAMING_WRITERS, write_boxes
    from aptdet_cli.formats.importing import import_boxes

    if to != "yolo" and (val or link):
        raise click.UsageError(f"--{'val' if val else 'link'} needs --to yolo")
    if to not in FOLDERS:
        check_output(output, binary_data=False)
    elif output is None or is_stdout(output):
        raise click.UsageError(f"--to {to} needs -o FOLDER")
    else:
        exporting.check_new_folder(output)
    boxes = import_boxes(sources or [Path("-")], images_dir, split)
    if to == "yolo" and output:
        exporting.export_yolo(
            boxes, import_boxes([val], images_dir) if val else None, output, min_score, link
        )
    elif to in FOLDERS and output:
        exporting.export_for_labelling(boxes, to, output, min_score)
    else:
        boxes = exporting.above_score(boxes, min_score) if min_score else boxes
        if to in STREAMING_WRITERS:
            STREAMING_WRITERS[to]([boxes], output)
        else:
            write_boxes(boxes, output)
