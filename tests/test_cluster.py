import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from generated_tables import GROUPS, proposals_of, save_proposals
from program import aptdet, shell
from pycocotools.coco import COCO

from aptdet_cli.discovery import pseudo_classes
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.proposals import write_proposals
from aptdet_cli.formats.hdf5.records import Header


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pseudo_classes, "BATCH_ROWS", 100)  # so that small inputs are sampled and batched
    monkeypatch.setattr(pseudo_classes, "SAMPLE_PER_CLASS", 20)


def cluster(*arguments):
    aptdet("cluster", *arguments, "-o", "out.h5")
    return read_boxes(Path("out.h5"))


def shards(count, prefix="shard", **settings):
    return [save_proposals(Path(f"{prefix}{i}.h5"), shard=(i, count), **settings) for i in range(count)]


def is_pure(boxes):
    """Whether no class mixes two of the generated groups, which a box's x gives away."""
    return len(set(zip(boxes.labels, boxes.xywh[:, 0], strict=True))) == len(set(boxes.labels))


def test_classes_follow_direction_and_the_rest_is_kept():
    proposals = read_boxes(save_proposals(Path("in.h5")))
    boxes = cluster("in.h5", "-k", 3 * GROUPS)
    assert is_pure(boxes) and len(boxes.classes) == 3 * GROUPS
    for name in ("offsets", "xywh", "scores"):
        np.testing.assert_equal(getattr(boxes, name), getattr(proposals, name))
    np.testing.assert_equal(vars(boxes.masks.runs), vars(proposals.masks.runs))
    assert len(boxes.origin["skipped"]) == 4


def test_the_default_count_is_lowered_and_said():
    done = aptdet("cluster", save_proposals(Path("in.h5")), "-o", "out.json")
    assert "444 proposals cannot fill 2048 classes: lowered to 4" in done.stderr
    coco = COCO("out.json")
    assert (len(coco.cats), len(coco.anns)) == (4, 444)


def test_one_class_and_too_many():
    assert not cluster(save_proposals(Path("in.h5")), "-k", 1).labels.any()
    assert "cannot fill 445 classes" in aptdet("cluster", "in.h5", "-k", 445, status=1).stderr
    assert "no proposals" in aptdet("cluster", save_proposals(Path("none.h5"), count=0), status=1).stderr


def test_max_boxes_keeps_the_best_with_their_own_descriptors():
    proposals = read_boxes(save_proposals(Path("in.h5")))
    boxes = cluster("in.h5", "-k", 3 * GROUPS, "--max-boxes", 3)
    assert is_pure(boxes)
    for image in range(len(boxes.images)):
        assert sorted(boxes.scores[boxes.rows(image)]) == sorted(proposals.scores[proposals.rows(image)])[-3:]


def test_the_identity_follows_the_clustering():
    save_proposals(Path("in.h5"))
    first, again, other = (cluster("in.h5", "--seed", seed).classes.clustering for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(("images", "count"), [(80, 1), (80, 7), (3, 6)])
@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_shards_in_any_order_give_the_unsharded_bytes(images, count, suffix):
    aptdet("cluster", save_proposals(Path("in.h5"), images), "-k", 5, "-o", f"whole{suffix}")
    parts = [save_proposals(Path(f"{i}.h5"), images, (i, count)) for i in range(count)]
    np.random.default_rng(0).shuffle(parts)
    aptdet("cluster", *parts, "-k", 5, "-o", f"joined{suffix}")
    assert Path(f"joined{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"shard": (1, 3)}, "repeats shard 1/3"),
        ({"shard": (0, 4)}, "one of 4 shards"),
        ({"shard": (0, 3), "first": 2}, "another list of images"),
        ({"shard": (0, 3), "encoder": "huge"}, "encoder (huge against tiny)"),
        ({"shard": (0, 3), "root": "/other"}, "is a shard of /other"),
        ({}, "is not a shard"),
    ],
)
def test_an_odd_shard_is_refused_by_name(odd, cause):
    _, one, two = shards(3)
    error = aptdet("cluster", one, save_proposals(Path("odd.h5"), **odd), two, status=1).stderr
    assert error.startswith("aptdet cluster: odd.h5: ") and cause in error


def test_missing_shards_are_named():
    assert "shards 1/4, 3/4 are missing" in aptdet("cluster", *shards(4)[::2], status=1).stderr


def test_separate_files_of_one_encoder_join():
    a, b = (save_proposals(Path(f"{name}.h5"), 10, root=f"/photos/{name}") for name in "ab")
    boxes = cluster(a, b, "-k", 3 * GROUPS)
    assert is_pure(boxes) and boxes.images.ids.tolist() == list(range(1, 21))
    assert [str(boxes.images.path(i)) for i in (0, 10)] == ["/photos/a/0001.jpg", "/photos/b/0001.jpg"]
    assert "give each image once" in aptdet("cluster", a, a, status=1).stderr
    other = save_proposals(Path("c.h5"), encoder="huge")
    assert "c.h5: differs from a.h5 in its encoder" in aptdet("cluster", a, other, status=1).stderr
    assert "differ in width" in aptdet("cluster", a, save_proposals(other, width=8), status=1).stderr


def save_constant(value):
    record = proposals_of("a.jpg", 12)
    write_proposals(
        [replace(record, descriptors=np.full((12, 4), value))], Header(None, {}, 1), Path("in.h5")
    )
    return "in.h5"


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_descriptors_that_are_not_finite_are_refused(value):
    assert "in.h5: has descriptors that are not" in aptdet("cluster", save_constant(value), status=1).stderr


def test_blank_descriptors_leave_classes_empty():
    done = aptdet("cluster", save_constant(0), "-k", 3)
    assert "2 of the 3 classes are empty" in done.stderr and len(json.loads(done.stdout)["annotations"]) == 12


def test_torch_is_not_imported(tmp_path):
    done = shell(
        f"{sys.executable} -X importtime -m aptdet_cli cluster {save_proposals(Path('in.h5'))}", tmp_path
    )
    assert done.returncode == 0 and "faiss" in done.stderr and "torch" not in done.stderr
