from pathlib import Path

import click

from aptdet_cli.commands import options


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--count", type=click.IntRange(3), default=48, metavar="N", help="Training images.")
@options.seed
@options.quiet
def sample(folder: Path, count: int, seed: int) -> None:
    """Compose a small labelled data set in DIR, for trying aptdet out.

    The images are not real scenes: each is a few cut-outs of photos that scikit-image ships, pasted on
    a texture, so their boxes are known exactly. DIR gets train/ and train.json, and a third as many
    images in val/ and val.json.

    \b
    Examples:
      aptdet sample demo && aptdet show demo/train.json -o demo/pictures
    """
    from aptdet_cli.pictures.sample import write_sample

    write_sample(folder, count, seed)
