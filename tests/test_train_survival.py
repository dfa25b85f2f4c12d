"""Training under signals, kills, bad losses, vanishing images and several ranks."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from program import aptdet
from safetensors.torch import load_file
from shapes import write_shapes

from aptdet_cli.detectors.lite.model import Lite
from aptdet_cli.formats.runs import open_run
from aptdet_cli.training.stepping import Stepper

FROZEN = ["train", "labels.json", "--recipe", "tiny.toml"]
TRAIN = [*FROZEN, "--set", "schedule.freeze_backbone=false"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_shapes(tmp_path)
    monkeypatch.chdir(tmp_path)


def weights(run):
    return load_file(f"{run}/model.safetensors")


def before_step(monkeypatch, number, action):
    step, calls = Stepper.step, []

    def counted(self, *arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", counted)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_and_fails_and_the_resumed_run_ends_the_same(monkeypatch, number):
    val = ("--val", write_shapes(Path("val"), 1, seed=1), "--keep-best")
    aptdet(*TRAIN, *val, "-o", "unbroken")
    before_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    assert "stopped at step 2" in aptdet(*TRAIN, *val, "-o", "run", status=1).stderr
    assert "not finished" in aptdet("relabel", "run", "images", status=1).stderr
    assert "resuming at step 2" in aptdet(*TRAIN, *val, "-o", "run").stderr
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert open_run(Path("run")).metrics() == open_run(Path("unbroken")).metrics()


def test_a_second_job_is_refused_and_a_kill_loses_nothing():
    command = [*TRAIN, "--steps", "30", "--save-every", "0"]
    with subprocess.Popen([sys.executable, "-m", "aptdet_cli", *command, "-o", "run"]) as job:
        try:
            while not Path("run/resume.safetensors").exists():
                assert job.poll() is None
                time.sleep(0.01)
            job.send_signal(signal.SIGSTOP)
            assert "another job" in aptdet(*command, "-o", "run", status=1).stderr
        finally:
            job.kill()
    assert "resuming" in aptdet(*command, "-o", "run").stderr
    aptdet(*TRAIN, "--steps", 30, "-o", "unbroken")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert not list(Path("run").glob(".*"))


def poison(monkeypatch, is_bad):
    losses, calls = Lite.losses, []

    def poisoned(self, batch):
        calls.append(None)
        if is_bad(len(calls)):
            self.backbone(batch.pixels * torch.nan, self.layers)  # spoils the norms' statistics too
            return {name: loss * torch.nan for name, loss in losses(self, batch).items()}
        return losses(self, batch)

    monkeypatch.setattr(Lite, "losses", poisoned)


def test_one_bad_loss_is_skipped(monkeypatch):
    poison(monkeypatch, lambda call: call == 2)
    assert "step 2 was skipped" in aptdet(*TRAIN, "-o", "run").stderr
    assert all(value.isfinite().all() for value in weights("run").values())


def test_a_lasting_bad_loss_stops_and_names_the_images(monkeypatch):
    poison(monkeypatch, lambda call: call > 1)
    assert (
        ".png"
        in aptdet(*TRAIN, "--steps", 20, "--save-every", 0, "-o", "run", status=1).stderr.splitlines()[-1]
    )
    assert all(value.isfinite().all() for value in load_file("run/resume.safetensors").values())


def test_a_vanished_image_is_named_and_training_goes_on(monkeypatch):
    before_step(monkeypatch, 1, Path("images/0-3.png").unlink)
    assert aptdet(*TRAIN, "--steps", 6, "-o", "run").stderr.count("0-3.png") == 1
    assert any(record.get("skipped") == "0-3.png" for record in open_run(Path("run")).metrics())


def test_an_image_that_changes_during_a_run_is_still_learnt_as_it_was(monkeypatch):
    aptdet(*FROZEN, "--steps", 6, "-o", "before")
    before_step(monkeypatch, 1, lambda: shutil.copy("images/0-0.png", "images/0-3.png"))
    aptdet(*FROZEN, "--steps", 6, "-o", "run")
    torch.testing.assert_close(weights("run"), weights("before"), rtol=0, atol=0)


def test_a_vanished_folder_stops_training_at_once(monkeypatch):
    before_step(monkeypatch, 1, lambda: shutil.rmtree("images"))
    assert "folder is gone" in aptdet(*TRAIN, "--steps", 1000, "-o", "run", status=1).stderr


def test_two_ranks_match_one_process():
    command = [
        *FROZEN,
        "--set",
        "schedule.batch=5",
        "--set",
        "schedule.optimizer=sgd",
        "--set",
        "schedule.lr=0.05",
    ]
    aptdet(*command, "-o", "one")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launcher, "-m", "aptdet_cli", *command, "-o", "two"], check=True, env=loopback)
    torch.testing.assert_close(weights("two"), weights("one"))
    assert weights("one")["classify.weight"].abs().max() > 1e-3


def test_loader_workers_change_nothing(monkeypatch):
    aptdet(*FROZEN, "-o", "alone")
    monkeypatch.setattr("aptdet_cli.data.loading.count_workers", lambda *_: 2)
    aptdet(*FROZEN, "-o", "helped")
    torch.testing.assert_close(weights("helped"), weights("alone"), rtol=0, atol=0)


def test_tensorboard_reads_the_losses():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    aptdet(*FROZEN, "-o", "run")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(
        [r["loss"] for r in open_run(Path("run")).metrics()]
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_run_from_the_gpu_predicts_on_the_cpu():
    assert "on cuda" in aptdet(*TRAIN, "--device", "cuda", "-o", "run").stderr
    assert '"bbox"' in aptdet("predict", "run", "images", "--device", "cpu").stdout
