"""What submit.sh queues. Here `sbatch` runs each job at once; test_slurm.py has the real one."""

import re

import pytest
from stub_project import new_project

PRETRAINING = ["propose", "cluster", "stage1", "relabel", "join", "stage2"]
SLURM = {
    "scontrol": 'echo "MaxArraySize            = 3"',
    "squeue": "",
    "scancel": 'echo "$*" >cancelled',
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "sbatch": """
        echo "$*" >>queue && [[ $* != *${REFUSE-nothing}* ]] || exit 1
        [[ $* =~ --array=([0-9,]+) ]]
        for task in $(tr , ' ' <<<"${BASH_REMATCH[1]-0}"); do
          [[ ${HOLD-} ]] || SLURM_ARRAY_TASK_ID=$task "${@: -3}" >&2 || exit
        done
        wc -l <queue""",
}


@pytest.fixture
def project(tmp_path):
    project = new_project(tmp_path / "my project")
    for name, script in SLURM.items():
        project.write(f"bin/{name}", f"#!/usr/bin/env bash\n{script}\n")
        (project.folder / "bin" / name).chmod(0o755)
    return project


def submit(project, settings="", base="slurm/settings.sh", **options):
    """Returns the finished process. Its `jobs` are the arguments of each sbatch, and `names` their names."""
    project.write("mine.sh", f"source {base}\nIMAGES=photos\n{settings}\n")
    project.write("queue", "")
    done = project.run("bash", "slurm/submit.sh", "mine.sh", **options)
    done.jobs, done.names = project.read("queue").splitlines(), done.stdout.split()[1::2]
    return done


def test_the_chain_runs_the_commands_of_make(project):
    settings = """LABELS=labels.json VAL=val.json OUT=out CLUSTER=(-k 3 --odd 'a $b;') FINETUNE_FROM=stage2"""
    queued = submit(project, settings)
    assert queued.names == [*PRETRAINING, "finetune", "predict", "show"]
    assert "cluster out/proposals/0-of-1.h5 --seed 0 -k 3 --odd a $b; -o out/stage0.h5" in queued.calls
    words = (
        "finetune",
        "LABELS=labels.json",
        "VAL=val.json",
        r"CLUSTER=-k 3 --odd a\ \$$b\;",
        "FINETUNE_FROM=stage2",
    )
    assert project.make(*words).commands == ["evaluate"]
    local = project.make("-B", *words)
    assert [c for c in local.calls if c.startswith("train")] == [
        c for c in queued.calls if c.startswith("train")
    ]


def test_replaced_images_redo_the_chain_and_a_copy_does_not(project):
    submit(project)
    assert "nothing is missing" in submit(project.copied("copy")).stderr
    project.write("photos/5.jpg", "added")
    done = submit(project)
    assert done.jobs == [] and "new images are left out" in done.stderr
    project.write("photos/3.jpg", "replaced")
    assert submit(project).names == PRETRAINING
    kept = {path.name for path in project.folder.glob("out-slurm/outdated-*/*")}
    assert kept >= {"proposals", "stage1", "relabelled", "stage2"}
    (project.folder / "out-slurm/images.txt").unlink()
    assert submit(project, HOLD="yes").jobs and "5.jpg" in project.read("out-slurm/images.txt")


def test_arrays_are_throttled_and_fit_max_array_size(project):
    done = submit(project, "SHARDS=5 THROTTLE=2 TARGETS=stage0")
    assert [re.search(r"--array=(\S+)", job)[1] for job in done.jobs[:2]] == ["0,1,2%2", "0,1%2"]
    assert "afterok:1 " in done.jobs[1] and "afterok:2 " in done.jobs[2]
    shards = project.folder / "out-slurm/proposals"
    assert [f"--shard {index}/5" in (shards / f"{index}-of-5.h5").read_text() for index in range(5)] == [
        True
    ] * 5
    (shards / "4-of-5.h5").unlink()
    assert submit(project, "SHARDS=5 TARGETS=stage0").jobs == []
    done = submit(project, "SHARDS=5 THROTTLE= TARGETS=stage0 CLUSTER=(-k 2)")
    assert done.names == ["propose", "cluster"] and "--array=1 " in done.jobs[0]


def test_resources_suit_each_job(project):
    counter = '[ "$APTDET_PLAN" ] && exec /usr/bin/wc "$@"; [ -f /dev/stdin ] && exec /usr/bin/wc "$@"'
    project.write("bin/wc", f"#!/bin/sh\n{counter}; cat >/dev/null; echo 1281167\n")  # ImageNet's count
    (project.folder / "bin/wc").chmod(0o755)
    done = submit(project, "LABELS=labels.json GPUS=8 NODES=2 SHARDS=1 CPU_PARTITION=cpu", HOLD="yes")
    jobs = dict(zip(done.names, done.jobs, strict=True))
    assert "--gres=gpu:8" in jobs["stage1"] and "--nodes=2" in jobs["stage1"]
    assert "--gres=gpu:1" in jobs["finetune"] and "--nodes=2" not in jobs["finetune"]
    assert "--gres" not in jobs["cluster"] and "--partition=cpu" in jobs["cluster"]
    assert "--mem=58G" in jobs["cluster"] and "--mem=16G" in jobs["propose"]
    assert "--mem=170G" in jobs["stage1"]


@pytest.mark.parametrize("failing", ["--weights lost.pth", "--encoder quick-gpu --weights hub"])
def test_weights_are_tried_before_anything_is_queued(project, failing):
    done = submit(project, "FEATURIZE=(--weights lost.pth)", FAIL=failing, status=1)
    assert done.jobs == [] and "nothing is queued" in done.stderr


def test_the_student_s_weights_are_tried_too(project):
    done = submit(project, "TARGETS=fast LABELS=labels.json", FAIL="--encoder fast", status=1)
    assert done.jobs == [] and "fast: its backbone cannot be loaded" in done.stderr


def test_a_refused_job_cancels_those_before_it(project):
    assert "refused the stage1 job" in submit(project, HOLD="yes", REFUSE="name=stage1", status=1).stderr
    assert project.read("cancelled").split() == ["1", "2"]


def test_names_in_the_chain(project):
    assert submit(project, "TARGETS=gallery OUT='out 1'").names[-2:] == ["gallery", "gallery"]
    assert "clustered afresh" in submit(project, "NAMES=names.csv OUT='out 1' SEED=1", status=2).stderr
    assert submit(project, "NAMES=names.csv OUT='out 1'").names[-4:] == [
        "name",
        "finetune",
        "predict",
        "show",
    ]


def test_table_5_is_one_submission(project):
    done = submit(project, "LABELS=labels.json VAL=val.json", base="slurm/table5.sh", HOLD="yes")
    assert (
        sum(name.startswith("compare-") for name in done.names) == 4 * 5 * 2 == done.names.count("evaluate")
    )
    assert done.names[-1] == "tabulate" and re.search(r"afterok(:\d+){40} ", done.jobs[-1])
    baseline = done.names.index("compare-0.1-seed4-none")
    assert "--dependency" not in done.jobs[baseline]
    command = project.read(re.search(r"table5/\.slurm/plan/\S+", done.jobs[baseline])[0])
    assert (
        "--recipe 'deformable-detr-coco-10pct' --model-of 'deformable-detr-pretrain-coco' --seed 4" in command
    )
