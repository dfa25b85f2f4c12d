"""Self-training: in each round the detector labels views of unlabelled images, and learns those too.

It labels clean views and learns from zoomed, joined and recoloured ones, as in FixMatch. Thresholds follow
the labels' own count of each class, as in LabelMatch. Boxes a little under them are ignored.
"""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torchvision.ops import nms

from aptdet_cli.data.augment import Objects
from aptdet_cli.data.views import StoredViews
from aptdet_cli.detectors.interface import MASK_SIDE, Detections, Detector
from aptdet_cli.formats.runs import write_atomically
from aptdet_cli.inference.predictor import Predictor
from aptdet_cli.progress import progress

UNLABELLED_SHARE = 0.65  # of the views that samples are made of
TRUSTED_SHARE = 0.45  # of the objects that the labels lead one to expect
TRUSTED_OF_NAMED = 1.6  # named boxes are only the surest of the objects
THRESHOLD_RANGE = (0.7, 1.2)  # of a class's own threshold, around that of all classes together
LEAST_SCORE = 0.25  # unlabelled images may hold far fewer objects than the labelled ones
IGNORED_FROM = 0.55  # of the threshold
BOXES_PER_VIEW = 50  # crowded views get more
SELF_TRAINED_SHARE = 0.6  # of the final weights
SAME_OBJECT = 0.5  # IoU, across classes


def write_pseudo_labels(
    predictor: Predictor, labelled: StoredViews, views: StoredViews, trusted_share: float, path: Path
) -> None:
    predictor.detector.eval()
    found = []
    for start in progress(
        starts := range(0, len(views), predictor.batch_size), len(starts), "self-labelled batches"
    ):
        samples = [views.load(index) for index in range(start, min(start + predictor.batch_size, len(views)))]
        pixels, maps = [sample.pixels for sample in samples], [sample.maps for sample in samples]
        for boxes in predictor.detect_pixels(pixels, BOXES_PER_VIEW, maps):
            found.append(boxes[nms(boxes.boxes, boxes.scores, SAME_OBJECT)])
    true = [labelled.load(index).objects for index in range(len(labelled))]
    counts = torch.cat([objects.labels[~objects.crowd] for objects in true]).bincount(
        minlength=len(predictor.classes)
    )
    every = Detections.join(found)
    thresholds = class_thresholds(every, trusted_share * counts * len(views) / len(labelled))[every.labels]
    view = torch.arange(len(found)).repeat_interleave(torch.tensor([len(boxes.scores) for boxes in found]))
    columns = {"view": view, "boxes": every.boxes, "labels": every.labels, "crowd": every.scores < thresholds}
    kept = every.scores > IGNORED_FROM * thresholds
    write_atomically(path, save({name: column[kept] for name, column in columns.items()}))


def blend_weights(detector: Detector, supervised: dict[str, Tensor]) -> None:
    """Go part of the way back to the weights before self-training, as WiSE-FT does. They lack its biases."""
    for name, weight in detector.state_dict().items():
        if weight.is_floating_point():
            weight.copy_(supervised[name].to(weight).lerp(weight, SELF_TRAINED_SHARE))


def class_thresholds(found: Detections, wanted: Tensor) -> Tensor:
    """[classes] scores that let through each class's `wanted` count."""

    def passing(scores: Tensor, count: Tensor) -> float:
        ranked = scores.sort(descending=True).values[: 1 + int(count)]
        return float(ranked[-1]) if len(ranked) else 1.0

    overall = passing(found.scores, wanted.sum())
    own = torch.tensor([passing(found.scores[found.labels == label], n) for label, n in enumerate(wanted)])
    return own.clamp(*(overall * share for share in THRESHOLD_RANGE)).clamp(min=LEAST_SCORE)


def with_pseudo_labels(views: StoredViews, path: Path, with_masks: bool) -> StoredViews:
    columns = load_file(path)
    count = len(columns["view"])
    missing = (
        torch.zeros(1, MASK_SIDE, MASK_SIDE, dtype=torch.bool).expand(count, -1, -1) if with_masks else None
    )
    every = Objects(columns["boxes"], columns["labels"], torch.ones(count), columns["crowd"], missing)
    starts = torch.searchsorted(columns["view"], torch.arange(len(views) + 1)).tolist()
    return replace(views, objects=[every[starts[view] : starts[view + 1]] for view in range(len(views))])
