"""The whole chain on real SLURM, which .ci/slurm starts for this test alone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from program import aptdet

from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.runs import open_run

STEPS = 80
PRETRAINING = ["propose", "cluster", "stage1", "relabel", "join", "stage2"]
RECIPE = """
extends = "quick"
model = {{backbone = "test_vit", weights = "none"}}
input = {{short_side = 64, long_side = 96}}
augment = {{crop = 64}}
schedule = {{steps = {steps}, batch = 2}}
"""
SETTINGS = """
IMAGES="my photos" LABELS=labels.json OUT="out 100%j" RECIPE=tiny.toml FINETUNE_RECIPE=short.toml SHARDS=2
FEATURIZE=(--encoder test_vit --weights none) PROPOSE=(--max-boxes 5) CLUSTER=(-k 3)
GPUS=0 CPUS=1 MEMORY= SBATCH=(--ntasks-per-node=2)
"""
SCENARIO = """
out="out 100%j"
queue() { squeue --noheader "$@"; }
drain() { while [[ $(queue) ]]; do sleep 0.3; done; }

slurm/submit.sh > first.txt
cp "my photos/0.png" "my photos/late.png"
slurm/submit.sh 2> twice.txt && exit 1

# The warning that SLURM sends before the time limit. A requeued job would then wait two minutes.
job=$(awk '$2 == "stage1" { print $1 }' first.txt)
until [[ -s $out/stage1/metrics.jsonl ]]; do [[ $(queue) ]]; sleep 0.05; done
scancel --batch --signal=USR1 $job
until [[ $(queue --jobs=$job --format=%T) == PENDING ]]; do [[ $(queue) ]]; sleep 0.3; done
sleep 2  # SLURM fails a job that restarts within the second in which its credential was revoked
scontrol update JobId=$job StartTime=now
drain
slurm/submit.sh > finished.txt

mv "$out/stage1.h5" "$out/earlier.h5"
rm "$out/relabelled/1-of-2.h5"
slurm/submit.sh > mended.txt
drain

echo 'SBATCH+=(--hold) FINETUNE_RECIPE=tiny.toml' >> slurm/settings.sh
slurm/submit.sh > changed.txt
"""


def make_project(folder):
    aptdet("init", folder)
    with (folder / "slurm/settings.sh").open("a") as settings:
        settings.write(SETTINGS)
    (folder / "tiny.toml").write_text(RECIPE.format(steps=STEPS))
    (folder / "short.toml").write_text(RECIPE.format(steps=2))
    (folder / "my photos").mkdir()
    for number in range(4):
        patches = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(patches).resize((96, 72), Image.NEAREST).save(folder / f"my photos/{number}.png")
    labels = {
        "images": [{"id": 1, "file_name": "my photos/0.png", "width": 96, "height": 72}],
        "categories": [{"id": 5, "name": "patch"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 5, "bbox": [24, 24, 24, 24]}],
    }
    (folder / "labels.json").write_text(json.dumps(labels))


@pytest.mark.skipif(
    not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs SLURM's daemons, and root"
)
def test_the_chain_survives_a_requeue_and_redoes_only_what_is_missing(tmp_path):
    make_project(tmp_path)
    done = subprocess.run(
        [Path(__file__).parents[1] / ".ci/slurm", "timeout", "900", "bash", "-euc", SCENARIO],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    out = tmp_path / "out 100%j"
    logs = {path.stem: path.read_text() for path in sorted(out.glob("logs/*"))}
    assert done.returncode == 0, "\n".join([done.stderr, *logs.values()])

    def steps_in(name):
        return (tmp_path / name).read_text().split()[1::2]

    assert steps_in("first.txt") == [*PRETRAINING, "finetune", "predict", "show"]
    assert "still queued" in (tmp_path / "twice.txt").read_text()
    assert steps_in("finished.txt") == [], "\n".join(logs.values())
    (training,) = (text for name, text in logs.items() if name.startswith("stage1"))
    assert "requeued" in training and "resuming at step" in training
    assert open_run(out / "stage2").metrics()[-1]["step"] == STEPS

    assert (out / "finetune.html").exists()

    labels = read_boxes(out / "stage1.h5")
    assert labels.images.names.tolist() == ["0.png", "1.png", "2.png", "3.png"]
    assert labels.classes == read_boxes(out / "stage0.h5").classes

    assert steps_in("mended.txt") == ["relabel", "join"]
    assert sorted(name[-1] for name in logs if name.startswith("relabel")) == ["0", "1", "1"]
    assert (out / "stage1.h5").read_bytes() == (out / "earlier.h5").read_bytes()

    assert steps_in("changed.txt") == ["finetune", "predict", "show"]
    (earlier,) = out.glob("outdated-*/finetune")
    assert open_run(earlier).finished and open_run(earlier).classes.names == ("patch",)
