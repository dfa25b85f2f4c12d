"""Store what a release writes, in the folder beside this file that is named after its version.

mkdir /tmp/release && git archive 9447c1f | tar x -C /tmp/release    # 0.1.0; 0.2.0 is 2b9246c
PYTHONPATH=/tmp/release:tests python -P tests/stored/make.py
"""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import tiny_vit  # noqa: F401
from program import aptdet
from shapes import write_shapes

from aptdet_cli import __version__
from aptdet_cli.training.stepping import Stepper

STEPS, STOP = 200, 180
CHANGES = ["model.backbone=tiny_vit_for_tests", "model.weights=none", "model.options.width=8"]
CHANGES += ["input.short_side=84", "input.long_side=126", "augment.crop=0", "augment.mosaic=0"]
CHANGES += ["augment.scale=[1, 1]", f"schedule.steps={STEPS}", "schedule.batch=2", "schedule.lr=5e-3"]


def stopping_step(self, *arguments, step=Stepper.step, calls=[]):  # noqa: B006
    calls.append(None)
    if len(calls) == STOP:
        signal.raise_signal(signal.SIGTERM)
    return step(self, *arguments)


def make():
    write_shapes(Path(), count=3)
    Path("tiny.toml").write_text(aptdet("recipes", "quick", *(f"--set={one}" for one in CHANGES)).stdout)
    encoder = ("--encoder", "tiny_vit_for_tests", "--weights", "none", "--size", 70)
    aptdet("featurize", "images", *encoder, "-o", "features.h5")
    aptdet("propose", "features.h5", "--max-boxes", 8, "-o", "proposals.h5")
    for name in ("stage0.h5", "stage0.json"):
        aptdet("cluster", "proposals.h5", "-k", 3, "-o", name)
    train = ("train", "labels.json", "--recipe", "tiny.toml", "-o")
    with mock.patch.object(Stepper, "step", stopping_step):
        aptdet(*train, "interrupted", status=1)
    shutil.copytree("interrupted", "finished")
    aptdet(*train, "finished")
    aptdet("predict", "finished", "images", "--max-boxes", 10, "-o", "predicted.json")
    aptdet("relabel", "finished", "images", "--max-boxes", 10, "-o", "relabelled.h5")


if __name__ == "__main__":
    final = Path(__file__).resolve().parent / __version__
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make()
        shutil.copytree(folder, final, ignore=shutil.ignore_patterns("cache", "tensorboard", "lock"))
