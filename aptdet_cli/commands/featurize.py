from pathlib import Path

import click

from aptdet_cli.commands import options

DEFAULT_ENCODER = "vit_small_patch14_reg4_dinov2.lvd142m"


def _parse_layers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not all(word.strip().isdecimal() for word in text.split(",")):
        raise click.BadParameter(f"{text!r} is not a list of layers from 0, such as 9,11")
    return [int(word) for word in text.split(",")]


@click.command()
@click.argument("images", nargs=-1, type=options.PATH)
@click.option(
    "--encoder",
    metavar="NAME",
    help=f"A timm CNN or ViT. Default: the one that exported weights name, or else {DEFAULT_ENCODER}.",
)
@click.option(
    "--weights",
    default="hub",
    metavar="FILE",
    help='The encoder\'s weights: a file, "hub" for its published ones, or "none" for random ones.',
)
@click.option(
    "--layers",
    metavar="I,J,...",
    callback=_parse_layers,
    help="The layers to keep, from 0. Default: a ViT's last and third last blocks, a CNN's last two stages.",
)
@click.option(
    "--size",
    type=click.IntRange(32, 1024),
    default=448,
    metavar="PIXELS",
    help="Resize the short side to this, or less where the long side would pass 1.75 times it.",
)
@click.option(
    "--scale",
    type=click.FloatRange(0, 4),
    metavar="FACTOR",
    help="Also look at each image in tiles, at FACTOR times its own size, where --size shows less. 0 never"
    " tiles. Default: up to 1, for large images that are full of small things.",
)
@click.option(
    "--batch-size", type=click.IntRange(min=1), metavar="N", help="Default: 32 on a GPU, 1 on each CPU core."
)
@options.every
@options.all_frames
@options.output
@options.images
@options.shard
@options.device
@options.seed
@options.quiet
def featurize(
    images: tuple[Path, ...],
    encoder: str | None,
    weights: str,
    layers: list[int] | None,
    size: int,
    scale: float | None,
    batch_size: int | None,
    every: float | None,
    all_frames: bool,
    output: Path | None,
    images_dir: Path | None,
    shard: tuple[int, int] | None,
    device: str | None,
    seed: int,
) -> None:
    """Turn images into self-supervised feature maps.

    IMAGES are images, videos, folders, which are searched recursively, a boxes file, or a list of paths.
    Each image is turned upright and resized with its aspect ratio kept, or on a GPU to the nearest of a few
    ratios. The output holds the maps of the chosen layers, a ViT's attention keys at the last of them, and
    the resized pixels, so `aptdet propose` needs nothing else. That is about 4 MB an image: pipe it, unless
    you want to try several methods.

    A large image whose things would shrink to specks, as from a drone or a microscope, is followed by
    overlapping tiles, each of which costs as much as an image. An ordinary photo is not, however large.

    A broken image is skipped, named and recorded in the output. The command fails if more than a tenth
    of the images are broken; a small input may lose five, but not more than half.

    It uses every core that it is given; OMP_NUM_THREADS sets fewer. On a GPU it works on batches in half
    precision. A larger --size finds more small objects, and takes longer.

    \b
    Examples:
      aptdet featurize photos | aptdet propose -o proposals.h5
      aptdet featurize survey --scale 0.5 | aptdet propose -o proposals.h5
      find photos -name '*.jpg' | aptdet featurize --shard 0/8 -o features.h5
      aptdet featurize photos --encoder resnet50 --weights dino_resnet50_pretrain.pth -o features.h5
    """
    from aptdet_cli.boxes.shards import take_shard
    from aptdet_cli.files.output import check_output
    from aptdet_cli.files.provenance import made_by
    from aptdet_cli.formats.hdf5.features import write_features
    from aptdet_cli.formats.hdf5.records import Header
    from aptdet_cli.formats.sources import find_images

    check_output(output, binary_data=True)
    chosen, mark = take_shard(find_images(images, images_dir, every, distinct=not all_frames), shard)

    from aptdet_cli.backbones import backbone_name_in
    from aptdet_cli.discovery.encoder import Encoder, featurize_images
    from aptdet_cli.hardware import choose_device

    if encoder is None and weights not in ("hub", "none"):
        encoder = backbone_name_in(weights)
    network = Encoder(encoder or DEFAULT_ENCODER, weights, layers, choose_device(device), seed)
    settings = network.settings() | {"size": size} | ({} if scale is None else {"scale": scale})
    origin = made_by("featurize", **settings) | ({"shard": mark} if mark else {})
    records = featurize_images(chosen, network, size, scale, batch_size)
    write_features(records, Header(chosen.root, origin, len(chosen)), output)
