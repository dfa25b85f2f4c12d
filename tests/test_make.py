"""What make runs, and what it runs again. test_pipeline.py runs it with the real program."""

import os
import re
import shutil
from pathlib import Path

import pytest
from stub_project import new_project

LABELLED = ("LABELS=labels.json", "VAL=val.json")


@pytest.fixture
def project(tmp_path):
    return new_project(tmp_path / "my project")


def runs(done):
    return [call.split()[2] for call in done.calls if call.startswith("train")]


def call_that_makes(done, result):
    (call,) = (call for call in done.calls if f" -o out/{result} " in call + " ")
    return call


def test_a_change_redoes_just_what_depends_on_it(project):
    assert runs(project.make("stage2")) == ["out/stage1", "out/stage2"]
    assert project.make("stage2").calls == []
    project.write("mine.toml", "steps = 5\n")
    assert project.make("stage2", "RECIPE=mine.toml").commands == ["train", "relabel"] * 2 + ["show"]
    project.write("mine.toml", "# longer\nsteps = 5  # of 4 images\n")
    assert project.make("stage2", "RECIPE=mine.toml").calls == []
    assert project.make("stage0", "CLUSTER=-k 2").commands == ["cluster"]
    (project.folder / "out/proposals.h5").unlink()
    assert project.make("stage0", "CLUSTER=-k 2").calls == []
    assert project.make("-B", "stage0").commands[-1] == "cluster"


def test_images_count_by_content_and_not_by_time(project):
    project.make("stage0")
    photo = project.folder / "photos/3.jpg"
    photo.touch()
    assert project.make("stage0").calls == []
    before = photo.stat()
    photo.write_text("photos/9")
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sorted(project.make("stage0").commands) == ["cluster", "featurize", "propose"]


def test_a_copy_redoes_nothing_and_goes_on_with_its_own_images(project):
    project.make("stage1")
    copy = project.copied("it's a $copy")
    shutil.rmtree(project.folder)
    assert copy.make("stage1").calls == []
    done = copy.make("stage2")
    assert runs(done) == ["out/stage2"] and copy.read("out/images.txt").startswith(str(copy.folder))
    assert f"--images {copy.folder}/photos/ " in call_that_makes(done, "report.html")


def test_val_redoes_pretraining_only_if_its_photos_were_in_it(project):
    project.make("stage1")
    assert project.make("stage1", "VAL=other.json").calls == []
    assert runs(project.make("stage1", "VAL=val.json")) == ["out/stage1"]
    assert "photos/2.jpg" not in project.read("out/images.txt")


def test_a_dry_run_or_a_failure_loses_nothing(project):
    project.make("stage0")
    before = project.read("out/stage0.h5")
    assert "aptdet cluster" in project.make("-n", "stage0", "CLUSTER=-k 2").stdout
    project.make("stage0", "CLUSTER=--mistyped", FAIL="mistyped", status=2)
    assert project.make("stage0").calls == [] and project.read("out/stage0.h5") == before
    assert not list(project.folder.glob("out/outdated-*"))


def test_a_pipe_fails_with_its_first_command_where_make_ignores_shellflags(project):
    assert "cluster" not in project.make("stage0", ".SHELLFLAGS=-c", FAIL="featurize", status=2).commands
    done = project.make("stage0", "RECIPE=wrong", ".SHELLFLAGS=-c", FAIL="wrong", status=2)
    assert "cannot read the RECIPE" in done.stderr
    assert "featurize" in project.make("stage0").commands


def test_results_of_unknown_origin_are_kept(project):
    for name in ("proposals.h5", "stage0.h5", "stage1.h5", "report.html"):
        project.write(f"out/{name}", "earlier")
    project.make("stage2")
    assert [path.read_text() for path in project.folder.glob("out/outdated-*/*")] == ["earlier"] * 4


def test_the_sample_never_replaces_work_on_other_images(project):
    assert project.run("make", "stage1").commands[0] == "sample"
    assert project.copied("copy").run("make", "stage1").calls == []
    project.make("stage1")
    assert "your own images" in project.run("make", "stage1", status=2).stderr
    (project.folder / "out/images.txt").unlink()
    assert "your own images" in project.run("make", "stage1", status=2).stderr


@pytest.mark.parametrize("target", ["finetune", "cassl", "compare"])
def test_only_the_step_that_drops_val_reads_the_labels(project, target):
    done = project.make(target, *LABELLED, "SEEDS=0", "FRACTIONS=0.5")
    readers = [call for call in done.calls if "labels.json" in call.split()]
    assert readers == ["subset labels.json --without val.json -o out/train-labels.h5"]
    assert done.calls[0] == readers[0] and "--keep-best" not in project.read("calls")


def test_finetune_names_its_report(project):
    done = project.make("finetune", *LABELLED)
    assert done.stdout.endswith("scores\nDetector: out/finetune\nReport: out/finetune.html\n")
    assert "--truth val.json" in call_that_makes(done, "finetune.html")
    project.write("labels.json", project.read("labels.json") + "a corrected box\n")
    assert runs(project.make("finetune", *LABELLED)) == ["out/finetune"]


def test_without_val_the_report_shows_unlabelled_photos(project):
    done = project.make("finetune", "LABELS=labels.json", "FINETUNE_FROM=stage1")
    assert runs(done) == ["out/stage1", "out/finetune"] and "--init out/stage1" in call_that_makes(
        done, "finetune"
    )
    assert "out/shown.txt" in call_that_makes(done, "finetune-found.h5")
    assert "--count 48" in call_that_makes(done, "finetune.html")  # all that it predicted on
    assert re.findall(r"\d\.jpg", project.read("out/shown.txt")) == ["3.jpg", "4.jpg"]
    project.write("labels.json", project.read("out/images.txt"))
    project.make("finetune", "LABELS=labels.json", "FINETUNE_FROM=stage1")
    assert project.read("out/shown.txt") == project.read("out/images.txt")


def test_from_the_gallery_to_a_detector(project):
    start = "FINETUNE_FROM=stage2"
    assert project.make("gallery", start).calls[-2:] == [
        "gallery out/stage2.h5 -o out/gallery.html",
        "gallery out/stage2.h5 --json -o out/gallery.json",
    ]
    done = project.make("finetune", start, "NAMES=names.csv")
    assert done.calls[0] == "name out/stage2.h5 --names names.csv -o out/named.h5"
    assert "out/named.h5 --init out/stage2" in call_that_makes(done, "finetune")
    project.write("names.csv", "id,name\n7,dog\n")
    assert project.make("finetune", start, "NAMES=names.csv").commands == ["name", "train", "predict", "show"]
    both = project.make("finetune", start, "NAMES=names.csv", "LABELS=labels.json")
    assert "--labels out/train-labels.h5" in call_that_makes(both, "named.h5")


def test_names_on_the_sample_are_used_without_its_labels(project):
    assert "--labels" not in call_that_makes(project.run("make", "finetune", "NAMES=names.csv"), "named.h5")


def test_typed_names_are_never_orphaned(project):
    project.make("gallery", "FINETUNE_FROM=stage1")
    earlier = {name: project.read(f"out/{name}") for name in ("stage0.h5", "gallery.html", "stage1.h5")}
    project.write("photos/5.jpg", "new")
    done = project.make("finetune", "NAMES=names.csv", "FINETUNE_FROM=stage1", status=2)
    assert "clustered afresh" in done.stderr and done.calls == []
    assert earlier == {name: project.read(f"out/{name}") for name in earlier}
    done = project.make("gallery", "FINETUNE_FROM=stage1")
    (kept,) = project.folder.glob("out/outdated-*")
    assert earlier == {name: (kept / name).read_text() for name in earlier} and kept.name in done.stderr


def test_compare_scores_final_weights_from_every_start(project):
    starts = "STARTS=none long stage1 stage2 one-class names cassl cassl-stage2"
    settings = (*LABELLED, starts, "NAMES=names.csv", "SEEDS=0 1", "FRACTION_RECIPES=few more")
    done = project.make("compare", *settings)
    scored = {
        path.relative_to(project.folder / "out/compare")
        for path in project.folder.glob("out/compare/*/*.json")
    }
    assert len(scored) == 4 + 4 * 6 + 2 + 1  # the labels, six starts, one-class and long
    assert "--val" not in project.read("calls")
    assert call_that_makes(done, "compare/0.05-seed0/long").endswith(
        "few --model-of quick --seed 0 --steps 300"
    )
    assert call_that_makes(done, "compare/0.2-seed1/stage1").endswith("more --init out/stage1 --seed 1")
    assert "--labels out/compare/0.2-seed1/labels.json" in call_that_makes(done, "compare/0.2-seed1/named.h5")
    assert project.make("-n", "compare", *settings).stdout.startswith("cat out/compare.md")


def test_compare_holds_labels_out_when_there_is_no_val(project):
    done = project.make("compare", "LABELS=labels.json", "SEEDS=0", "FRACTIONS=0.5")
    assert "subset labels.json --without out/held-out/val.json -o out/held-out/train-labels.h5" in done.calls
    assert "photos/0.jpg" not in project.read("out/held-out/images.txt")
    assert done.stdout.endswith("out/held-out/compare.png\n")


def test_results_may_lie_beside_the_makefile(project):
    assert runs(project.make("-j4", "stage2", "OUT=.")) == ["stage1", "stage2"]
    assert project.make("stage2", "OUT=.").calls == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["finetune"], "needs LABELS=FILE"),
        (["fast"], "needs LABELS=FILE"),
        (["cassl", "NAMES=names.csv"], "needs LABELS=FILE"),
        (["finetune", "NAMES=nowhere.csv"], "cannot read the NAMES"),
        (["gallery", "FINETUNE_FROM=stage9"], "stage9.h5 is neither"),
        (["compare", *LABELLED, "STARTS=stage9"], "lists the starts"),
        (["compare", *LABELLED, "STARTS=names"], "needs NAMES"),
        (["compare", *LABELLED, "FRACTION_RECIPES=one"], "one recipe for each"),
        (["stage0", "OUT=a b"], "spaces"),
    ],
)
def test_a_mistake_stops_make_before_any_work(project, words, complaint):
    done = project.make(*words, status=2)
    assert complaint in done.stderr and done.calls == []


def test_the_manual_s_new_stage_joins_the_pipeline(project):
    manual = (Path(__file__).parents[1] / "docs/pipeline.md").read_text()
    (stage,) = re.findall(r"```make\n(.*?)```", manual, re.DOTALL)
    project.write("Makefile", project.read("Makefile").replace("detector := finetune\n", stage))
    done = project.make("finetune", "LABELS=labels.json")
    assert runs(done)[-2:] == ["out/finetune", "out/polished"] and done.stdout.endswith("polished.html\n")


def test_the_fast_student_learns_from_the_fine_tuned_detector(project):
    done = project.make("fast", *LABELLED)
    assert runs(done) == ["out/stage1", "out/finetune", "out/fast"] and done.stdout.endswith("fast.html\n")
    assert call_that_makes(done, "finetune.h5").startswith("relabel out/finetune out/images.txt ")
    assert " out/finetune.h5 --recipe fast " in call_that_makes(done, "fast")
    assert runs(project.make("fast", *LABELLED, "FAST_RECIPE=other")) == ["out/fast"]


def test_stage_2_is_the_paper_s_unless_the_detector_is_the_default(project):
    ours = call_that_makes(project.make("pretrain"), "stage2")
    assert " out/stage0.h5 --init out/stage1 --set augment.stitch=" in ours
    papers = call_that_makes(project.make("pretrain", "RECIPE=vidt-pretrain"), "stage2")
    assert papers.endswith(" out/stage1.h5 --init out/stage1")
