from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command("list")
@click.argument("images", type=options.PATH, required=False)
@options.output
@click.option(
    "--without", type=options.PATH, metavar="IMAGES", help="Leave out these images, and copies of them."
)
@click.option("--stat", is_flag=True, help="Add each file's length and time, which show when it has changed.")
@options.images
@options.quiet
def list_images(
    images: Path | None, output: Path | None, without: Path | None, stat: bool, images_dir: Path | None
) -> None:
    """Print the absolute path of each image in IMAGES, in the order that the other commands use.

    IMAGES is a folder, a boxes file or a list of paths. The printed list can stand for IMAGES in any
    command. --without keeps validation photos out of pretraining, even where they were copied or renamed.

    \b
    Examples:
      aptdet list photos --without val.json -o pretrain.txt
      aptdet list labels.json | wc -l
    """
    from aptdet_cli.formats.image_lists import without_copies, write_image_list
    from aptdet_cli.formats.sources import find_images

    listed = find_images(images, images_dir)
    if without:
        listed = without_copies(listed, find_images(without, None))
    write_image_list(listed, output, stat)
