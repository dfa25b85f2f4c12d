"""The data set's own evidence: things that recur at one size, and score well each time, are likelier objects.

A patch of road recurs too, but at every size.
"""

from collections.abc import Iterator

import numpy as np

from aptdet_cli.boxes import Boxes

# The powers of a class's mean score, and of its variance in size.
CLASS_POWER, SPREAD_POWER = 0.2, -0.3
# Every class starts with this weight at this variance of log size, so a few like boxes prove nothing.
PRIOR_WEIGHT, PRIOR_VARIANCE = 1.0, 0.5
LEAST_VARIANCE = 0.02
STEP = 1 << 20  # boxes at a time


def rescore(boxes: Boxes) -> np.ndarray:
    """[B] scores over 0 and up to 1, from the boxes' own and from their pseudo-classes."""
    assert boxes.scores is not None
    scores, sums = boxes.scores, np.zeros((4, len(boxes.classes)))
    for rows, sizes in _log_sizes(boxes):
        terms = (None, scores[rows], scores[rows] * sizes, scores[rows] * sizes**2)
        sums += [np.bincount(boxes.labels[rows], term, len(boxes.classes)) for term in terms]
    counts, weights = sums[:2].clip(min=1e-300)
    scatter = sums[3] - sums[2] ** 2 / weights + PRIOR_WEIGHT * PRIOR_VARIANCE
    variances = scatter / (weights + PRIOR_WEIGHT) + LEAST_VARIANCE
    factors = (weights / counts) ** CLASS_POWER * variances**SPREAD_POWER
    return scores * (factors / factors[sums[0] > 0].max())[boxes.labels]


def _log_sizes(boxes: Boxes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of rows, and the logarithm of each box's side as a share of its image's."""
    for start in range(0, len(boxes), STEP):
        rows = np.arange(start, min(start + STEP, len(boxes)))
        images = np.searchsorted(boxes.offsets, rows, side="right") - 1
        yield rows, np.log(boxes.xywh[rows, 2:].clip(min=0.01) / boxes.images.sizes[images]).mean(axis=1)
