"""The ranks of a distributed job. Gradients move through DistributedDataParallel (DDP), in stepping.py."""

import mmap
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aptdet_cli.errors import UserError
from aptdet_cli.files.output import open_output
from aptdet_cli.hardware import choose_device, usable_cores
from aptdet_cli.training import launcher

JOIN_TIMEOUT = timedelta(minutes=5)
TIMEOUT = timedelta(hours=2)  # the others wait while the first rank reads labels or validates
ALIGNMENT = 64  # bytes, of each shared array


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    cores: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        if self.world_size > 1:
            with _explain_lost_rank():
                dist.all_reduce(tensor)
        return tensor

    def total(self, number: int) -> int:
        """The sum over all ranks. It goes through gloo, so that nothing waits for a GPU."""
        return int(self.all_reduce(torch.tensor(number)))

    def barrier(self) -> None:
        self.total(0)

    def share(self, value: Any, file: Path) -> Any:
        """The first rank's `value`. Its NumPy arrays are mapped from `file`, so a node holds them once."""
        if self.world_size == 1:
            return value
        message: list[Any] = [None, []]
        if self.first:
            buffers: list[pickle.PickleBuffer] = []
            message[0] = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
            message[1] = _write_buffers(buffers, file) if buffers else []
        with _explain_lost_rank():
            dist.broadcast_object_list(message, device=torch.device("cpu"))
        if not message[1]:
            return pickle.loads(message[0])
        with file.open("rb") as opened:
            mapped = memoryview(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ))
        return pickle.loads(message[0], buffers=[mapped[part] for part in message[1]])


def _write_buffers(buffers: list[pickle.PickleBuffer], file: Path) -> list[slice]:
    file.parent.mkdir(exist_ok=True)
    parts = []
    with open_output(file, binary_data=True) as output:
        for buffer in buffers:
            output.write(bytes(ALIGNMENT - output.tell() % ALIGNMENT))
            start = output.tell()
            parts.append(slice(start, start + output.write(buffer.raw())))
    return parts


@contextmanager
def _explain_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"another rank failed or never started; see its message ({cause})") from error


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    device, world_size, cores = choose_device(device_name), launcher.world_size(), usable_cores()
    if world_size == 1:
        yield Ranks(device, cores=cores)
        return
    if device.type == "cuda":
        device = torch.device("cuda", launcher.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun's OMP_NUM_THREADS=1 is no limit on loading
            cores = max(1, len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"]))
    launcher.set_master_address()
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with _explain_lost_rank():
        store, rank, _ = next(dist.rendezvous("env://", launcher.rank(), world_size, timeout=JOIN_TIMEOUT))
        store.set_timeout(TIMEOUT)
        # torchrun keeps its store when it restarts the ranks, and the old addresses with it.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
    yield Ranks(device, rank, world_size, cores)
    dist.destroy_process_group()  # only on success: under NCCL, a failing rank would wait here for the rest
