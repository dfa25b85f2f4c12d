"""Time and memory of `featurize | propose`, against the encoder's bare forward pass on the same images.

    python benchmarks/pipe.py IMAGES [--count N]...

IMAGES are repeated up to each count. Start-up is timed on one image, and left out of the time per image.
On a GPU the bare pass is left to `make gpu-check`.
"""

import itertools
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import click
import torch

from aptdet_cli.amp import frozen_precision
from aptdet_cli.backbones import load_backbone
from aptdet_cli.commands.featurize import DEFAULT_ENCODER
from aptdet_cli.discovery.encoder import LONGEST_ASPECT
from aptdet_cli.files.images import load_resized
from aptdet_cli.formats.sources import find_images
from aptdet_cli.hardware import choose_device, usable_cores

APTDET = f"{shlex.quote(sys.executable)} -m aptdet_cli"
FORWARD_PASSES = 24


def run_pipe(paths: list[Path], output: Path, size: int, device: str) -> tuple[float, float]:
    """The seconds that it takes, and the peak memory of its largest process in GB."""
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(paths):
            Path(folder, f"{number:07}{path.suffix}").symlink_to(path)
        line = f"{APTDET} featurize -q {shlex.quote(folder)} --size {size} --device {device}"
        line += f" | {APTDET} propose -q --device {device} -o {shlex.quote(str(output))}"
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(["bash", "-o", "pipefail", "-c", line]).pid, 0)
        if status:
            raise click.ClickException("the pipe failed")
        return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


@torch.inference_mode()
def forward_seconds(paths: list[Path], size: int, precision: AbstractContextManager) -> float:
    backbone = load_backbone(DEFAULT_ENCODER, "hub").eval()
    arrays = [load_resized(path, size, round(size * LONGEST_ASPECT), 14)[0] for path in paths]
    batches = [torch.from_numpy(array).permute(2, 0, 1)[None].contiguous() / 255 for array in arrays]
    with precision:
        backbone(batches[0], backbone.usual_layers())
        start = time.perf_counter()
        for batch in batches:
            backbone(batch, backbone.usual_layers())
    return (time.perf_counter() - start) / len(batches)


@click.command(help=__doc__)
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--count", "counts", type=click.IntRange(2), multiple=True, default=[100, 1000])
@click.option("--size", default=448)
@click.option("--device")
def main(images: Path, counts: tuple[int, ...], size: int, device: str | None) -> None:
    listed, chosen = find_images(images, None), choose_device(device)
    paths = [listed.path(index) for index in range(len(listed))]
    torch.set_num_threads(usable_cores())
    bare = {}
    with tempfile.TemporaryDirectory() as folder:
        if chosen.type == "cpu":
            bare["float32"] = forward_seconds(paths[:FORWARD_PASSES], size, nullcontext())
            bare["featurize's precision"] = forward_seconds(
                paths[:FORWARD_PASSES], size, frozen_precision(chosen)
            )
        output = Path(folder, "proposals.h5")
        start_up, _ = run_pipe(paths[:1], output, size, str(chosen))
        click.echo(f"start-up {start_up:.1f} s, on {usable_cores()} cores")
        for count in counts:
            seconds, peak = run_pipe(
                list(itertools.islice(itertools.cycle(paths), count)), output, size, str(chosen)
            )
            each = (seconds - start_up) / (count - 1)
            click.echo(f"{count} images: {each:.3f} s each, {1 / each:.1f} a second, {peak:.2f} GB")
            for name, forward in bare.items():
                click.echo(f"  {each / forward:.2f} times the forward pass in {name}, {forward:.3f} s")


if __name__ == "__main__":
    main()
