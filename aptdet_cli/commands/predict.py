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
@options.masks
@options.scale
@click.option(
    "--to", type=click.Choice(["csv", "jsonl"]), help="Write a row for each box, or a line for each image."
)
@click.option("--results", is_flag=True, help="Write COCO's bare results list. IMAGES must be a boxes file.")
@options.every
@options.cache
@options.images
@options.shard
@options.device
@options.quiet
def predict(
    run: Path,
    images: tuple[Path, ...],
    output: Path | None,
    to: str | None,
    results: bool,
    every: float | None,
    images_dir: Path | None,
    **settings: Any,
) -> None:
    """Detect objects in IMAGES with RUN's detector.

    IMAGES are images, videos, folders, a boxes file (whose image ids are kept) or a list of paths.
    Detections have scores, and the category ids and names that the run was trained on. AP needs the
    low-scoring ones too, so all are kept; to use the boxes, set --min-score, to 0.3 for a start.
    From 0.2 up, the default detector gives each box once, under its best class.

    Images are seen at the scale of training, in tiles if they are large. One that is far larger or
    smaller than the labelled ones is tried at two scales, and the better is kept.

    The output is COCO JSON, or HDF5, CSV or JSON lines if FILE ends in .h5, .csv or .jsonl. The last two
    are written as each image is done. --results takes the category ids of IMAGES, by their names.

    \b
    Examples:
      aptdet predict tuned new-photos --min-score 0.3 -o found.json
      aptdet predict tuned val.json | aptdet evaluate --truth val.json
      aptdet predict tuned clip.mp4 --every 0.5 --min-score 0.3 --to jsonl | jq '.boxes | length'
      aptdet predict tuned val.json --results -o results.json
    """
    from aptdet_cli.boxes.pairing import renumbered
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import made_by
    from aptdet_cli.formats.box_files import STREAMING_WRITERS, read_boxes, streaming_writer, write_boxes
    from aptdet_cli.formats.coco.writing import write_coco_results
    from aptdet_cli.formats.runs import open_finished_run
    from aptdet_cli.formats.sources import find_images, is_boxes_file, locate_images

    source, writer = (
        images[0] if images else None,
        STREAMING_WRITERS.get(to or "") or streaming_writer(output),
    )
    if results and (settings["shard"] or writer or len(images) > 1 or not is_boxes_file(source)):
        raise click.UsageError("--results is JSON of ids, so it needs a boxes file as IMAGES, and no --shard")
    if writer and settings["masks"]:
        raise click.UsageError("CSV and JSON lines hold no masks; write COCO JSON or HDF5")
    check_output(output, binary_data=False)
    trained, classes = open_finished_run(run), None
    if results:
        truth = locate_images(read_boxes(source, images_dir))
        image_set, classes = truth.images, renumbered(trained.classes, truth.classes)
    else:
        image_set = find_images(images, images_dir, every)

    from aptdet_cli.inference.image_sets import plan_job

    chosen = {name: settings[name] for name in ("max_boxes", "min_score", "scale")}
    job = plan_job(
        trained, image_set, made_by("predict", model=trained.digest, **chosen), classes=classes, **settings
    )
    if writer:
        writer(job.each(), output)
    else:
        (write_coco_results if results else write_boxes)(job.all(), output)
