"""Training samples by number.

Sample k of a run depends on the seed and on k alone, never on the worker, the rank or the samples
before it. That is why a resumed run, or one on more devices, sees the same data.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from aptdet_cli.data.augment import MOSAIC_ZOOM, Sample, augment
from aptdet_cli.detectors.interface import Batch, Target
from aptdet_cli.errors import UserError
from aptdet_cli.recipes.schema import Augment


class Source(Protocol):
    """Images, or stored views of them."""

    def __len__(self) -> int: ...

    def load(self, index: int, rng: np.random.Generator) -> Sample: ...


@dataclass
class Load:
    """What one rank trains on in one step."""

    batches: list[Batch] = field(default_factory=list)  # pixels still uint8
    names: list[str] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)  # name -> reason


@dataclass(frozen=True)
class TrainDataset(Dataset):
    source: Source
    settings: Augment
    multiple: int  # of a sample's sides
    seed: int
    mosaic_zoom: float = MOSAIC_ZOOM
    others: tuple[tuple[Source, float], ...] = ()  # more sources, and the share of draws that each gets

    def __getitem__(self, numbers: list[list[int]]) -> Load | UserError:
        load = Load()
        try:
            for batch in numbers:
                samples = {number: self.sample(number) for number in batch}
                load.batches.append(collate(samples))
                for sample in samples.values():
                    load.names += sample.names
                    load.broken |= sample.broken
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        return load

    def sample(self, number: int) -> Sample:
        rng = np.random.default_rng([self.seed, number])
        epoch, position = divmod(number, len(self.source))
        due = [int(_shuffled(len(self.source), self.seed, epoch)[position])]

        def draw() -> Sample:
            lot = rng.random() if self.others else 1.0
            for other, share in self.others:
                if (lot := lot - share) < 0:
                    return other.load(int(rng.integers(len(other))), rng)
            return self.source.load(due.pop() if due else int(rng.integers(len(self.source))), rng)

        return augment(draw, self.settings, self.multiple, rng, self.mosaic_zoom)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)


def collate(numbered: dict[int, Sample]) -> Batch:
    samples, targets = list(numbered.values()), []
    for number, sample in numbered.items():
        solid, crowds = sample.objects[~sample.objects.crowd], sample.objects.boxes[sample.objects.crowd]
        targets.append(Target(solid.boxes, solid.labels, solid.weights, crowds, solid.masks, number))
    sizes = [(sample.pixels.shape[1], sample.pixels.shape[2]) for sample in samples]
    maps = [sample.maps for sample in samples if sample.maps is not None]
    pixels = stack_padded([sample.pixels for sample in samples])
    return Batch(pixels, sizes, targets, maps=stack_padded(maps) if maps else None)


def stack_padded(planes: list[Tensor]) -> Tensor:
    height, width = (max(plane.shape[axis] for plane in planes) for axis in (1, 2))
    stacked = planes[0].new_zeros(len(planes), height, width, len(planes[0])).permute(0, 3, 1, 2)
    for slot, plane in zip(stacked, planes, strict=True):
        slot[:, : plane.shape[1], : plane.shape[2]] = plane
    return stacked
