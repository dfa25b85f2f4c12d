"""The processes of one training job, found from the environment of torchrun or srun."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from aptdet_cli.hardware import choose_device, usable_cores

PATIENCE = timedelta(hours=2)  # the others wait while the first rank validates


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
            dist.all_reduce(tensor)
        return tensor

    def totals(self, *numbers: float) -> list[float]:
        return self.all_reduce(torch.tensor(numbers, dtype=torch.float32, device=self.device)).tolist()

    def barrier(self) -> None:
        self.totals(0)


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    device, env = choose_device(device_name), os.environ
    # Only srun sets the step's count. A batch script has SLURM_NTASKS too, yet is a single process.
    world_size = int(env.get("WORLD_SIZE") or env.get("SLURM_STEP_NUM_TASKS") or 1)
    if world_size == 1:
        yield Ranks(device, cores=usable_cores())
        return
    rank = int(env.get("RANK") or env["SLURM_PROCID"])
    if "MASTER_ADDR" not in env:
        hosts = subprocess.check_output(
            ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True
        )
        env["MASTER_ADDR"] = hosts.split()[0]
    if "MASTER_PORT" not in env:
        env["MASTER_PORT"] = str(20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 10000)
    cores = usable_cores()
    if device.type == "cuda":
        local_rank = int(env.get("LOCAL_RANK") or env["SLURM_LOCALID"])
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if "LOCAL_WORLD_SIZE" in env:  # torchrun sets OMP_NUM_THREADS=1, which is no limit on loading
            cores = max(1, len(os.sched_getaffinity(0)) // int(env["LOCAL_WORLD_SIZE"]))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=world_size, timeout=PATIENCE)
    try:
        yield Ranks(device, rank, world_size, cores)
    finally:
        dist.destroy_process_group()
