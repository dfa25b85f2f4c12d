"""The Makefile: what it builds, and what it builds again."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from program import APTDET, aptdet
from shapes import write_shapes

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


def test_only_what_depends_on_a_change_is_redone(built):
    folder, _ = built
    assert planned(folder) == ["tabulate"]
    (folder / "longer.toml").write_text('extends = "val/tiny.toml"\n[schedule]\nsteps = 5')
    redone = planned(folder, RECIPE="longer.toml")
    assert redone.count("train") == 2 and not {"featurize", "cluster"} & set(redone)
    assert planned(folder, "stage0", CLUSTER="-k 2") == ["cluster"]
    added = folder / AWKWARD / "images/added.png"
    added.write_bytes(added.with_name("0-0.png").read_bytes())
    try:
        assert planned(folder, "stage0") == ["list", "featurize", "propose", "cluster"]
    finally:
        added.unlink()


def test_compare_scores_final_weights_from_every_start(built):
    starts = "none long stage1 stage2 one-class cassl cassl-stage2"
    plan = make(built[0], "--dry-run", "compare", LABELS=f"{AWKWARD}/labels.json", STARTS=starts).stdout
    scored = re.findall(r"--json -o out/compare/(\S+)\.json", plan)
    assert len(scored) == 2 * 3 * 5 + 3 + 1 and "0.05-seed0/long" in scored
    assert "--val " not in plan


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"IMAGES": "nowhere"}, "nowhere"),
        ({"RECIPE": "nothing"}, "no such recipe"),
        ({"OUT": "a b"}, "spaces"),
        ({"IMAGES": "", "VAL": ""}, "your own images"),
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
