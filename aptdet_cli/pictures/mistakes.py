"""The report's part on what a detector gets wrong."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.evaluation.diagnosis import Diagnosis, Suspect, diagnose
from aptdet_cli.evaluation.metrics import RECALL_LEVELS
from aptdet_cli.evaluation.scorecard import Scoring
from aptdet_cli.evaluation.thresholds import Curve, class_curves, pooled_curve
from aptdet_cli.files.images import BrokenImage
from aptdet_cli.pictures import drawing
from aptdet_cli.pictures.charts import Chart, line_chart
from aptdet_cli.pictures.colours import class_palette, css
from aptdet_cli.pictures.overlays import data_uri, overlay, photos

MAX_CURVES, MAX_MATRIX_CLASSES, MAX_WORST, MAX_SUSPECTS = 12, 20, 9, 18
OUTCOME_COLOURS = {"hit": (0, 208, 132), "false": (255, 48, 160), "missed": (255, 200, 0)}
CONTEXT_SIDE = 240
SOURCE_SIDE = 2048


def mistakes(scoring: Scoring, card: dict[str, Any], located: ImageSet, min_score: float) -> dict[str, Any]:
    """`located` are the found boxes' images, which unlike the truth's have been looked for."""
    diagnosis = diagnose(scoring, min_score)
    images = located.take(pair_images(scoring.truth.images, located))
    found, truth = (replace(boxes, images=images, masks=None) for boxes in (scoring.found, scoring.truth))
    matrix = _confusion_matrix(diagnosis, truth)
    return {
        "min_score": min_score,
        "at": pooled_curve(scoring.matches, scoring.chosen).at(min_score),
        "charts": _curves(scoring, card),
        "matrix": matrix,
        "colours": {outcome: css(colour) for outcome, colour in OUTCOME_COLOURS.items()},
        "worst": _worst_photos(diagnosis, found, truth),
        "suspects": [_suspect(suspect, found, truth) for suspect in diagnosis.suspects[:MAX_SUSPECTS]],
        "suspect_count": len(diagnosis.suspects),
        "step": _next_step(card, diagnosis, truth),
    }


def _curves(scoring: Scoring, card: dict[str, Any]) -> list[Chart]:
    palette, matches = class_palette([scoring.truth]), scoring.matches
    named = [
        (entry["name"], css(palette[entry["name"]]), curve)
        for entry, curve in zip(card["per_class"], class_curves(matches), strict=True)
    ]
    named = sorted(named, key=lambda entry: -entry[2].num_true)[:MAX_CURVES]
    named += [("all classes", "#7d8590", pooled_curve(matches, scoring.chosen))] * (len(named) > 1)
    colours, scores = [colour for _, colour, _ in named], np.linspace(0, 1, 101)
    precision = [(name, 100 * RECALL_LEVELS, 100 * _precision_by_recall(curve)) for name, _, curve in named]
    f1 = [(name, scores, np.array([100 * curve.at(s)["F1"] for s in scores])) for name, _, curve in named]
    return [
        line_chart("Precision and recall", precision, "recall", "precision", colours=colours),
        line_chart("F1 by threshold", f1, "--min-score", "F1", colours=colours),
    ]


def _precision_by_recall(curve: Curve) -> np.ndarray:
    envelope = np.maximum.accumulate((curve.hits / curve.kept)[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(curve.hits / curve.num_true, RECALL_LEVELS)]


def _confusion_matrix(diagnosis: Diagnosis, truth: Boxes) -> dict[str, Any]:
    """The commonest classes, the others together, and none. Rows are true, and columns found."""
    none = len(truth.classes)
    counts = np.bincount(diagnosis.confusions.ravel(), minlength=none + 1)[:none]
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    names = [truth.classes.names[label] for label in order[:MAX_MATRIX_CLASSES]]
    names += ["other classes"] * (len(order) > MAX_MATRIX_CLASSES)
    places = np.full(none + 1, len(names))
    places[order] = np.arange(len(order)).clip(max=MAX_MATRIX_CLASSES)
    cells = np.zeros((len(names) + 1,) * 2, int)
    np.add.at(cells, tuple(places[diagnosis.confusions].T), 1)
    return {"names": names, "cells": cells.tolist()}


def _worst_photos(diagnosis: Diagnosis, found: Boxes, truth: Boxes) -> list[dict[str, Any]]:
    outcomes = {
        "hit": found.keep(diagnosis.hit),
        "false": found.keep(diagnosis.false),
        "missed": truth.keep(diagnosis.missed),
    }
    errors = np.diff(outcomes["false"].offsets + outcomes["missed"].offsets)
    chosen = np.argsort(-errors, kind="stable")[: min(MAX_WORST, np.count_nonzero(errors))]
    worst = []
    for number, photo in photos(found.images, chosen):
        views = {outcome: boxes.take_images(chosen[[number]]) for outcome, boxes in outcomes.items()}
        layers = {
            outcome: overlay(view, [OUTCOME_COLOURS[outcome]] * len(view), photo["size"])
            for outcome, view in views.items()
        }
        worst.append(photo | {"layers": layers, "counts": {key: len(view) for key, view in views.items()}})
    return worst


def _suspect(suspect: Suspect, found: Boxes, truth: Boxes) -> dict[str, Any]:
    boxes, row = (truth, suspect.true_row) if suspect.found_row < 0 else (found, suspect.found_row)
    image = int(np.searchsorted(boxes.offsets, row, side="right")) - 1
    try:
        uri = data_uri(_in_context(boxes.xywh[row], suspect, image, found, truth))
    except BrokenImage:
        uri = None
    return {
        "reason": suspect.reason,
        "name": found.images.names[image],
        "place": boxes.xywh[row, :2].round().astype(int).tolist(),
        "found": suspect.found_row >= 0 and drawing.caption(found, suspect.found_row),
        "labelled": suspect.true_row >= 0 and drawing.caption(truth, suspect.true_row),
        "uri": uri,
    }


def _in_context(xywh: np.ndarray, suspect: Suspect, image: int, found: Boxes, truth: Boxes) -> Image.Image:
    """A square around the box, with the labels there and the detection."""
    picture = drawing.load_picture(found.images.path(image), SOURCE_SIDE)
    size = found.images.sizes[image]
    sides = np.minimum(max(2 * xywh[2:].max(), size.max() / 12), size)
    start = np.clip(xywh[:2] + xywh[2:] / 2 - sides / 2, 0, size - sides)
    zoom = CONTEXT_SIDE / sides.max()
    window = np.minimum(np.hstack([start, start + sides]) / np.tile(size, 2), 1) * np.tile(picture.size, 2)
    crop = picture.resize((sides * zoom).round().clip(1).astype(int).tolist(), box=tuple(window))
    detection = found.xywh[[suspect.found_row] * (suspect.found_row >= 0)]
    for shapes, outcome in ((truth.xywh[truth.rows(image)], "missed"), (detection, "false")):
        frames = (np.hstack([shapes[:, :2], shapes[:, :2] + shapes[:, 2:]]) - np.tile(start, 2)) * zoom
        drawing.draw_frames(crop, frames.round().tolist(), [OUTCOME_COLOURS[outcome]] * len(frames), width=2)
    return crop


def _next_step(card: dict[str, Any], diagnosis: Diagnosis, truth: Boxes) -> dict[str, Any]:
    """The type of error that costs most, the class that loses most to it, and what that is confused with."""
    error = max(card["lost_AP"], key=card["lost_AP"].get)
    entry = max(card["per_class"], key=lambda entry: entry["lost_AP"][error])
    if error == "loose_box":  # a class loses most to these when it is found best, so take the weakest
        entry = min(card["per_class"], key=lambda entry: entry["AP"])
    label, pairs = truth.classes.ids.index(entry["id"]), diagnosis.confusions
    others = pairs[(pairs == label).sum(axis=1) == 1]
    others = others[(others != label) & (others < len(truth.classes))]
    return {
        "error": error,
        "lost": card["lost_AP"][error],
        "class": entry,
        "only_class": len(card["per_class"]) == 1,
        "other": truth.classes.names[np.bincount(others).argmax()] if len(others) else None,
    }
