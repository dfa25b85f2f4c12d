"""Logging to Weights & Biases and MLflow, into local folders."""

import json
import signal
from pathlib import Path
from unittest import mock

import pytest
from program import aptdet
from shapes import write_shapes

from aptdet_cli.formats.runs import open_run
from aptdet_cli.training.stepping import Stepper
from aptdet_cli.training.trackers import TRACKERS

TRAIN = ("train", "labels.json", "--recipe", "tiny.toml", "-o", "run")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    write_shapes(tmp_path)
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    with mock.patch.dict("os.environ", settings):
        yield


def losses():
    return [record["loss"] for record in open_run(Path("run")).metrics()]


def test_nothing_is_sent_unasked():
    spies = {"wandb": mock.MagicMock(), "mlflow": mock.MagicMock()}
    with mock.patch.dict(TRACKERS, spies):
        aptdet(*TRAIN)
    assert not any(spy.called for spy in spies.values())


def test_a_tracker_that_goes_down_does_not_stop_training():
    pytest.importorskip("wandb")
    tracker = mock.MagicMock()
    tracker.return_value.__enter__.return_value.side_effect = ConnectionError("refused")
    with mock.patch.dict(TRACKERS, wandb=tracker):
        assert aptdet(*TRAIN, "--log-to", "wandb").stderr.count("goes on without it (refused)") == 1
    assert len(losses()) == 4


def test_mlflow_has_a_resumed_run_in_one_piece():
    mlflow = pytest.importorskip("mlflow")
    step = Stepper.step
    with mock.patch.object(Stepper, "step", lambda *a: signal.raise_signal(signal.SIGTERM) or step(*a)):
        aptdet(*TRAIN, "--log-to", "mlflow", status=1)
    aptdet(*TRAIN, "--log-to", "mlflow")
    [tracked] = mlflow.search_runs(experiment_names=["aptdet"], output_format="list")
    assert tracked.info.status == "FINISHED" and tracked.data.params["schedule.steps"] == "4"
    history = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == list(enumerate(losses(), 1))


def test_wandb_stores_the_losses():
    wandb = pytest.importorskip("wandb")
    try:
        aptdet(*TRAIN, "--log-to", "wandb")
    finally:
        wandb.teardown()
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert len(losses()) == 4 and all(json.dumps(loss).encode() in log.read_bytes() for loss in losses())
