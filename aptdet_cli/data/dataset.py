"""Training samples by number.

Sample k of a run depends on the seed and on k alone, never on the worker, the rank or the samples
before it. That is why a resumed run, or one on more devices, sees the same data.
"""

import signal
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.data.augment import Sample, Source, augment
from aptdet_cli.data.feature_cache import ImageCache
from aptdet_cli.detectors.interface import Batch, Target
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage
from aptdet_cli.hardware import usable_cores
from aptdet_cli.recipes.schema import Augment

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
MOST_BROKEN_IN_A_ROW = 20


@dataclass
class Load:
    """What one rank trains on in one step."""

    batches: list[Batch] = field(default_factory=list)  # pixels still uint8
    names: list[str] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)  # name -> reason


@dataclass
class TrainDataset(Dataset):
    labels: Boxes
    photos: ImageCache
    settings: Augment
    with_masks: bool
    seed: int

    def __getitem__(self, numbers: list[list[int]]) -> Load | UserError:
        load = Load()
        try:
            load.batches = [
                collate({number: self.sample(number, load) for number in batch}) for batch in numbers
            ]
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        return load

    def sample(self, number: int, load: Load) -> Sample:
        rng = np.random.default_rng([self.seed, number])
        epoch, position = divmod(number, len(self.photos))
        due = [int(_shuffled(len(self.photos), self.seed, epoch)[position])]

        def draw() -> Source:
            for _ in range(MOST_BROKEN_IN_A_ROW):
                index = due.pop() if due else int(rng.integers(len(self.photos)))
                name, path = str(self.labels.images.names[index]), self.labels.images.path(index)
                try:
                    source = self._source(index)
                except BrokenImage as error:
                    if not path.parent.is_dir():
                        raise UserError(
                            f"{path.parent}: the folder is gone; restore it, then resume"
                        ) from error
                    load.broken[name] = str(error)
                else:
                    load.names.append(name)
                    return source
            raise UserError(f"{path}: the last of many unreadable images in a row; restore them, then resume")

        return augment(draw, self.settings, self.photos.multiple, rng)

    def _source(self, index: int) -> Source:
        photo, labels = self.photos[index], self.labels
        rows = np.arange(labels.offsets[index], labels.offsets[index + 1])
        if labels.scores is not None and self.photos.sizes.max_boxes:
            rows = rows[np.argsort(-labels.scores[rows], kind="stable")[: self.photos.sizes.max_boxes]]
        weights = np.ones(len(rows))
        if labels.scores is not None:
            scores = labels.scores[rows].clip(min=1e-9)
            weights = (scores / scores.max(initial=1e-9)) ** self.photos.sizes.score_power
        corner, extent = np.hsplit(labels.xywh[rows], 2)
        boxes = np.hstack([corner, corner + extent]) / np.tile(photo.size, 2)
        crowd = np.zeros(len(rows), bool) if labels.crowd is None else labels.crowd[rows]
        masks = labels.masks if self.with_masks else None
        return Source(
            photo,
            torch.from_numpy(boxes).float().clamp(0, 1),
            torch.from_numpy(labels.labels[rows]).long(),
            torch.from_numpy(weights).float(),
            torch.from_numpy(crowd),
            None if masks is None else lambda row: decode_mask(masks, int(rows[row])),
        )


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)


def collate(numbered: dict[int, Sample]) -> Batch:
    samples, targets = list(numbered.values()), []
    for number, sample in numbered.items():
        solid = ~sample.crowd
        masks = None if sample.masks is None else sample.masks[solid]
        boxes, labels, weights = sample.boxes[solid], sample.labels[solid], sample.weights[solid]
        targets.append(Target(boxes, labels, weights, sample.boxes[~solid], masks, number))
    sizes = [(sample.pixels.shape[1], sample.pixels.shape[2]) for sample in samples]
    maps = [sample.maps for sample in samples if sample.maps is not None]
    pixels = _stack_padded([sample.pixels for sample in samples])
    return Batch(pixels, sizes, targets, maps=_stack_padded(maps) if maps else None)


def _stack_padded(planes: list[Tensor]) -> Tensor:
    height, width = (max(plane.shape[axis] for plane in planes) for axis in (1, 2))
    stacked = planes[0].new_zeros(len(planes), height, width, len(planes[0])).permute(0, 3, 1, 2)
    for slot, plane in zip(stacked, planes, strict=True):
        slot[:, : plane.shape[1], : plane.shape[2]] = plane
    return stacked


def to_device(batch: Batch, device: torch.device) -> Batch:
    def moved(record: Any) -> Any:
        tensors = {name: value for name, value in vars(record).items() if isinstance(value, Tensor)}
        return replace(record, **{name: tensor.to(device) for name, tensor in tensors.items()})

    batch = moved(batch)
    return replace(batch, pixels=batch.pixels / 255, targets=[moved(target) for target in batch.targets])


def data_loader(dataset: Dataset, keys: Iterable, device: torch.device, cores: int = 0) -> Generator:
    """`dataset[key]` for each key, prepared by workers where there are cores to spare. Close it after use."""
    workers = count_workers(device, cores or usable_cores())
    yield from DataLoader(
        dataset, None, sampler=keys, num_workers=workers, collate_fn=_as_is, worker_init_fn=_ignore_stops
    )


def count_workers(device: torch.device, cores: int) -> int:
    return cores // 4 if device.type == "cpu" else min(max(cores - 1, 1), 16)


def _as_is(item: object) -> object:
    return item


def _ignore_stops(worker: int) -> None:
    # A terminal and SLURM signal every process of the job. The main one needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
