"""The scorecard for people, in percent."""

from typing import Any

from aptdet_cli.evaluation.error_types import ERROR_TYPES
from aptdet_cli.evaluation.metrics import COCO_MAX_DETECTIONS, SIZES

Card = dict[str, Any]


def as_table(card: Card) -> str:
    kind = "class-agnostic" if card["class_agnostic"] else "by class"
    heading = (
        f"{card['images']} images, {card['true_boxes']} true boxes, "
        f"{card['boxes_per_image']:.1f} found boxes per image; {kind}, in percent"
    )
    if card["max_boxes"] is None:
        heading += "\ndense scenes: every box is scored, except for AR100, AR10 and AR1"
    all_boxes = [] if (card["max_boxes"] or float("inf")) <= COCO_MAX_DETECTIONS else ["AR"]
    precision = _coco(card, "AP", ["AP", "AP50", "AP75"])
    recall = _coco(card, "AR", [*all_boxes, "AR100", "AR10", "AR1"])
    # Pseudo-labels have boxes on things that the truth leaves out, so their precision says little.
    parts = [heading, *([recall, precision] if card["pseudo_labels"] else [precision, recall])]
    if "purity" in card:
        purity, nmi = (_cells([card[key]]).strip() for key in ("purity", "NMI"))
        parts.append(
            f"pseudo-classes: purity {purity}, NMI {nmi}, over {card['matched_boxes']} matched boxes"
        )
    if not card["class_agnostic"]:
        parts.append(_classes(card))
    return "\n\n".join([*parts, _losses(card), _thresholds(card)])


def _coco(card: Card, measure: str, names: list[str]) -> str:
    shapes = {"boxes": ""} | ({"masks": "mask_"} if "mask_AP" in card else {})
    keys = [*names, *(f"{measure}_{size}" for size in SIZES)]
    lines = [_row(shape, [card[prefix + key] for key in keys]) for shape, prefix in shapes.items()]
    return "\n".join([_row("", [*names, *SIZES]), *lines])


def _classes(card: Card) -> str:
    keys = "AP", "AP50", "AP75", "AR100", "AP50_VOC07"
    lines = [_row("", [*keys[:-1], "VOC07", "boxes"], "class")]
    for title, entry in _entries(card):
        lines.append(
            _row(title, [*(entry[key] for key in keys), str(entry["true_boxes"])], entry.get("name"))
        )
    return "\n".join(lines)


def _losses(card: Card) -> str:
    columns = [card[key] or {} for key in ("lost_AP", *(f"lost_AP_{size}" for size in SIZES))]
    lines = [_row("", [lost.get(name) for lost in columns], name.replace("_", " ")) for name in ERROR_TYPES]
    return "\n".join([_row("", ["all", *SIZES], "AP lost to"), *lines])


def _thresholds(card: Card) -> str:
    prefix = "" if "min_score" in card else "best_"
    names = ["recall", "precision", "F1"] if card["pseudo_labels"] else ["precision", "recall", "F1"]
    lines = [
        "recommended --min-score, for the best F1 at IoU 0.5:" if prefix else "at IoU 0.5:",
        _row("", ["min-score", *names], None if card["class_agnostic"] else "class", width=10),
    ]
    for title, entry in _entries(card):
        min_score = entry[f"{prefix}min_score"]
        cells = [None if min_score is None else f"{min_score:g}", *(entry[prefix + name] for name in names)]
        lines.append(_row(title, cells, entry.get("name"), width=10))
    return "\n".join(lines)


def _entries(card: Card) -> list[tuple[str, Card]]:
    return [("all", card), *(("", entry) for entry in card["per_class"] if not card["class_agnostic"])]


def _row(title: str, values: list, name: str | None = None, width: int = 8) -> str:
    ending = "" if name is None else f"  {name if name.isprintable() else ascii(name)}"
    return title.ljust(5) + _cells(values, width) + ending


def _cells(values: list, width: int = 8) -> str:
    texts = (f"{100 * value:.1f}" if isinstance(value, float) else value or "-" for value in values)
    return "".join(text.rjust(width) for text in texts)
