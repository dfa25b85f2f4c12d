from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("features", required=False, type=options.PATH)
@click.option(
    "--method",
    type=click.Choice(["trees", "spectral", "selective-search"]),
    default="trees",
    help="How to find the regions.",
)
@click.option(
    "--max-boxes",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Keep the N best regions of each image. Default: 100, or 100 for each tile of a tiled one.",
)
@click.option(
    "--batch-size", type=click.IntRange(min=1), metavar="N", help="Default: 32 on a GPU, 1 on each CPU core."
)
@options.output
@options.images
@options.device
@options.seed
@options.quiet
def propose(
    features: Path | None,
    method: str,
    max_boxes: int | None,
    batch_size: int | None,
    output: Path | None,
    images_dir: Path | None,
    device: str | None,
    seed: int,
) -> None:
    """Find scored regions in feature maps.

    FEATURES come from `aptdet featurize`; no image is opened. Each proposal has a box, a mask, a score
    over 0 and up to 1, and a descriptor: the encoder's last layer, averaged over the mask. An image's
    proposals come best first, so a smaller --max-boxes gives the start of the same list. Those of a
    tiled image are joined across its seams, and may then differ a little.

    `trees` merges superpixels by features and colour in several ways, and keeps the regions that stand
    out from their surroundings and that the trees agree on. It recalls the most objects.

    `spectral` is the AptDet paper's method: spectral clustering of each map into 2, 4, 8, 16 and 32
    clusters, connected components, and merging by overlap and by similar content.

    `selective-search` is OpenCV's, and needs pip install 'aptdet[selective-search]'. It runs on the CPU,
    gives no masks, and averages descriptors over the box.

    \b
    Examples:
      aptdet featurize photos | aptdet propose -o proposals.h5
      aptdet propose features.h5 --method spectral --max-boxes 36 | aptdet cluster -o stage0.h5
    """
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import MEASURED, PSEUDO_LABELS, made_from
    from aptdet_cli.formats.hdf5.features import read_features
    from aptdet_cli.formats.hdf5.proposals import write_proposals
    from aptdet_cli.formats.hdf5.records import Header

    check_output(output, binary_data=True)

    # Before reading, so that torch loads while the program that feeds this one starts.
    from aptdet_cli.discovery.proposer import propose_regions
    from aptdet_cli.hardware import choose_device
    from aptdet_cli.progress import progress

    chosen_device = choose_device(device)
    with read_features(features, images_dir) as (header, records):
        origin = made_from(header.origin, "propose", method=method, max_boxes=max_boxes, seed=seed)
        origin |= MEASURED | PSEUDO_LABELS
        proposals = propose_regions(records, method, max_boxes, chosen_device, batch_size, seed)
        shown = progress(proposals, header.count, "images", bar=not header.live)
        write_proposals(shown, Header(header.root, origin, header.count), output)
