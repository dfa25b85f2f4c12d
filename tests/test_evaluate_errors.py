"""Dense scenes, VOC's rules, thresholds and the split of lost AP."""

import json

import numpy as np
import pytest
from labelled import coco, save
from program import aptdet
from pycocotools import mask as rle
from sklearn.metrics import precision_recall_curve
from test_evaluate import STATS, evaluate, random_case, reference

from aptdet_cli.evaluation import matching, scorecard
from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.box_files import read_boxes

CELLS = [[3 * (n % 20), 3 * (n // 20), 2, 2] for n in range(300)]


def results(*boxes):
    """Each box is a label, a bbox and a score, on the first image."""
    return [{"image_id": 1, "category_id": n + 1, "bbox": bbox, "score": score} for n, bbox, score in boxes]


def test_a_dense_truth_scores_100_against_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MAX_IOU_CELLS", 10_000)
    truth = coco(boxes=[(0, 0, cell) for cell in CELLS])
    card = evaluate(tmp_path, truth, truth)
    assert [card[key] for key in ("AP", "AR", "AP50_VOC07", "best_F1", "max_boxes")] == [1, 1, 1, 1, None]
    assert card["AR100"] == pytest.approx(1 / 3)
    assert evaluate(tmp_path, truth, truth, "--max-boxes", 150)["AR"] == 0.5
    assert evaluate(tmp_path, truth, truth, "--max-boxes", 1000)["AP"] == 1
    path = tmp_path / "truth.json"
    assert score_boxes(read_boxes(path), read_boxes(path))["AP"] == 1
    assert "300 objects" in aptdet("evaluate", path, "--truth", path).stderr


def test_100_objects_are_scored_as_coco_does_unless_more_boxes_are_asked_for(tmp_path):
    truth = coco(boxes=[(0, 0, cell) for cell in CELLS[:100]])
    for entry in truth["annotations"]:
        entry |= {"area": 4, "iscrowd": 0}
    found = results(*((0, cell, n / 200) for n, cell in enumerate(CELLS[:150])))
    card = evaluate(tmp_path, found, truth, "--min-score", 0)
    assert [card[name] for name in STATS] == reference(found, truth)
    assert (card["AR"], card["recall"], card["precision"]) == (0.5, 1, pytest.approx(2 / 3))
    assert evaluate(tmp_path, found, truth, "--max-boxes", 150)["AR"] == 1


@pytest.mark.parametrize(
    ("bbox", "difficult", "expected"),
    [([32, 2, 8, 8], 1, 0.5), ([32, 2, 8, 8], 0, 1), ([30, 0, 30, 38], 1, 1)],
)
def test_a_difficult_box_forgives_only_a_box_that_fits_it(tmp_path, bbox, difficult, expected):
    truth = coco(boxes=[(0, 0, [0, 0, 20, 20]), (0, 0, [30, 0, 30, 40])])
    truth["annotations"][1] |= {"iscrowd": 1, "difficult": difficult}
    card = evaluate(tmp_path, results((0, bbox, 0.9), (0, bbox, 0.8), (0, [0, 0, 20, 20], 0.85)), truth)
    assert card["AP50"] == card["AP50_VOC07"] == expected


def devkit_ap(found, truth):
    """One class, one detection at a time, as the VOC2007 paper describes it."""
    taken, outcomes = set(), []
    for box in sorted(found, key=lambda box: -box["score"]):
        there = [entry for entry in truth if entry["image_id"] == box["image_id"]]
        ious = [rle.iou([box["bbox"]], [entry["bbox"]], [0])[0, 0] for entry in there]
        if max(ious, default=0) < 0.5:
            outcomes.append(False)
        elif not (nearest := there[np.argmax(ious)])["difficult"]:
            outcomes.append(nearest["id"] not in taken)
            taken.add(nearest["id"])
    hits = np.cumsum(outcomes)
    recall, precision = hits / sum(not e["difficult"] for e in truth), hits / np.arange(1, len(hits) + 1)
    return np.mean([precision[recall >= level].max(initial=0) for level in np.arange(0, 1.1, 0.1)])


@pytest.mark.parametrize("seed", range(4))
def test_voc07_ap_follows_the_devkit(tmp_path, seed):
    found, truth = random_case(seed)
    for entry, score in zip(found, np.random.default_rng(seed).random(len(found)), strict=True):
        entry["score"] = score
    for entry in truth["annotations"]:
        entry["difficult"] = entry["iscrowd"]
    for figures in evaluate(tmp_path, found, truth, "--no-masks")["per_class"]:
        sides = [
            [e for e in side if e["category_id"] == figures["id"]] for side in (found, truth["annotations"])
        ]
        assert figures["AP50_VOC07"] == pytest.approx(devkit_ap(*sides))


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_agree_with_scikit_learn(tmp_path, seed):
    random = np.random.default_rng(seed)
    real, labels = random.random(80) < 0.6, np.arange(80) % 2
    scores = (0.3 * real + 0.7 * random.random(80)).round(seed + 1)
    truth = coco(boxes=[(0, int(labels[n]), CELLS[n]) for n in np.flatnonzero(real)])
    found = results(*zip(labels.tolist(), CELLS, scores.tolist(), strict=False))
    card = evaluate(tmp_path, found, truth)
    assert "F1" not in card
    for index, ours in enumerate([labels >= 0, labels == 0, labels == 1]):
        entry = [card, *card["per_class"]][index]
        precision, recall, _ = precision_recall_curve(real[ours], scores[ours])
        assert entry["best_F1"] == pytest.approx((2 * precision * recall / (precision + recall)).max())
        again = evaluate(tmp_path, found, truth, "--min-score", entry["best_min_score"])
        at, kept = [again, *again["per_class"]][index], ours & (scores >= entry["best_min_score"])
        assert (at["F1"], at["AP"]) == (entry["best_F1"], entry["AP"])
        assert (at["precision"], at["recall"]) == (real[kept].mean(), kept[ours & real].mean())


@pytest.mark.parametrize(
    ("second", "error"),
    [
        ([(1, [30, 0, 20, 20], 0.8)], "wrong_class"),
        ([(0, [30, 0, 20, 14], 0.8)], "loose_box"),
        ([(0, [30, 0, 20, 6], 0.8)], "loose_box"),
        ([(0, [0, 0, 20, 20], 0.8), (0, [30, 0, 20, 20], 0.7)], "duplicate"),
        ([(0, [0, 30, 9, 9], 0.8), (0, [30, 0, 20, 20], 0.7)], "background"),
        ([], "missed"),
    ],
)
def test_one_type_of_error_takes_all_the_blame(tmp_path, second, error):
    truth = coco(boxes=[(0, 0, [0, 0, 20, 20]), (0, 0, [30, 0, 20, 20])])
    card = evaluate(tmp_path, results((0, [0, 0, 20, 20], 0.9), *second), truth)
    assert {name: lost for name, lost in card["lost_AP"].items() if lost} == {
        error: pytest.approx(1 - card["AP"])
    }
    assert (card["lost_AP_small"], card["lost_AP_large"]) == (card["lost_AP"], None)


@pytest.mark.parametrize("seed", range(4))
def test_lost_ap_adds_up(tmp_path, seed):
    card = evaluate(tmp_path, *random_case(seed), "--no-masks")
    pairs = [(entry["AP"], entry["lost_AP"]) for entry in (card, *card["per_class"])]
    pairs += [(card[f"AP_{size}"], card[f"lost_AP_{size}"]) for size in ("small", "medium", "large")]
    for ap, lost in pairs:
        assert (ap, lost) == (None, None) or ap + sum(lost.values()) == pytest.approx(1)


def test_chosen_classes_keep_their_figures(tmp_path):
    case = random_case(1)
    whole, chosen = evaluate(tmp_path, *case), evaluate(tmp_path, *case, "--classes", "b")
    assert chosen["per_class"] == whole["per_class"][1:2]
    assert chosen["best_F1"] == whole["per_class"][1]["best_F1"]


def test_the_function_gives_what_the_command_prints(tmp_path):
    found = save(tmp_path / "found.json", coco(boxes=[(0, 0, [10, 8, 20, 13])]))
    truth = save(tmp_path / "truth.json", coco())
    printed = aptdet("evaluate", found, "--truth", truth, "--json", "--min-score", 0.3, "--classes", "cat,2")
    card = scorecard.evaluate(read_boxes(found), read_boxes(truth), min_score=0.3, classes=["cat", 2])
    assert card == json.loads(printed.stdout)
    assert (card["precision"], card["recall"]) == (1, 0.5)


def test_the_table_leads_with_recall_for_pseudo_labels_only(tmp_path):
    truth = save(tmp_path / "truth.json", coco())
    pseudo = save(tmp_path / "pseudo.json", coco() | {"info": {"aptdet": {"clustering": "abc"}}})
    tables = [aptdet("evaluate", found, "--truth", truth).stdout for found in (truth, pseudo)]
    assert [table.splitlines()[2].split()[0] for table in tables] == ["AP", "AR100"]
