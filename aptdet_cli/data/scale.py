"""How far images are zoomed before the detector sees them. `train` chooses that from its labels."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.ranking import among_best
from aptdet_cli.formats.runs import Run
from aptdet_cli.recipes import recipe_of
from aptdet_cli.recipes.schema import InputSettings

WORTHWHILE = 1.35  # a smaller magnification costs more than it gains
MOST_ZOOM = 2.0  # past this, magnifying shows nothing new
MOST_TILES_WHOLE = 1.5  # an image of so many tiles' area is still seen in one piece
LEVEL_STEP = 3  # between the levels of the image pyramid on which large objects are found
FAMILIAR = 1.5  # a zoom within this factor of training's needs no trial
LEAST_SIDE = 1.0  # pixels; a narrower box cannot be learnt
SAMPLED_IMAGES = 2000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scale:
    """A zoom is the detector's pixels for each of the image's own."""

    settings: InputSettings
    magnification: float = 1.0  # on top of the recipe's short and long side
    # What training saw, if that is known: its least and most zoom, and its median and longest object side.
    zooms: tuple[float, float] | None = None
    object_sides: tuple[float, float] | None = None

    def zoom(self, size: tuple[int, int]) -> float:
        fitted = min(self.settings.short_side / min(size), self.settings.long_side / max(size))
        return self.settings.scale or self.magnification * fitted

    def needs_tiles(self, size: tuple[int, int], zoom: float) -> bool:
        return (
            bool(self.settings.tile)
            and size[0] * size[1] * zoom**2 > MOST_TILES_WHOLE * self.settings.tile**2
        )

    def tile_count(self, size: tuple[int, int]) -> float:
        """How many tiles' worth of pixels the detector sees of an image: 1 if it is seen whole."""
        zoom = self.zoom(size) if all(size) else 0
        return size[0] * size[1] * (zoom / self.settings.tile) ** 2 if self.needs_tiles(size, zoom) else 1

    def trial_zoom(self, size: tuple[int, int]) -> float | None:
        """Another zoom that may suit an image of this size.

        An image far larger than training's may show the same view in more pixels, or more ground at the
        same detail. Only its content tells which.
        """
        if not (self.zooms and self.settings.tile) or self.settings.scale:
            return None
        zoom, (least, most) = self.zoom(size), self.zooms
        return least if zoom < least / FAMILIAR else most if zoom > most * FAMILIAR else None

    def measured(self) -> dict[str, object]:
        """What a run records."""
        return {name: value for name, value in vars(self).items() if name != "settings"}


def scale_of(run: Run, fixed_zoom: float | None = None) -> Scale:
    settings = recipe_of(run).input
    if fixed_zoom:
        settings = replace(settings, scale=fixed_zoom, tile=settings.tile or settings.long_side)
    return Scale(settings, **run.origin.get("scale", {}))


def choose_scale(labels: Boxes, settings: InputSettings) -> Scale:
    """Magnify until three objects in four have `object_side`, and nineteen in twenty a third of it."""
    scale = Scale(settings)
    labels = labels.take_images(np.arange(0, len(labels.images), len(labels.images) // SAMPLED_IMAGES + 1))
    learnt = labels.images.sizes[labels.image_of_rows()].min(axis=1) > 0
    if labels.crowd is not None:
        learnt &= ~labels.crowd
    if labels.scores is not None and settings.max_boxes:
        learnt &= among_best(labels, settings.max_boxes)
    if not learnt.any():
        return scale
    zooms = np.array([scale.zoom(size) if all(size) else 0 for size in labels.images.sizes.tolist()])
    sizes = (labels.xywh[:, 2:] * zooms[labels.image_of_rows(), None])[learnt]  # [n, 2]
    zooms, sides = zooms[zooms > 0], np.sqrt(sizes.prod(axis=1))

    smallest, small = np.percentile(sides, [5, 25], method="lower").clip(min=1e-6)
    factor = min(settings.object_side / min(small, 3 * smallest), MOST_ZOOM / np.median(zooms))
    factor = round(float(factor), 2) if factor >= WORTHWHILE and not settings.scale else 1.0
    median, longest = factor * float(np.median(sides)), factor * float(sizes.max())
    how = f"{factor:g} times the recipe's size, as objects are small" if factor > 1 else "the recipe's size"
    log.info(
        "scale %.2g (%s): the median object has %.0f pixels a side", factor * np.median(zooms), how, median
    )
    if labels.scores is None and (lost := np.count_nonzero(factor * sizes.min(axis=1) < LEAST_SIDE)):
        log.warning("%d boxes are under a pixel at this scale, and are not learnt; raise --scale", lost)
    if not settings.object_side:
        return scale
    span = round(factor * float(zooms.min()), 4), round(factor * float(zooms.max()), 4)
    return Scale(settings, factor, span, (round(median, 1), round(longest, 1)))
