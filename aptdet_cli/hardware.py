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


def device_name(name: str | None) -> str:
    """The one given with `--device`, or else the GPU if there is one or the job was given one."""
    if name or _gpus_given():
        return name or "cuda"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_device(name: str | None) -> "torch.device":
    """The device of `device_name`, once it has been seen to work."""
    import torch

    given, wanted = _gpus_given(), device_name(name)
    try:
        device = torch.device(wanted)
        # Allocating works even on a card that this build has no kernels for, so compute something.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        subject = f"--device {name}" if name else f"the GPU ({given})" if given else "the GPU"
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        remedy = "install a torch that suits the card and its driver, or give" if "cuda" in wanted else "try"
        raise UserError(
            f"{subject}: torch {torch.__version__} cannot use it here ({cause}); {remedy} --device cpu"
        ) from error
    return device


def _gpus_given() -> str | None:
    """The setting that hands this process GPUs. An empty CUDA_VISIBLE_DEVICES takes them away again."""
    for variable in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        if (value := os.environ.get(variable)) is not None:
            return (
                f"{variable}={value}" if value[:1].isdecimal() or value.startswith(("GPU-", "MIG-")) else None
            )
    return None
