"""Which images to label next: those that add most to what the labels already cover."""

import heapq

import numpy as np
from scipy.sparse import csr_array

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.errors import UserError

LEAST_SCORE = 0.2  # under this, a prediction is most likely background
SIZE_LIMITS = (1 / 32, 1 / 16, 1 / 8, 1 / 4)  # between the kinds of a class: a box's side over its image's
IMAGE_COST = 3  # in boxes: the work of opening an image and looking it over


def suggest_images(boxes: Boxes, labels: Boxes | None, count: int, source: object) -> np.ndarray:
    """The positions of `count` images, most useful first. `boxes` lack the photos of `labels`."""
    if boxes.classes.clustering:
        return _by_pseudo_classes(boxes, count)
    if boxes.scores is None:
        raise UserError(f"{source}: has no pseudo-classes and no scores; run `aptdet cluster` or `predict`")
    if labels is None:
        raise UserError(f"{source}: to choose among predictions, give the labels so far with --labels")
    return _by_uncertainty(boxes.keep(boxes.scores >= LEAST_SCORE), labels, count)


def _by_pseudo_classes(boxes: Boxes, count: int) -> np.ndarray:
    """A common class counts for more: the root of its share of all scores."""
    scores = np.ones(len(boxes)) if boxes.scores is None else boxes.scores.clip(min=0)
    held = csr_array((scores, (boxes.image_of_rows(), boxes.labels)), (len(boxes.images), len(boxes.classes)))
    weights = np.sqrt(held.sum(axis=0))
    return _greedy_cover(held, weights, np.zeros(len(weights)), np.ones(len(boxes.images)), count)


def _by_uncertainty(found: Boxes, labels: Boxes, count: int) -> np.ndarray:
    """Uncertain boxes, of kinds that the labels have few of, for the least drawing."""
    places = match_classes(labels.classes, found.classes)[labels.labels]
    if not (places >= 0).any():
        raise UserError("--labels: has no box of the predictions' classes; give what that run learnt from")
    assert found.scores is not None
    chances, images = found.scores.clip(max=1), found.image_of_rows()
    kinds = len(found.classes) * (len(SIZE_LIMITS) + 1)
    uncertainty = 4 * chances * (1 - chances)
    held = csr_array(
        (chances * uncertainty, (images, _kinds(found, found.labels))), (len(found.images), kinds)
    )
    covered = np.bincount(_kinds(labels, places)[places >= 0], minlength=kinds).astype(float)
    costs = IMAGE_COST + np.bincount(images, chances, len(found.images))
    weights = held.sum(axis=0) ** 0.25  # a kind that hardly occurs is more likely a mistake
    return _greedy_cover(held, weights, covered + 1, costs, count)


def _kinds(boxes: Boxes, classes: np.ndarray) -> np.ndarray:
    """[B] each box's class and size, as one number."""
    areas = boxes.images.sizes.prod(axis=1).clip(min=1)[boxes.image_of_rows()]
    sizes = np.digitize(np.sqrt(boxes.xywh[:, 2:].prod(axis=1) / areas), SIZE_LIMITS)
    return classes * (len(SIZE_LIMITS) + 1) + sizes


def _greedy_cover(
    held: csr_array, weights: np.ndarray, covered: np.ndarray, costs: np.ndarray, count: int
) -> np.ndarray:
    """`held` is [images, kinds]. A kind is worth the root of its amount, so each example adds less."""

    def contents(image: int) -> tuple[np.ndarray, np.ndarray]:
        row = slice(held.indptr[image], held.indptr[image + 1])
        return held.indices[row], held.data[row]

    def gain(image: int) -> float:
        kinds, amounts = contents(image)
        return weights[kinds] @ (np.sqrt(covered[kinds] + amounts) - np.sqrt(covered[kinds])) / costs[image]

    # Gains only fall, so an image that still leads once its own gain is up to date is the best.
    waiting = sorted((-gain(image), image) for image in range(len(costs)))
    chosen: list[int] = []
    while waiting and len(chosen) < count:
        _, image = heapq.heappop(waiting)
        if (best := heapq.heappushpop(waiting, (-gain(image), image)))[1] != image:
            heapq.heappush(waiting, best)
            continue
        chosen.append(image)
        kinds, amounts = contents(image)
        covered[kinds] += amounts
    return np.array(chosen, np.int64)
