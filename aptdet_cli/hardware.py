"""The cores and the device that this process may use."""

import os
from typing import TYPE_CHECKING

from aptdet_cli.errors import UserError

if TYPE_CHECKING:
    import torch


def usable_cores() -> int:
    """The cores of this process: its affinity, within SLURM's allocation and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"))
    return min([cores, *(int(limit) for limit in limits if limit.isdecimal() and int(limit) > 0)])


def choose_device(name: str | None) -> "torch.device":
    """The device that `--device` names, or else the GPU if there is one."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name}: torch cannot use it here; try --device cpu") from error
    return device
