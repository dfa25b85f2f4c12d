"""Check each stage and each detector on a GPU against the CPU, and time them beside the bare models.

    make gpu-check [IMAGES=FOLDER] [OPTIONS=...]

It needs no network and no faiss. Without IMAGES it composes its own. docs/gpus.md explains the lines.
"""

import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
import huggingface_hub
import torch

from aptdet_cli.backbones import load_backbone
from aptdet_cli.detectors import DETECTORS
from aptdet_cli.errors import UserError
from aptdet_cli.hardware import choose_device, usable_cores
from benchmarks.gpu_check.detectors import check_detector
from benchmarks.gpu_check.results import Agreement, Speed, speed_table
from benchmarks.gpu_check.stages import STAGES
from benchmarks.gpu_check.workspace import FULL, TINY, Workspace

Check = Callable[[Workspace], Iterator[Agreement | Speed]]
CHECKS: dict[str, Check] = STAGES | {name: partial(check_detector, name) for name in DETECTORS}


def cached_weights(encoder: str) -> str:
    try:
        load_backbone(encoder, "hub")
    except UserError:
        return "none"
    return "hub"


def run_checks(names: list[str], space: Workspace) -> tuple[list[Speed], list[str]]:
    """The speeds, and the names that failed. Time on a card is scarce, so a failure does not end the rest."""
    speeds, failed = [], []
    for name in names:
        try:
            for result in CHECKS[name](space):
                if isinstance(result, Speed):
                    speeds.append(result)
                else:
                    click.echo(f"{name:20}{result}")
                    failed += [] if result.holds else [name]
        except Exception:
            traceback.print_exc()
            click.echo(f"{name:20}FAILED  with the error above")
            failed.append(name)
    return speeds, list(dict.fromkeys(failed))


@click.command(help=__doc__)
@click.argument("images", type=click.Path(exists=True, path_type=Path), required=False)
@click.option("--weights", metavar="FILE", help="DINOv2-S's. Default: the hub's if cached, or else random.")
@click.option("--only", multiple=True, type=click.Choice(["stages", *DETECTORS]), help="Run just these.")
@click.option("--device", default="cuda", show_default=True)
@click.option("--tiny", is_flag=True, help="A few small images, to try this command itself.")
def main(images: Path | None, weights: str | None, only: tuple[str, ...], device: str, tiny: bool) -> None:
    start, sizes = time.monotonic(), TINY if tiny else FULL
    os.environ["HF_HUB_OFFLINE"], huggingface_hub.constants.HF_HUB_OFFLINE = "1", True
    with tempfile.TemporaryDirectory() as folder:
        try:
            weights = weights or cached_weights(sizes.encoder)
            space = Workspace(Path(folder), choose_device(device), sizes, weights)
            space.add_images(images)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        on_gpu = space.device.type == "cuda"
        machine = f"{torch.cuda.get_device_name(space.device) if on_gpu else device}, {usable_cores()} cores"
        click.echo(f"{machine}, torch {torch.__version__}; {sizes.encoder} with weights: {weights}\n")
        names = [name for name in CHECKS if not only or ("stages" if name in STAGES else name) in only]
        speeds, failed = run_checks(names, space)
    click.echo(f"\n{speed_table(machine, speeds)}\n\n{time.monotonic() - start:.0f} s in all")
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
