from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("proposals", nargs=-1, type=options.PATH)
@click.option(
    "-k",
    "--classes",
    "num_classes",
    type=click.IntRange(min=1),
    metavar="CLASSES",
    help="The number of pseudo-classes. Default: 2048, or one for every 100 proposals if that is fewer.",
)
@click.option(
    "--max-boxes",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep each image's N best proposals.",
)
@click.option("--keep-scores", is_flag=True, help="Leave the scores as `aptdet propose` gave them.")
@options.output
@options.images
@options.seed
@options.quiet
def cluster(
    proposals: tuple[Path, ...],
    num_classes: int | None,
    max_boxes: int | None,
    keep_scores: bool,
    output: Path | None,
    images_dir: Path | None,
    seed: int,
) -> None:
    """Group proposals into pseudo-classes.

    Runs k-means on the proposals' descriptors and gives each box the class of the nearest centre. The
    centres are fitted on a sample of up to 256 descriptors a class, so the descriptors need not fit in
    memory. Those from a pipe wait in a temporary file under TMPDIR.

    PROPOSALS are one file, all the shards of one job in any order, or separate files made with one
    encoder. Shards give exactly the unsharded result; a missing, repeated or foreign one is refused.

    Proposals of the `trees` method are then rescored: a box ranks higher where its class recurs at one
    size and scores well across the whole set.

    The output keeps the boxes and masks, and is what `aptdet train` takes for stage 1. It is HDF5 if
    FILE ends in .h5, and otherwise COCO JSON.

    \b
    Examples:
      aptdet featurize photos | aptdet propose | aptdet cluster -o stage0.h5
      aptdet cluster proposals/*.h5 -k 2048 --max-boxes 36 -o stage0.h5
    """
    from aptdet_cli.discovery.pseudo_classes import cluster_proposals
    from aptdet_cli.files.output import check_output
    from aptdet_cli.formats.box_files import write_boxes
    from aptdet_cli.formats.hdf5.proposal_sets import open_proposal_set

    check_output(output, binary_data=False)
    with open_proposal_set(proposals or [None], images_dir, max_boxes) as joined:
        boxes = cluster_proposals(joined, num_classes, seed, keep_scores)
    write_boxes(boxes, output)
