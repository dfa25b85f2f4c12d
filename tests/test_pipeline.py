"""The Makefile with the real program. test_make.py has what it runs, and when."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from program import APTDET, aptdet
from shapes import write_shapes

from aptdet_cli.formats.box_files import read_boxes

MAKEFILE = Path(__file__).parent.parent / "Makefile"
AWKWARD = "my 'photos' $HOME; (new)"
SETTINGS = {
    "APTDET": APTDET,
    "IMAGES": f"{AWKWARD}/images",
    "VAL": "val/labels.json",
    "RECIPE": "val/tiny.toml",
    "FEATURIZE": "--encoder test_resnet --weights none --size 96",
}


def make(folder, *words, status=0, **changes):
    settings = [f"{name}={value}" for name, value in (SETTINGS | changes).items()]
    command = ["make", "--no-print-directory", "-f", MAKEFILE, *words, *settings]
    done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    assert done.returncode == status, done.stderr
    return done


def planned(folder, target="stage2", **changes):
    """The aptdet commands that make would run."""
    return re.findall(r"aptdet_cli (\w+)", make(folder, "--dry-run", target, **changes).stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    write_shapes(folder / AWKWARD)
    write_shapes(folder / "val", count=2, seed=1)
    (folder / AWKWARD / "images/leaked.png").write_bytes((folder / "val/images/1-0.png").read_bytes())
    (folder / "strayed.json").write_text((folder / "val/labels.json").read_text().replace(".png", ".jpg"))
    return folder, make(folder, "stage2").stdout


def test_stage2_ends_with_recall_and_the_report(built):
    folder, printed = built
    assert re.search(r"\| stage0 .*\n\| stage1 .*\n\| stage2 .*\n.*out/stage2\n.*out/report.html\n$", printed)
    assert (folder / "out/report.html").exists()


def test_validation_photos_stay_out_of_pretraining(built):
    listed = (built[0] / "out/images.txt").read_text()
    assert len(listed.splitlines()) == 6 and "leaked" not in listed


def test_a_copy_redoes_nothing_until_an_image_is_replaced(built, tmp_path):
    copy = shutil.copytree(built[0], tmp_path / "copy", copy_function=shutil.copy)
    assert planned(copy) == ["tabulate"]
    images = copy / AWKWARD / "images"
    shutil.copy(images / "0-1.png", images / "0-0.png")
    assert planned(copy, "stage0") == ["list", "featurize", "propose", "cluster"]


def test_finetune_leaves_out_the_labelled_photos_of_val(built):
    folder, _ = built
    labels = json.loads((folder / AWKWARD / "labels.json").read_text())
    leaked = labels["images"][0] | {"id": 99, "file_name": "leaked.png"}
    (folder / AWKWARD / "leaky.json").write_text(json.dumps(labels | {"images": [*labels["images"], leaked]}))
    done = make(folder, "finetune", LABELS=f"{AWKWARD}/leaky.json", FINETUNE_RECIPE="val/tiny.toml")
    assert done.stdout.endswith("Report: out/finetune.html\n") and (folder / "out/finetune.html").exists()
    names = read_boxes(folder / "out/train-labels.h5").images.names.tolist()
    assert len(names) == 6 and not any("leaked" in name for name in names)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"IMAGES": "nowhere"}, "nowhere"),
        ({"RECIPE": "nothing"}, "no such recipe"),
        ({"LABELS": "strayed.json"}, "not found"),
    ],
)
def test_a_mistake_stops_make_before_any_work(built, changes, complaint):
    done = make(built[0], "stage2", status=2, **changes)
    assert complaint in done.stderr and not done.stdout


def test_the_sample_is_seeded_and_overwrites_nothing(tmp_path):
    for name in "ab":
        aptdet("sample", tmp_path / name, "--count", 6)
    first, second = (json.loads((tmp_path / name / "train.json").read_text()) for name in "ab")
    assert first["annotations"] == second["annotations"] and len(first["annotations"]) > 12
    assert len(aptdet("list", tmp_path / "a/val.json").stdout.splitlines()) == 2
    assert "not empty" in aptdet("sample", tmp_path / "a", status=1).stderr


def test_seeds_give_a_mean_and_a_spread(tmp_path):
    for seed, value in enumerate((0.1, 0.2, 0.3)):
        write_shapes(tmp_path / str(seed), count=2)
        card = {"AP": value, "AP50": 0.5, "AR100": 0.5, "boxes_per_image": 9}
        (tmp_path / str(seed) / "none.json").write_text(json.dumps(card))
    table = aptdet("tabulate", *tmp_path.glob("*/none.json"), "--plot", tmp_path / "plot.png").stdout
    assert re.search(r"\| 2 +\| none +\| 20.0 ± 10.0 \| 50.0 ± 0.0 .*\| 3 ", table)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
