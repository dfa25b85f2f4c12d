"""Everything that `evaluate` reports, and its table."""

import logging
from typing import Any

import numpy as np

from aptdet_cli.boxes import ONE_CLASS, Boxes
from aptdet_cli.boxes.builder import odd_boxes
from aptdet_cli.boxes.pairing import match_classes
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.aligning import align_classes, align_images
from aptdet_cli.evaluation.metrics import SIZES, best_boxes, class_agreement, coco_figures

HEADLINE = ("AP", "AP50", "AP75", "AR100")

log = logging.getLogger(__name__)


def has_real_classes(found: Boxes, truth: Boxes) -> bool:
    """Whether the classes of `found` can mean anything to `truth`. Those of proposals and clusters cannot."""
    made_up = found.classes.clustering or truth.classes.clustering or found.classes == ONE_CLASS
    return not made_up or bool((match_classes(found.classes, truth.classes) >= 0).any())


def scorecard(
    found: Boxes,
    truth: Boxes,
    class_agnostic: bool = False,
    chosen: np.ndarray | None = None,
    max_boxes: int | None = None,
    masks: bool = False,
    missing: str = "refuse",
) -> dict[str, Any]:
    """COCO's figures over the `chosen` true classes, with counts, mask figures and class agreement."""
    found, truth = align_images(found, truth, missing)
    if not class_agnostic and not has_real_classes(found, truth):
        log.warning(
            "proposals and pseudo-classes are not the truth's classes: scoring as with --class-agnostic"
        )
        class_agnostic = True
    if any(counts := [int(odd.sum()) for odd in odd_boxes(truth)]):
        log.warning(
            "the truth has %d boxes of zero size and %d over the edge; they count as they stand", *counts
        )
    if max_boxes:
        found = best_boxes(found, max_boxes)
    if chosen is not None:
        truth = truth.keep(np.isin(truth.labels, chosen))
        if not len(truth):
            raise UserError("--classes: the truth has no box of these classes; choose others")
    card = {
        "class_agnostic": class_agnostic,
        "images": len(truth.images),
        "boxes": len(found),
        "boxes_per_image": len(found) / len(truth.images),
        "true_boxes": len(truth),
    }
    if found.classes.clustering:
        card |= class_agreement(found, truth)
    if class_agnostic:
        found, truth = found.class_agnostic(), truth.class_agnostic()
    else:
        found = align_classes(found, truth.classes)
    if masks and found.masks and truth.masks and truth.images.sizes.all():
        card |= {f"mask_{name}": value for name, value in coco_figures(found, truth, masks=True).items()}
    return coco_figures(found, truth) | card


def as_table(card: dict[str, Any]) -> str:
    """The scorecard for people, in percent."""
    kind = "class-agnostic" if card["class_agnostic"] else "by class"
    lines = [
        f"{card['images']} images, {card['true_boxes']} true boxes, "
        f"{card['boxes_per_image']:.1f} found boxes per image; {kind}, in percent"
    ]
    shapes = {"boxes": ""} | ({"masks": "mask_"} if "mask_AP" in card else {})
    for measure, names in (("AP", ("AP", "AP50", "AP75")), ("AR", ("AR100", "AR10", "AR1"))):
        lines += ["", " " * 5 + _cells([*names, *SIZES])]
        keys = [*names, *(f"{measure}_{size}" for size in SIZES)]
        lines += [shape + _cells([card[prefix + key] for key in keys]) for shape, prefix in shapes.items()]
    if "purity" in card:
        purity, nmi = (_cells([card[key]]).strip() for key in ("purity", "NMI"))
        lines += [
            "",
            f"pseudo-classes: purity {purity}, NMI {nmi}, over {card['matched_boxes']} matched boxes",
        ]
    if not card["class_agnostic"]:
        lines += ["", " " * 5 + _cells([*HEADLINE, "boxes"]) + "  class"]
        for entry in card["per_class"]:
            cells = _cells([*(entry[key] for key in HEADLINE), str(entry["true_boxes"])])
            lines.append(
                f"     {cells}  {entry['name'] if entry['name'].isprintable() else ascii(entry['name'])}"
            )
    return "\n".join(lines)


def _cells(values: list) -> str:
    texts = (f"{100 * value:.1f}" if isinstance(value, float) else value or "-" for value in values)
    return "".join(text.rjust(8) for text in texts)
