import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from aptdet_cli.errors import UserError
from aptdet_cli.hardware import choose_device

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for variable in ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"):
        monkeypatch.delenv(variable, raising=False)


@needs_no_gpu
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_a_job_with_gpus_does_not_fall_back_to_the_cpu(monkeypatch, variable):
    monkeypatch.setenv(variable, "0,1")
    with pytest.raises(UserError, match=f"{variable}=0,1.*--device cpu"):
        choose_device(None)
    assert choose_device("cpu").type == "cpu"


@needs_no_gpu
@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_mean_the_cpu(monkeypatch, hidden):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert choose_device(None).type == "cpu"


def test_a_card_that_allocates_but_cannot_compute_is_refused(monkeypatch):
    tensor = mock.Mock()
    tensor.add.side_effect = RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors...")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: tensor)
    with pytest.raises(UserError, match=r"no kernel image is available\); install"):
        choose_device(None)


def test_only_the_program_stops_idle_threads_from_spinning():
    script = (
        "import atexit, os, aptdet_cli.cli; show = lambda: print(os.environ.get('OMP_WAIT_POLICY'));"
        "show(); atexit.register(show); aptdet_cli.cli.main()"
    )
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    lines = subprocess.check_output([sys.executable, "-c", script, "--version"], env=env, text=True).split()
    assert (lines[0], lines[-1]) == ("None", "PASSIVE")
