"""One self-contained HTML page about boxes files and runs. Every part of it has a fixed largest size."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes, ImageSet
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.scorecard import (
    Scoring,
    has_real_classes,
    is_pseudo_labels,
    prepare_scoring,
    scorecard,
)
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.locating import checked_images
from aptdet_cli.formats.runs import Run, open_run
from aptdet_cli.pictures import drawing
from aptdet_cli.pictures.charts import Chart, line_chart, training_charts
from aptdet_cli.pictures.colours import box_colours, class_palette
from aptdet_cli.pictures.crops import class_crops
from aptdet_cli.pictures.mistakes import mistakes
from aptdet_cli.pictures.overlays import overlay, photos
from aptdet_cli.pictures.pages import render
from aptdet_cli.pictures.sampling import Choice

USUAL_SAMPLES, MAX_SAMPLES = 8, 48
USUAL_MIN_SCORE = 0.3
SIZE_EDGES = np.linspace(0, 100, 26)

log = logging.getLogger(__name__)


def read_located(source: Path, images_dir: Path | None) -> Boxes:
    boxes = read_boxes(source, images_dir)
    return replace(boxes, images=checked_images(boxes))


@dataclass
class Report:
    """Takes the inputs one at a time, and keeps only what the page shows of each."""

    choice: Choice
    truth: Boxes | None
    files: list[dict[str, Any]] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)
    sample: tuple[ImageSet, np.ndarray] | None = None  # the first file's images, and those that are shown

    def add_run(self, run: Run) -> None:
        metrics, model = run.metrics(), run.recipe.get("model", {})
        classes = f"{len(run.classes):,} class{'es' if len(run.classes) != 1 else ''}"
        facts = [model.get("detector"), model.get("backbone"), classes]
        facts += [
            f"{metrics[-1]['step']:,} steps" if metrics else None,
            None if run.finished else "unfinished",
        ]
        self.runs.append(
            {"name": str(run.folder), "facts": list(filter(None, facts)), "charts": training_charts(metrics)}
        )

    def add_boxes(self, name: str, boxes: Boxes) -> None:
        if self.sample is None:
            self.sample = boxes.images, self.choice.images(boxes.images, self.truth)
        scoring = None if self.truth is None else _scoring(name, boxes, self.truth)
        card, choice, seen = scorecard(scoring) if scoring else {}, self.choice, None
        if boxes.scores is not None and not is_pseudo_labels(boxes):
            best = USUAL_MIN_SCORE if card.get("best_min_score") is None else card["best_min_score"]
            min_score = best if choice.min_score is None else choice.min_score
            seen = scoring and mistakes(scoring, card, boxes.images, min_score)
            if self.runs and choice.max_boxes is None:  # a run's detections, as its user would get them
                choice = replace(choice, min_score=min_score)
        shown = choice.over_min_score(boxes)
        self.files.append(
            _statistics(name, shown)
            | {
                "pseudo": boxes.classes.clustering is not None,
                "choice": None if boxes.scores is None else choice,
                "weaker": len(boxes) - len(shown),
                "views": choice.boxes_on(*self.sample, shown),
                "crops": class_crops(shown, choice.seed),
                "card": card,
                "mistakes": seen,
            }
        )

    def html(self) -> str:
        columns = list(self.files)
        if self.sample and self.truth is not None:
            columns.append(
                _statistics("truth", self.truth) | {"views": self.choice.boxes_on(*self.sample, self.truth)}
            )
        return render(
            "report.html",
            files=self.files,
            runs=self.runs,
            columns=columns,
            scored=self.truth is not None,
            samples=_samples(*self.sample, columns) if self.sample else [],
            charts=_distributions(columns) if columns else [],
        )


def build_report(sources: list[Path], truth: Boxes | None, images_dir: Path | None, choice: Choice) -> str:
    report = Report(replace(choice, count=min(choice.count or USUAL_SAMPLES, MAX_SAMPLES)), truth)
    runs = [open_run(source) for source in sources if source.is_dir()]
    for run in runs:
        report.add_run(run)
    for source in sources:
        if not source.is_dir():
            report.add_boxes(
                "standard input" if str(source) == "-" else str(source), read_located(source, images_dir)
            )
    if not report.files:  # runs alone: show what they learnt from, if that is still there
        for labels in dict.fromkeys(filter(None, (run.origin.get("labels") for run in runs))):
            try:
                if Path(labels).is_file():
                    report.add_boxes(Path(labels).name, read_located(Path(labels), images_dir))
            except UserError as error:
                log.warning("the report leaves out the labels: %s", error)
    return report.html()


def _statistics(name: str, boxes: Boxes) -> dict[str, Any]:
    counts = np.diff(boxes.offsets)
    image_areas = np.repeat(boxes.images.sizes.prod(axis=1), counts).clip(1)
    sides = 100 * np.sqrt((boxes.xywh[:, 2:].prod(axis=1) / image_areas).clip(0, 1))
    return {
        "name": drawing.shorten(name),
        "images": len(boxes.images),
        "boxes": len(boxes),
        "classes": np.count_nonzero(np.bincount(boxes.labels)),
        "skipped": len(boxes.origin.get("skipped", [])),
        "counts": counts,
        "sizes": np.histogram(sides, SIZE_EDGES)[0],
    }


def _scoring(name: str, boxes: Boxes, truth: Boxes) -> Scoring | None:
    try:
        return prepare_scoring(boxes, truth, not has_real_classes(boxes, truth), missing="skip")
    except UserError as error:
        log.warning("%s is not scored: %s", name, error)
        return None


def _distributions(columns: list[dict[str, Any]]) -> list[Chart]:
    most = max(column["counts"].max(initial=1) for column in columns)
    width = most // 40 + 1
    edges = np.arange(0, most + width + 1, width) - 0.5
    counts = [
        (c["name"], edges, 100 * np.histogram(c["counts"], edges)[0] / max(1, c["images"])) for c in columns
    ]
    sizes = [(c["name"], SIZE_EDGES, 100 * c["sizes"] / max(1, c["boxes"])) for c in columns]
    return [
        line_chart("Boxes per image", counts, "boxes", "percent of images", steps=True),
        line_chart(
            "Box sizes", sizes, "side of the box, in percent of the image's", "percent of boxes", steps=True
        ),
    ]


def _samples(images: ImageSet, chosen: np.ndarray, columns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    palette, samples = class_palette(view for column in columns for view in column["views"]), []
    for number, photo in photos(images, chosen):
        views = [column["views"][number] for column in columns]
        overlays = [
            None if view is None else overlay(view, box_colours(view, palette), photo["size"])
            for view in views
        ]
        samples.append(photo | {"overlays": overlays})
    return samples
