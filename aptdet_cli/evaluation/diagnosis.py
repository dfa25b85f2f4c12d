"""What a detector gets right and wrong at one score threshold, and which labels it casts doubt on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aptdet_cli.evaluation.error_types import BACKGROUND, LOOSE_BOX, WRONG_CLASS, classify_errors
from aptdet_cli.evaluation.matching import best_in_group, overlapping_pairs, ranked
from aptdet_cli.evaluation.scorecard import Scoring

TWICE_IOU = 0.9
SUSPICIONS = {BACKGROUND: "no label", WRONG_CLASS: "wrong class", LOOSE_BOX: "misplaced"}


class Suspect(NamedTuple):
    """A likely mistake in the labels."""

    reason: str
    found_row: int  # or -1
    true_row: int  # or -1


@dataclass(frozen=True)
class Diagnosis:
    """At IoU 0.5, for B found boxes, G true boxes and K classes."""

    hit: np.ndarray  # [B] bool
    false: np.ndarray  # [B] bool
    missed: np.ndarray  # [G] bool
    confusions: np.ndarray  # [N, 2] the true and the found label of each case; K stands for none
    suspects: list[Suspect]  # the likeliest first


def diagnose(scoring: Scoring, min_score: float) -> Diagnosis:
    found, truth, matches = scoring.found, scoring.truth, scoring.matches
    errors, kept = classify_errors(found, truth, matches), matches.scores >= min_score
    hits, false = (np.flatnonzero(kept & column[:, 0, 0]) for column in (matches.hit, matches.false))
    missed = matches.counted[:, 0].copy()
    missed[matches.partners[hits]] = False

    aimed = false[np.isin(errors.targets[false], np.flatnonzero(missed))]
    aimed = aimed[best_in_group(errors.targets[aimed], matches.scores[aimed])]  # one for each missed object
    misnamed = aimed[errors.of_found[aimed] == WRONG_CLASS]
    true_labels = np.full(len(kept), none := len(truth.classes))
    true_labels[hits], true_labels[misnamed] = matches.labels[hits], truth.labels[errors.targets[misnamed]]
    unfound = truth.labels[np.setdiff1d(np.flatnonzero(missed), errors.targets[misnamed])]
    confusions = np.vstack(
        [
            np.column_stack([true_labels, matches.labels])[np.concatenate([hits, false])],
            np.column_stack([unfound, np.full(len(unfound), none)]),
        ]
    )

    # A false box that is surer than most hits is as likely a mistake of the labels as of the detector.
    doubts = np.concatenate([aimed, false[errors.of_found[false] == BACKGROUND]])
    doubts = doubts[matches.scores[doubts] >= (np.median(matches.scores[hits]) if len(hits) else np.inf)]
    # A misplaced box is mostly the detector's, so those come last.
    doubts = doubts[np.lexsort((-matches.scores[doubts], errors.of_found[doubts] == LOOSE_BOX))]
    suspects = _labelled_twice(scoring) + [
        Suspect(SUSPICIONS[errors.of_found[n]], int(matches.rows[n]), int(errors.targets[n]))
        for n in doubts
        if errors.of_found[n] in SUSPICIONS
    ]
    rows = np.arange(len(found))
    return Diagnosis(
        np.isin(rows, matches.rows[hits]), np.isin(rows, matches.rows[false]), missed, confusions, suspects
    )


def _labelled_twice(scoring: Scoring) -> list[Suspect]:
    objects = scoring.truth.class_agnostic()
    rows, _ = ranked(objects, objects.image_of_rows())
    positions, others, _ = overlapping_pairs(objects, objects, rows, TWICE_IOU)
    counted = scoring.matches.counted[:, 0]
    again = rows[positions][(rows[positions] > others) & counted[rows[positions]] & counted[others]]
    return [Suspect("labelled twice", -1, row) for row in np.unique(again).tolist()]
