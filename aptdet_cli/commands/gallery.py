from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("boxes", type=options.PATH, required=False)
@click.option("--json", "for_programs", is_flag=True, help="Write the tiles as JSON, in the page's order.")
@click.option(
    "--tiles", "count", type=click.IntRange(1), default=200, metavar="N", help="Show the first N tiles."
)
@options.output
@options.images
@options.quiet
def gallery(
    boxes: Path | None, for_programs: bool, count: int, output: Path | None, images_dir: Path | None
) -> None:
    """Write a page on which to name what was found.

    BOXES have pseudo-classes: the output of `aptdet relabel`, or of `aptdet cluster`. A tile is one
    pseudo-class or a group of like ones, shown as 8 typical crops. Whole objects come before parts and
    background, and new things before more of the same, so the first 100 tiles are usually enough.

    The page needs no other file and no network. Open it in a browser, type a name beside each tile that
    shows something you want, and save names.csv for `aptdet name`.

    \b
    Examples:
      aptdet gallery stage2.h5 -o gallery.html
      aptdet gallery stage2.h5 --json | jq -r '.[].id'
    """
    import json
    import sys

    from aptdet_cli.files.output import check_output, is_stdout, open_output
    from aptdet_cli.formats.box_files import read_boxes
    from aptdet_cli.naming.listing import as_json, list_tiles

    if is_stdout(output) and sys.stdout.isatty() and not for_programs:
        raise click.UsageError("give -o NAME.html for the page, or --json")
    check_output(output, binary_data=False)
    found = read_boxes(boxes, images_dir)
    tiles = list_tiles(found, boxes or "standard input", count)
    if for_programs:
        text = json.dumps(as_json(tiles, found)) + "\n"
    else:
        from aptdet_cli.pictures.gallery import gallery_page

        text = gallery_page(tiles, found)
    with open_output(output, binary_data=False) as file:
        file.write(text.encode())
