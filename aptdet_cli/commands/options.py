"""Options that mean the same in every command."""

from pathlib import Path

import click


def _parse_shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1")
    return int(index), int(count)


def _set_up_messages(ctx: click.Context, param: click.Parameter, quiet: bool) -> None:
    if not ctx.resilient_parsing:
        from aptdet_cli.progress import log_to_stderr

        log_to_stderr(ctx.command_path, quiet)


PATH = click.Path(path_type=Path, allow_dash=True)

output = click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="Write to FILE, which appears only when complete, and not to standard output.",
)
images = click.option(
    "--images",
    "images_dir",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    metavar="DIR",
    help="Look for the images in DIR, wherever the input says they are.",
)
every = click.option(
    "--every",
    type=click.FloatRange(0, 1e6),
    metavar="SECONDS",
    help="Take a frame of each video this often, or all frames with 0. Default: 1.",
)
all_frames = click.option(
    "--all-frames", is_flag=True, help="Keep even the frames of a video that hardly differ from the last."
)
device = click.option(
    "--device", metavar="NAME", help="cpu, cuda, cuda:1, mps and so on. Default: the GPU if there is one."
)
seed = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N", help="Seed of every random choice."
)
shard = click.option(
    "--shard", metavar="I/N", callback=_parse_shard, help="Do only part I of N of the images, with I from 0."
)
quiet = click.option(
    "-q",
    "--quiet",
    is_flag=True,
    expose_value=False,
    callback=_set_up_messages,
    help="Print only warnings and errors.",
)
scale = click.option(
    "--scale",
    type=click.FloatRange(0, 8, min_open=True),
    metavar="FACTOR",
    help="Resize images by FACTOR, in tiles if need be. Default: chosen from the sizes of the objects.",
)
max_boxes = click.option(
    "--max-boxes",
    type=click.IntRange(1),
    metavar="N",
    help="Most boxes an image. Default: 100, and in a crowded image all that score 0.1 or --min-score.",
)
masks = click.option(
    "--masks/--no-masks",
    default=None,
    help="Give each box a mask. Default: not for lite, and for other detectors if they learnt masks.",
)
min_score = click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.0, metavar="S", help="Drop boxes under S."
)
cache = click.option(
    "--cache",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Keep a frozen backbone's maps in DIR, about 3 MB an image, for later commands to reuse.",
)
overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a value of the recipe, as in schedule.lr=1e-4. May be repeated.",
)
