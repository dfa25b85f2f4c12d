"""Precision, recall and F1 at IoU 0.5, for every score threshold."""

import math
from dataclasses import dataclass

import numpy as np

from aptdet_cli.evaluation.matching import Matches


@dataclass(frozen=True)
class Curve:
    """A precision-recall curve, with a point for each of S distinct scores."""

    scores: np.ndarray  # [S] falling
    hits: np.ndarray  # [S] true positives that score this or more
    kept: np.ndarray  # [S] those, and the false positives
    num_true: int

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.hits / (self.kept + self.num_true)

    def at(self, min_score: float) -> dict[str, float]:
        points = np.count_nonzero(self.scores >= min_score)
        hits, kept = (int(counts[points - 1]) if points else 0 for counts in (self.hits, self.kept))
        return {
            "precision": hits / max(kept, 1),
            "recall": hits / self.num_true,
            "F1": 2 * hits / (kept + self.num_true),
        }

    def best_min_score(self) -> float | None:
        """The threshold of the best F1, in as few digits as keep the same boxes. None without a hit."""
        if not self.hits.any():
            return None
        best = int(self.f1.argmax())
        score, below = float(self.scores[best]), self.scores[best + 1 :].max(initial=-np.inf)
        shortened = (math.floor(round(score * 10**digits, 6)) / 10**digits for digits in range(2, 7))
        return next((value for value in shortened if below < value <= score), score)

    def best(self) -> dict[str, float | None]:
        min_score = self.best_min_score()
        figures = {"min_score": min_score} | self.at(np.inf if min_score is None else min_score)
        return {f"best_{name}": value for name, value in figures.items()}


def pooled_curve(matches: Matches, chosen: np.ndarray) -> Curve:
    """Of the boxes of all `chosen` [K] classes together: a micro-average."""
    order = np.argsort(-matches.scores)
    return _curve(matches, order[chosen[matches.labels[order]]], matches.counted[:, 0])


def class_curves(matches: Matches) -> list[Curve]:
    """Of each class that has true boxes."""
    return [_curve(matches, ours, matches.counted[theirs, 0]) for _, ours, theirs in matches.by_class()]


def _curve(matches: Matches, by_score: np.ndarray, counted: np.ndarray) -> Curve:
    by_score = by_score[matches.hit[by_score, 0, 0] | matches.false[by_score, 0, 0]]
    scores = matches.scores[by_score]
    last = np.flatnonzero(np.diff(scores, append=-np.inf))  # no threshold separates equal scores
    return Curve(scores[last], matches.hit[by_score, 0, 0].cumsum()[last], last + 1, int(counted.sum()))
