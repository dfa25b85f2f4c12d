"""`make gpu-check` itself, on the CPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from shapes import write_shapes

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def gpu_check(monkeypatch):
    """In this process, which saves importing torch again."""
    monkeypatch.syspath_prepend(CHECKOUT)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the command sets both, so have them put back
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setitem(sys.modules, "faiss", None)
    from benchmarks.gpu_check.__main__ import main

    return lambda *arguments: CliRunner().invoke(main, ["--device", "cpu", "--tiny", *arguments])


def test_it_checks_and_times_every_stage_without_faiss(gpu_check):
    done = gpu_check("--only", "stages", "--only", "lite")
    assert done.exit_code == 0, done.output
    agreed = set(re.findall(r"^(\S+) +ok ", done.output, re.MULTILINE))
    assert agreed == {"featurize", "propose", "relabel", "finetune", "lite"}
    timed = re.findall(r"^(\S+).*?(?: +[\d.]+){3} +- +-$", done.output, re.MULTILINE)
    assert timed == ["featurize", "featurize", "train", "relabel", "steps"]


def test_a_disagreement_or_a_crash_fails_it_after_the_rest_have_run(gpu_check, monkeypatch, tmp_path):
    from benchmarks.gpu_check.results import Agreement, relative_error

    def wrong(space):
        assert len(list((space / "timed").glob("*.png"))) == space.sizes.timed
        yield Agreement("maps", relative_error(torch.tensor([3.0, 9]), torch.tensor([3.0, 4])), 0.5)

    checks = {"crash": lambda _: 1 / 0, "wrong": wrong, "nan": lambda _: [Agreement("loss", torch.nan, 1)]}
    monkeypatch.setattr("benchmarks.gpu_check.__main__.CHECKS", checks)
    done = gpu_check(str(write_shapes(tmp_path, count=1)))
    assert done.exit_code == 1 and "failed: crash, wrong, nan" in done.output
    assert "FAILED  maps: 100.00%, at most 50%" in done.output


def test_make_passes_its_settings_on():
    command = ["make", "-s", "gpu-check", "BIN=printf '%s\\n' ", "OPTIONS=--only lite", "IMAGES=my photos"]
    said = subprocess.run(command, cwd=CHECKOUT, text=True, capture_output=True, check=True).stdout
    assert said.splitlines() == ["python", "-m", "benchmarks.gpu_check", "--only", "lite", "my photos"]
