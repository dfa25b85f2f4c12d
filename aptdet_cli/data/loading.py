"""Loader workers, and the way from them to the device."""

import io
import pickle
import signal
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from aptdet_cli.detectors.interface import Batch, Target
from aptdet_cli.hardware import usable_cores

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
ALIGNMENT = 64  # bytes


def data_loader(dataset: Dataset, keys: Iterable, device: torch.device, cores: int = 0) -> Generator:
    """`dataset[key]` for each key, prepared by workers where there are cores to spare. Close it after use."""
    if not (workers := count_workers(device, cores or usable_cores())):
        yield from (dataset[key] for key in keys)
        return
    pinned = device.type == "cuda"
    for layout, buffer in DataLoader(
        dataset,
        None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_pack,
        pin_memory=pinned,
        worker_init_fn=_ignore_stops,
    ):
        yield _Unpacker(layout, buffer).load()


def count_workers(device: torch.device, cores: int) -> int:
    return cores // 4 if device.type == "cpu" else min(max(cores - 1, 1), 16)


def _pack(item: object) -> tuple[bytes, Tensor]:
    """All of an item's tensors in one buffer. Each would cost a file descriptor, of which there are 1024."""
    layout, parts = io.BytesIO(), [torch.zeros(ALIGNMENT, dtype=torch.uint8)]
    starts = [ALIGNMENT]

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple | None:
            if not isinstance(value, Tensor):
                return None
            order = sorted(
                range(value.ndim), key=value.stride().__getitem__, reverse=True
            )  # channels stay last
            ordered = value.permute(order)
            data = ordered.new_empty(value.numel()).copy_(ordered.reshape(-1)).view(torch.uint8)
            parts.extend([data, data.new_zeros(-len(data) % ALIGNMENT)])
            starts.append(starts[-1] + len(data) + len(parts[-1]))
            return starts[-2], len(data), value.dtype, ordered.shape, np.argsort(order).tolist()

    Packer(layout).dump(item)
    return layout.getvalue(), torch.cat(parts)


class _Unpacker(pickle.Unpickler):
    def __init__(self, layout: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(layout))
        self.buffer = buffer

    def persistent_load(self, place: Any) -> Tensor:
        start, length, dtype, shape, order = place
        return self.buffer[start : start + length].view(dtype).view(shape).permute(order)


def _ignore_stops(worker: int) -> None:
    # A terminal and SLURM signal every process of the job. The main one needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def rows_of(batch: Batch, rows: slice) -> Batch:
    """Some of its images, with the padding of the whole."""
    maps = None if batch.maps is None else batch.maps[rows]
    return replace(
        batch, pixels=batch.pixels[rows], sizes=batch.sizes[rows], targets=batch.targets[rows], maps=maps
    )


def to_device(batch: Batch, device: torch.device) -> Batch:
    """With pixels from 0 to 1. Each column of the targets moves in one copy, whatever the batch's size."""
    targets = batch.targets
    if device.type != "cpu" and targets:
        columns = {}
        for name, first in vars(targets[0]).items():
            if isinstance(first, Tensor):
                parts = [getattr(target, name) for target in targets]
                columns[name] = torch.cat(parts).to(device, non_blocking=True).split(list(map(len, parts)))
        targets = [
            Target(**vars(t) | {name: columns[name][row] for name in columns})
            for row, t in enumerate(targets)
        ]
    maps = None if batch.maps is None else batch.maps.to(device, non_blocking=True)
    return replace(batch, pixels=batch.pixels.to(device, non_blocking=True) / 255, maps=maps, targets=targets)
