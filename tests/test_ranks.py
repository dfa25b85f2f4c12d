"""Jobs of several ranks, over gloo on the loopback interface."""

import multiprocessing
import os
import pty
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from program import aptdet
from shapes import write_shapes

from aptdet_cli.formats.runs import open_run
from aptdet_cli.training.distributed import join_ranks
from aptdet_cli.training.stepping import Stepper

WORLD_SIZE = 3  # the fewest at which the order of a sum matters
TRAIN = ("train", "labels.json", "--recipe", "tiny.toml", "--device", "cpu")


def as_rank(rank, port, folder, work, arguments):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE), OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return work(rank, *arguments)


@pytest.fixture
def on_ranks(tmp_path):
    write_shapes(tmp_path)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["aptdet_cli.training.job", "torch._dynamo", "torch.utils.tensorboard"])

    def run(work, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        pools = [ProcessPoolExecutor(1, context) for _ in range(WORLD_SIZE)]
        jobs = [
            pool.submit(as_rank, rank, port, tmp_path, work, arguments) for rank, pool in enumerate(pools)
        ]
        for pool in pools:
            pool.shutdown(wait=False)  # each process ends with its command, as under a launcher
        return [job.result(120) for job in jobs]

    return run


def train(rank, options, stop_at=0, status=0):
    step, calls = Stepper.step, []

    def stopping(self, *arguments):
        calls.append(None)
        if len(calls) == stop_at and rank == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *arguments)

    with mock.patch.object(Stepper, "step", stopping):
        return aptdet(*TRAIN, *options, status=status).stderr


def test_a_small_batch_is_raised_and_a_resumed_job_ends_the_same(on_ranks, tmp_path):
    options = ("--set", "schedule.batch=2", "--set", "schedule.freeze_backbone=false", "-o")
    assert "raised from 2 to 3" in on_ranks(train, (*options, "unbroken"))[0]
    assert "stopped at step 2" in on_ranks(train, (*options, "run"), 2, 1)[0]
    assert "resuming at step 2" in on_ranks(train, (*options, "run"))[0]
    run = open_run(tmp_path / "run")
    assert run.digest == open_run(tmp_path / "unbroken").digest and run.recipe["schedule"]["batch"] == 3


def test_the_others_stop_when_one_rank_fails(on_ranks):
    first, *others = on_ranks(train, ("--set", "schedule.lrr=1", "-o", "run"), 0, 1)
    assert "unknown key" in first and all("another rank failed" in said for said in others)


def share(rank):
    with join_ranks("cpu") as ranks:
        value = [np.arange(3, dtype=np.uint8), np.zeros(0), np.eye(4)] if ranks.first else None
        shared = ranks.share(value, Path("shared"))
        ranks.barrier()
        if ranks.first:
            with Path("shared").open("r+b") as file:
                file.seek(-8, os.SEEK_END)
                file.write(np.float64(7).tobytes())
        ranks.barrier()
        return [array.tolist() for array in shared]


def test_shared_arrays_are_mapped_from_the_file(on_ranks):
    assert on_ranks(share) == [[[0, 1, 2], [], np.diag([1, 1, 1, 7]).tolist()]] * WORLD_SIZE


@pytest.mark.parametrize(("terminal", "expected"), [(True, 1), (False, 8)])
def test_a_shell_of_srun_pty_is_one_process_but_an_srun_typed_there_is_not(terminal, expected):
    code = "import os; os.login_tty(0); " * terminal
    code += "from aptdet_cli.training.launcher import world_size; raise SystemExit(world_size())"
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PTY_PORT": "1"}
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs):
        done = subprocess.run([sys.executable, "-c", code], env=env, stdin=theirs, start_new_session=True)
    assert done.returncode == expected
