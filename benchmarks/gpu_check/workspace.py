"""The folder in which the checks work: its images, and how much is done with them."""

import gc
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import torch

from aptdet_cli.cli import aptdet
from aptdet_cli.commands.featurize import DEFAULT_ENCODER
from aptdet_cli.files.images import open_image
from aptdet_cli.formats.sources import find_images
from aptdet_cli.pictures.sample import SIZE, write_sample
from benchmarks.loading import Cost, Meter


@dataclass(frozen=True)
class Sizes:
    encoder: str
    side: int  # pixels, in stage 0
    compared: int  # images that the CPU does too
    timed: int  # images
    steps: int  # that are timed, of each detector
    train_steps: int
    overrides: tuple[str, ...] = ()  # of every recipe


SMALL_INPUT = ("input.short_side=256", "input.long_side=384", "augment.crop=256")
FULL = Sizes(DEFAULT_ENCODER, side=448, compared=16, timed=1024, steps=12, train_steps=150)
TINY = Sizes(
    "test_vit",
    side=96,
    compared=3,
    timed=3,
    steps=1,
    train_steps=2,
    overrides=(
        *("input.short_side=64", "input.long_side=96", "augment.crop=64"),
        *("schedule.batch=2", "schedule.device_batch=2"),
    ),
)


@dataclass(frozen=True)
class Workspace:
    folder: Path
    device: torch.device
    sizes: Sizes
    weights: str  # of the encoder

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    def add_images(self, given: Path | None) -> None:
        """sample/ has labels, compared/ a shape that no device stretches, and timed/ the images repeated."""
        write_sample(self / "sample", self.sizes.compared, seed=0)
        images = find_images(given or self / "sample/train")
        paths = [images.path(index).resolve() for index in range(min(len(images), self.sizes.timed))]
        for name in ("compared", "timed"):
            (self / name).mkdir()
        for number, path in enumerate(paths[: self.sizes.compared]):
            open_image(path).resize(SIZE).save(self / f"compared/{number:03}.png")
        for number, path in enumerate(islice(cycle(paths), self.sizes.timed)):
            (self / f"timed/{number:05}{path.suffix}").symlink_to(path)

    def aptdet(self, *arguments: object) -> Cost:
        """Run a command in this process, so that its time leaves out imports and its memory can be seen."""
        gc.collect()  # an earlier model would count as memory, and break a forked worker that freed it
        with Meter(self.device).measure() as cost:
            aptdet.main([*map(str, arguments), "--quiet"], standalone_mode=False)
        return cost
