"""Choosing the images to show, and finding each file's boxes on them."""

from dataclasses import dataclass, replace

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.boxes.ranking import among_best
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.aligning import check_sizes

DEFAULT_MAX_BOXES = 15


@dataclass(frozen=True)
class Choice:
    count: int | None  # of images; None for all
    max_boxes: int | None
    min_score: float | None
    seed: int

    @property
    def limit(self) -> int | None:
        return self.max_boxes or (DEFAULT_MAX_BOXES if self.min_score is None else None)

    @property
    def description(self) -> str:
        boxes = f"each image's {self.limit} best boxes" if self.limit else "all boxes"
        return boxes if self.min_score is None else f"{boxes} that score {self.min_score:g} or more"

    def images(self, images: ImageSet, truth: Boxes | None) -> np.ndarray:
        """The positions of random images, among those that the truth has too."""
        candidates = np.arange(len(images))
        if truth is not None:
            candidates = np.flatnonzero(pair_images(images, truth.images) >= 0)
            if not len(candidates):
                raise UserError(
                    "--truth: no image pairs with one of the boxes by file name; check both files"
                )
        return np.sort(np.random.default_rng(self.seed).permutation(candidates)[: self.count])

    def boxes_on(self, images: ImageSet, chosen: np.ndarray, boxes: Boxes) -> list[Boxes | None]:
        """For each chosen image, the boxes to draw on it, or None where `boxes` lacks that image."""
        partners = pair_images(images, boxes.images)
        check_sizes(images, boxes.images, partners)
        return [
            self._worth_drawing(
                replace(boxes.take_images(partners[[image]]), images=images.take(np.array([image])))
            )
            if partners[image] >= 0
            else None
            for image in chosen
        ]

    def over_min_score(self, boxes: Boxes) -> Boxes:
        return (
            boxes
            if boxes.scores is None or self.min_score is None
            else boxes.keep(boxes.scores >= self.min_score)
        )

    def _worth_drawing(self, boxes: Boxes) -> Boxes:
        if boxes.scores is None:  # real labels have no best ones
            return boxes
        boxes = self.over_min_score(boxes)
        return boxes.keep(among_best(boxes, self.limit)) if self.limit else boxes
