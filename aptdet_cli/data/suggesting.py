"""Which images to label first: those that together cover the pseudo-classes."""

import heapq

import numpy as np
from scipy.sparse import csr_array

from aptdet_cli.boxes import Boxes


def suggest_images(boxes: Boxes, count: int) -> np.ndarray:
    """The positions of `count` images, most useful first.

    A class's worth is the root of its chosen boxes' scores, times the root of its share of all scores.
    So a common class counts for more, and each further example of a class for less.
    """
    scores = np.ones(len(boxes)) if boxes.scores is None else boxes.scores.clip(min=0)
    held = csr_array((scores, (boxes.image_of_rows(), boxes.labels)), (len(boxes.images), len(boxes.classes)))
    weights, covered = np.sqrt(held.sum(axis=0)), np.zeros(len(boxes.classes))

    def contents(image: int) -> tuple[np.ndarray, np.ndarray]:
        row = slice(held.indptr[image], held.indptr[image + 1])
        return held.indices[row], held.data[row]

    def gain(image: int) -> float:
        labels, amounts = contents(image)
        return weights[labels] @ (np.sqrt(covered[labels] + amounts) - np.sqrt(covered[labels]))

    # Gains only fall, so an image that still leads once its own gain is up to date is the best.
    waiting = sorted((-gain(image), image) for image in range(len(boxes.images)))
    chosen: list[int] = []
    while waiting and len(chosen) < count:
        _, image = heapq.heappop(waiting)
        if (best := heapq.heappushpop(waiting, (-gain(image), image)))[1] != image:
            heapq.heappush(waiting, best)
            continue
        chosen.append(image)
        labels, amounts = contents(image)
        covered[labels] += amounts
    return np.array(chosen, np.int64)
