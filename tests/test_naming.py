"""`gallery --json`, `name`, and the simulated user."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from program import aptdet
from pseudo_labelled import THINGS, pseudo_labels, saved, tile_of, tiles_in, true_labels
from shapes import TINY_RECIPE

from aptdet_cli.boxes import Classes, Masks, Ragged
from aptdet_cli.boxes.centroids import centroid_similarity, pack_centroids
from aptdet_cli.boxes.rle import encode_mask
from aptdet_cli.data.labels import is_named, read_labels
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.naming import candidates, survey

CATS, TABBY, DOG, BALL = tile_of("cat", "same cat"), tile_of("tabby"), tile_of("dog"), tile_of("ball")
EAR, FLOOR = tile_of("ear"), tile_of("floor")
ALL_CATS = dict.fromkeys(["cat", "same cat", "tabby"], "cat")
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def boxes(tmp_path):
    return pseudo_labels(tmp_path)


@pytest.fixture
def stage(boxes, tmp_path):
    return saved(boxes, tmp_path / "stage.h5")


def name(stage, names, *options, status=0):
    """Returns the labels, if there are any, and the messages."""
    file, output = stage.with_name("names.csv"), stage.with_name("named.h5")
    if isinstance(names, dict):
        names = "".join(f"{tile},{text}\n" for tile, text in {"id": "name", **names}.items()).encode()
    file.write_bytes(names)
    result = aptdet("name", stage, "--names", file, "-o", output, *options, status=status)
    return None if status else read_boxes(output), result.stderr


def in_photo(labels, image=-1, things=THINGS):
    """Thing -> its class, or ? where it is ignored."""
    known = {tuple(box): thing for thing, (box, *_) in things.items()} | {(0, 0, 320, 240): "everything"}
    one = labels.take_images(np.array([image % len(labels.images)]))
    return {
        known[tuple(box)]: "?" if crowd else one.classes.names[label]
        for box, label, crowd in zip(one.xywh.tolist(), one.labels, one.crowd, strict=True)
    }


def test_likes_share_a_tile_and_new_whole_things_come_first(stage):
    order = [tile["id"] for tile in tiles_in(stage)]
    assert order[:2] == [CATS, DOG]
    assert order.index(BALL) < order.index(TABBY)  # which scores higher, but is one more cat
    assert set(order[4:]) == {EAR, FLOOR}
    assert [tile["id"] for tile in tiles_in(stage, "--tiles", 2)] == order[:2]


def test_crops_span_a_tiles_scores_in_different_photos(tmp_path):
    tiles = tiles_in(saved(pseudo_labels(tmp_path, 32), tmp_path / "stage.json"))
    assert tiles[1]["crops"] == [
        {"file_name": f"{number:02}.png", "bbox": THINGS["dog"][0]} for number in range(0, 32, 4)
    ]
    assert all(len({crop["file_name"] for crop in tile["crops"]}) == 8 for tile in tiles)


@pytest.mark.parametrize("factor", [1 / 64, 8])
def test_the_scale_of_the_scores_changes_nothing(boxes, stage, factor):
    scaled = saved(replace(boxes, scores=boxes.scores * factor), stage.with_name("scaled.h5"))
    assert tiles_in(scaled) == tiles_in(stage)
    assert in_photo(name(scaled, {DOG: "dog"})[0]) == in_photo(name(stage, {DOG: "dog"})[0])


def test_a_sample_of_the_photos_makes_the_tiles_but_all_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MOST_IMAGES", 8)
    stage = saved(pseudo_labels(tmp_path, 24), tmp_path / "stage.h5")
    assert {int(crop["file_name"][:2]) % 3 for tile in tiles_in(stage) for crop in tile["crops"]} == {0}
    assert len(name(stage, {DOG: "dog"})[0].images) == 24


def test_names_spread_and_the_unseen_is_ignored(stage):
    labels, _ = name(stage, {CATS: "cat"})
    assert in_photo(labels) == ALL_CATS | {"dog": "?", "ball": "?"}


def test_what_was_passed_over_is_background(stage):
    assert in_photo(name(stage, {CATS: "", BALL: "ball"})[0]) == {"ball": "ball", "ear": "?"}


def test_marks(stage):
    labels, _ = name(stage, {CATS: "cat", DOG: "?", BALL: "'-", TABBY: "-"})
    assert labels.classes.names == ("cat",)
    assert in_photo(labels) == {"cat": "cat", "same cat": "cat", "dog": "?"}


def test_a_part_is_dropped_under_its_wholes_name_and_kept_under_another(stage):
    assert "ear" not in in_photo(name(stage, {CATS: "cat", EAR: "cat"})[0])
    assert in_photo(name(stage, {CATS: "cat", EAR: "ear"})[0])["ear"] == "ear"


def test_no_name_spreads_between_two_names_or_to_what_was_passed_over(tmp_path):
    directions = [{0: 1}, {1: 1}, {0: 1, 1: 1}, {0: 1, 2: 0.9}, {9: 1}]
    things = {n: ([10 + 50 * n, 10, 40, 40], 0.8 - n / 100, way) for n, way in enumerate(directions)}
    things[4] = (things[4][0], 0.4, directions[4])  # the last tile
    stage = saved(pseudo_labels(tmp_path, things=things), tmp_path / "stage.h5")
    names = {"c01234567_1": "cat", "c01234567_2": "dog"}
    assert in_photo(name(stage, names)[0], things=things) == {0: "cat", 1: "dog", 2: "?", 3: "cat", 4: "?"}
    assert in_photo(name(stage, names | {"c01234567_5": "ball"})[0], things=things)[3] == "?"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffid,name\r\n{0},Dog\r\n{1},dog \r\n,\r\n",
        'sep=;\nID;Name;note\n"{0}";"Dog";a, b\n{1}; DOG;\n',
        "name\tid\rDog\t{0}\rdog\t{1}\r",
        "id,name\n{0},Dog\n\ufeffid,name\n{0},Dog\n{1},dog",
    ],
)
def test_a_names_file_as_a_spreadsheet_saves_it(stage, text):
    labels, _ = name(stage, text.format(DOG, BALL).encode())
    assert in_photo(labels) == {"dog": "Dog", "ball": "Dog", "ear": "?"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"cffffffff_4": "dog"}, "another clustering"),
        ({"4": "dog"}, "no tile's id"),
        ({DOG + "000": "dog"}, "no pseudo-class"),
        ({CATS: "cat", tile_of("cat"): "dog"}, "lines 2 and 3"),
        ({DOG: "", BALL: "?"}, "names no tile"),
        ({DOG: "dog, small"}, "in quotes"),
        ({tile_of("smudge"): "smudge"}, "no sure boxes"),
        (f"{DOG},dog\n".encode(), "no header"),
        (f"id,name\n{DOG},café\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_bad_names_are_refused(stage, content, cause):
    _, message = name(stage, content, status=1)
    assert cause in message.splitlines()[-1]
    assert not stage.with_name("named.h5").exists()


def test_real_classes_have_no_gallery(boxes, tmp_path):
    labels = true_labels(boxes, tmp_path / "labels.json", ALL_CATS)
    assert "no pseudo-classes" in aptdet("gallery", labels, "--json", status=1).stderr


def test_the_result_is_real_labels(stage):
    name(stage, {DOG: "dog"})
    labels = read_labels(stage.with_name("named.h5"), None, False)
    assert labels.classes == Classes((1,), ("dog",))
    assert labels.scores is None and "pseudo_labels" not in labels.origin
    aptdet("subset", stage.with_name("named.h5"), "--fraction", 0.5, "-o", stage.with_name("half.h5"))
    assert is_named(labels).all() and is_named(read_boxes(stage.with_name("half.h5"))).all()


def test_labelled_photos_keep_their_own_boxes_and_spelling(boxes, stage):
    truth = true_labels(boxes, stage.with_name("labels.json"), ALL_CATS | {"dog": "dog"})
    labels, _ = name(stage, {CATS: "CAT", DOG: "dog"}, "--labels", truth)
    assert labels.classes == read_boxes(truth).classes
    assert sorted(labels.images.names) == boxes.images.names.tolist()
    assert labels.origin["labelled images"] == ["00.png", "01.png", "02.png", "03.png"]
    assert in_photo(labels, 0) == ALL_CATS | {"dog": "dog"}
    assert in_photo(labels) == ALL_CATS | {"dog": "dog", "ball": "?"}


def test_a_labelled_class_without_a_name_is_never_background(boxes, stage):
    truth = true_labels(boxes, stage.with_name("labels.json"), {"dog": "dog", "smudge": "fly"})
    labels, _ = name(stage, {DOG: "dog"}, "--labels", truth)
    assert in_photo(labels) == {"dog": "dog", "everything": "?"}


def test_a_name_without_labels_is_no_background_in_labelled_photos(boxes, stage):
    mask = encode_mask(np.ones((3, 4), bool))
    boxes = replace(boxes, masks=Masks(Ragged.of([mask] * len(boxes)), np.tile([4, 3], (len(boxes), 1))))
    truth = true_labels(boxes, stage.with_name("labels.h5"), {"dog": "dog"})
    labels, messages = name(saved(boxes, stage), {DOG: "dog", BALL: "ball"}, "--labels", truth)
    assert in_photo(labels, 0) == {"dog": "dog", "ball": "?"}
    assert in_photo(labels) == {"dog": "dog", "ball": "ball", "ear": "?"}
    assert [labels.masks.runs[row] for row in range(3)] == [mask, b"", mask]
    assert "no 'ball'" in messages


@pytest.mark.parametrize("names", [{DOG: "cat"}, {BALL: "dog"}])
def test_names_that_the_labels_contradict_leave_the_labels_alone(boxes, stage, names):
    truth = true_labels(boxes, stage.with_name("labels.json"), ALL_CATS | {"dog": "dog"}, photos=8)
    labels, messages = name(stage, names, "--labels", truth)
    assert labels.images.names.tolist() == read_boxes(truth).images.names.tolist()
    assert np.array_equal(labels.xywh, read_boxes(truth).xywh)
    assert "left out" in messages


def test_labels_on_copies_and_photos_that_have_moved(boxes, stage, tmp_path):
    (tmp_path / "tool").mkdir()
    truth = true_labels(pseudo_labels(tmp_path / "tool", 4), tmp_path / "labels.json", {"dog": "dog"})
    (tmp_path / "photos").rename(tmp_path / "moved")
    labels, _ = name(stage, {DOG: "dog"}, "--labels", truth, "--images", tmp_path / "moved")
    assert labels.origin["labelled images"] == [f"tool/photos/0{number}.png" for number in range(4)]
    assert labels.images.names[4:].tolist() == [f"moved/{number:02}.png" for number in range(4, 12)]


@pytest.mark.parametrize("file", ["0.1.0/stage0.json", "0.2.0/stage0.h5"])
def test_boxes_of_earlier_releases_can_be_named(file, tmp_path):
    stage = saved(read_boxes(STORED / file), tmp_path / "stage.h5")
    tile = tiles_in(stage)[0]
    labels, _ = name(stage, {tile["id"]: "thing"})
    assert tile["crops"][0]["bbox"] in labels.xywh[~labels.crowd].tolist()


def test_packed_centroids_keep_their_cosines():
    rng = np.random.default_rng(0)
    centroids = rng.normal(size=(200, 30)) @ rng.normal(size=(30, 384)) + 5
    units = (centred := centroids - centroids.mean(axis=0)) / np.linalg.norm(centred, axis=1, keepdims=True)
    classes = Classes(tuple(range(200)), ("",) * 200, "x", pack_centroids(centroids))
    assert np.abs(centroid_similarity(classes) - units @ units.T).max() < 0.01


def test_centroids_go_through_train_and_relabel(boxes, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    stage, run = saved(boxes.take_images(np.arange(2)), tmp_path / "stage.json"), tmp_path / "run"
    aptdet("train", stage, "--recipe", tmp_path / "tiny.toml", "--steps", 1, "-o", run)
    aptdet("relabel", run, stage, "-o", tmp_path / "next.h5")
    assert read_boxes(tmp_path / "next.h5").classes.centroids == boxes.classes.centroids


def test_nms_agrees_with_torchvision():
    import torch
    from torchvision.ops import box_convert, nms

    for seed in range(10):
        xywh = np.random.default_rng(seed).uniform(5, 40, (60, 4))
        theirs = nms(box_convert(torch.tensor(xywh), "xywh", "xyxy"), -torch.arange(60.0).double(), 0.4)
        assert (
            np.flatnonzero(candidates.survivors(candidates.iou(xywh, xywh) > 0.4)).tolist() == theirs.tolist()
        )


def test_the_simulated_user(boxes, stage, tmp_path):
    truth = true_labels(boxes, tmp_path / "truth.json", ALL_CATS | {"dog": "dog"}, photos=12)
    tiles = tiles_in(stage)
    for tile, spoilt in ((tiles[0], 4), (tiles[1], 5)):
        for crop in tile["crops"][:spoilt]:
            crop["bbox"][2] *= 2.1
    (tmp_path / "gallery.json").write_text(json.dumps(tiles))
    script = [sys.executable, Path(__file__).parents[1] / "benchmarks/naming.py", "gallery.json", truth]
    for options, expected in [
        ([], [f"{CATS},cat", f"{TABBY},cat"]),
        (["--tiles", "2", "--wrong", "1"], [f"{CATS},dog"]),
    ]:
        result = subprocess.run([*script, *options], cwd=tmp_path, capture_output=True, text=True, check=True)
        assert result.stdout.splitlines() == ["id,name", *expected]


def test_boxes_that_all_score_nothing_are_refused(boxes, stage):
    saved(replace(boxes, scores=boxes.scores * 0), stage)
    assert "score over 0" in aptdet("gallery", stage, "--json", status=1).stderr
