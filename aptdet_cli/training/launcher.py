"""This process's place in a job, from the environment of torchrun or srun."""

import os
import subprocess
from os import environ as env


def world_size() -> int:
    if env.get("WORLD_SIZE"):
        return int(env["WORLD_SIZE"])
    # `srun -n8 --pty bash` counts 8 tasks, but only the one with the terminal runs what is typed.
    if "SLURM_PTY_PORT" in env and _has_terminal():
        return 1
    # Only srun sets the step's count. A batch script has SLURM_NTASKS too, yet is a single process.
    return int(env.get("SLURM_STEP_NUM_TASKS") or 1)


def rank() -> int:
    return int(env.get("RANK") or env["SLURM_PROCID"])


def local_rank() -> int:
    return int(env.get("LOCAL_RANK") or env["SLURM_LOCALID"])


def set_master_address() -> None:
    """torchrun says where the ranks meet. Under srun it is the step's first node."""
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    if "MASTER_PORT" not in env:
        env["MASTER_PORT"] = str(20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 10000)


def _has_terminal() -> bool:
    """Redirects do not hide it, and the tasks of an srun typed there have none."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
