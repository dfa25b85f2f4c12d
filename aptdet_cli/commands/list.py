from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command("list")
@click.argument("images", type=options.PATH, nargs=-1)
@options.output
@click.option(
    "--without",
    type=options.PATH,
    multiple=True,
    metavar="IMAGES",
    help="Leave out these images, and copies of them. May be repeated.",
)
@click.option("--stat", is_flag=True, help="Add each file's length and time.")
@click.option("--fingerprint", is_flag=True, help="Print only one digest of the images' names and content.")
@options.every
@options.all_frames
@options.images
@options.quiet
def list_images(
    images: tuple[Path, ...],
    output: Path | None,
    without: tuple[Path, ...],
    stat: bool,
    fingerprint: bool,
    every: float | None,
    all_frames: bool,
    images_dir: Path | None,
) -> None:
    """Print the absolute path of each image in IMAGES, in the order that the other commands use.

    IMAGES are folders, images, videos, boxes files or lists of paths. The printed list can stand for IMAGES
    in any command. A video's frames are named as in clip.mp4#t=00012.500, with the time in seconds, and
    those that hardly differ are left out.

    --without keeps validation photos out of pretraining, even where they were copied, renamed, re-saved,
    resized or turned.

    --fingerprint changes when an image is added, removed, renamed or replaced, and stays the same when the
    folder is copied or moved.

    \b
    Examples:
      aptdet list photos more-photos --without val.json -o pretrain.txt
      aptdet list flight.mp4 --every 0.5 -o frames.txt
      aptdet list labels.json | wc -l
    """
    from aptdet_cli.formats.image_lists import without_copies, write_fingerprint, write_image_list
    from aptdet_cli.formats.sources import find_images

    if stat and fingerprint:
        raise click.UsageError("give --stat or --fingerprint, not both")
    # A video's content settles which frames are dropped, so a fingerprint has no need to decode it.
    listed = find_images(images, images_dir, every, distinct=not (all_frames or fingerprint))
    if without:
        listed = without_copies(listed, find_images(without, None, every))
    if fingerprint:
        write_fingerprint(listed, output)
    else:
        write_image_list(listed, output, stat)
