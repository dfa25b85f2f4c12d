from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("boxes", type=options.PATH, required=False)
@click.option(
    "--names", type=options.PATH, required=True, metavar="FILE", help="The CSV file that the gallery saved."
)
@click.option(
    "--labels", type=options.PATH, metavar="BOXES", help="Real labels to join with the named boxes."
)
@options.output
@options.images
@options.quiet
def name(
    boxes: Path | None, names: Path, labels: Path | None, output: Path | None, images_dir: Path | None
) -> None:
    """Turn named pseudo-classes into real labels.

    BOXES are those that `aptdet gallery` showed, or another stage's of the same clustering. The sure boxes
    of a named tile become labels, and its name spreads to unseen pseudo-classes that are plainly alike.
    Parts are dropped. What is uncertain becomes a crowd, which training takes for neither object nor
    background.

    With --labels, the labelled photos keep their own boxes, and a name that they contradict is left out.
    --images applies to BOXES only.

    The output is COCO JSON, or HDF5 if FILE ends in .h5.

    \b
    Examples:
      aptdet name stage2.h5 --names names.csv -o named.h5
      aptdet name stage2.h5 --names names.csv --labels ten.json | aptdet train - --init stage2 -o run
    """
    from aptdet_cli.data.labels import read_labels
    from aptdet_cli.files.output import check_output
    from aptdet_cli.formats.box_files import read_boxes, write_boxes
    from aptdet_cli.naming.applying import apply_names

    if [str(path) for path in (boxes or "-", names, labels)].count("-") > 1:
        raise click.UsageError("only one of BOXES, --names and --labels can be standard input")
    check_output(output, binary_data=False)
    real = read_labels(labels, None, class_agnostic=False) if labels else None
    write_boxes(apply_names(read_boxes(boxes, images_dir), boxes or "standard input", names, real), output)
