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
@click.option("--max-boxes", type=click.IntRange(1), default=100, metavar="N", help="Most boxes an image.")
@click.option("--results", is_flag=True, help="Write COCO's bare results list. IMAGES must be a boxes file.")
@options.cache
@options.images
@options.shard
@options.device
@options.quiet
def predict(
    run: Path,
    images: Path | None,
    output: Path | None,
    min_score: float,
    max_boxes: int,
    results: bool,
    cache: Path | None,
    images_dir: Path | None,
    shard: tuple[int, int] | None,
    device: str | None,
) -> None:
    """Detect objects in IMAGES with RUN's detector.

    IMAGES is a folder, a boxes file (whose image ids are kept) or a list of paths. Detections have
    scores, and the category ids and names that the run was trained on. AP needs the low-scoring ones
    too, so all are kept; to use the boxes, set --min-score.

    The output is COCO JSON, or HDF5 if FILE ends in .h5.

    \b
    Examples:
      aptdet predict tuned new-photos --min-score 0.3 -o found.json
      aptdet predict tuned val.json | aptdet evaluate --truth val.json
      aptdet predict tuned val.json --results -o results.json
    """
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import made_by
    from aptdet_cli.formats.box_files import write_boxes
    from aptdet_cli.formats.coco.writing import write_coco_results
    from aptdet_cli.formats.runs import open_finished_run
    from aptdet_cli.formats.sources import find_images, is_boxes_file

    if results and (shard or not is_boxes_file(images)):
        raise click.UsageError("--results holds only ids, so it needs a boxes file as IMAGES, and no --shard")
    check_output(output, binary_data=False)
    trained, image_set = open_finished_run(run), find_images(images, images_dir)

    from aptdet_cli.inference import Selection, apply_run

    origin = made_by("predict", model=trained.digest, max_boxes=max_boxes, min_score=min_score)
    selection = Selection(max_boxes, min_score)
    found = apply_run(trained, image_set, selection, origin, shard=shard, device=device, cache=cache)
    (write_coco_results if results else write_boxes)(found, output)
