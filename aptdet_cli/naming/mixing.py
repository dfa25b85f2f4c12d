"""Named photos together with labelled ones. Wherever the two disagree, the labels are right."""

import contextlib
import logging
from dataclasses import replace

import numpy as np

from aptdet_cli.boxes import Boxes, Masks, Ragged, offsets_of
from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.boxes.joining import join_boxes, merge_classes
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import LABELLED_IMAGES
from aptdet_cli.naming.candidates import iou
from aptdet_cli.naming.labelling import objects_of

MATCH_IOU = 0.5
LEAST_ACCURACY = 0.75  # of a name's boxes on a true object, the share that has its class
LEAST_PRECISION = 0.3  # of a name's boxes, the share that is on a true object
LEAST_COVERED = 0.5  # of a class's true objects, by boxes and ignored regions
PRIOR_BOXES = 10  # a class starts with this many at the rate of all classes, as a few photos prove little

log = logging.getLogger(__name__)


def mix_with_labels(named: Boxes, telling: np.ndarray, labels: Boxes) -> Boxes:
    """The labelled photos, and then the other `telling` [N] ones, in the labels' classes and spelling."""
    classes, (_, places) = merge_classes([("--labels", labels.classes), ("--names", named.classes)])
    named = replace(named, classes=classes, labels=places[named.labels], masks=labels.masks and named.masks)
    labels = replace(labels, classes=classes)
    is_labelled = _has_objects(labels)
    shared = is_copy(named.images, labels.images)
    ours, positions = _on_labelled_photos(named.take_images(np.flatnonzero(shared)), labels)
    truth = objects_of(labels).take_images(positions)

    others = named.take_images(np.flatnonzero(telling & ~shared))
    trusted = _has_objects(others)
    for wrong, where in _contradicted(objects_of(ours), truth, is_labelled):
        if (wrong := wrong & trusted).any():
            log.warning(
                "left out %s: in the labelled photos, too many lie on %s", _listed(labels, wrong), where
            )
            trusted &= ~wrong
    others = replace(others, crowd=others.crowd | ~trusted[others.labels])
    if (lacking := is_labelled & ~(trusted & _covered(ours, truth))).any():
        others = _objects_alone(others)
    if not len(others.images):
        log.warning("the names add nothing to the labels")
    elif lacking.any():
        log.info(
            "the names miss much of %s, so only labelled photos teach background", _listed(labels, lacking)
        )
    if (new := trusted & ~is_labelled).any():
        log.warning("the labels have no %s, which is learnt from the names alone", _listed(labels, new))
        extra = objects_of(ours).keep(new[objects_of(ours).labels])
        labels = _with_ignored(labels, positions[extra.image_of_rows()], extra.xywh)
    mixed = join_boxes([("--labels", replace(labels, origin={})), ("--names", replace(others, origin={}))])
    return replace(mixed, origin={LABELLED_IMAGES: mixed.images.names[: len(labels.images)].tolist()})


def _on_labelled_photos(copies: Boxes, labels: Boxes) -> tuple[Boxes, np.ndarray]:
    """Those of the `copies` whose boxes can be laid over the labels, and their positions in the labels."""
    partners = np.full(len(copies.images), -1)
    with contextlib.suppress(UserError):  # with ambiguous names there is just no evidence
        partners = pair_images(copies.images, labels.images)
    paired = np.flatnonzero(
        (partners >= 0) & (copies.images.sizes == labels.images.sizes[partners]).all(axis=1)
    )
    if not len(paired):
        log.warning("no labelled photo is among the named ones, so the names cannot be checked against them")
    return copies.take_images(paired), partners[paired]


def _contradicted(named: Boxes, truth: Boxes, is_labelled: np.ndarray) -> list[tuple[np.ndarray, str]]:
    """[C] the names whose boxes too often lie on the wrong thing, with that thing."""
    hits = np.full(len(named), -1)  # the class of the true object under each box
    for image in np.flatnonzero(np.diff(truth.offsets)).tolist():
        overlaps = iou(named.xywh[named.rows(image)], truth.xywh[truth.rows(image)])
        classes = truth.labels[truth.rows(image)][overlaps.argmax(axis=1)]
        hits[named.rows(image)] = np.where(overlaps.max(axis=1) >= MATCH_IOU, classes, -1)
    on_object = hits >= 0
    accuracy = _rates(named.keep(on_object), (hits == named.labels)[on_object], is_labelled)
    precision = _rates(named, on_object, is_labelled)
    return [
        (accuracy < LEAST_ACCURACY, "objects of other classes"),
        ((precision < LEAST_PRECISION) & is_labelled, "no object"),
    ]


def _rates(boxes: Boxes, good: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """[C] each class's share of `good` [B] boxes, shrunk towards that of the `pooled` [C] classes."""
    wins, tries = (np.bincount(boxes.labels, weights, len(pooled)) for weights in (good, None))
    count = tries[pooled].sum() + 1
    overall = (wins[pooled].sum() + 1) / count
    overall -= np.sqrt(overall * (1 - overall) / count)  # less a standard error: in doubt, trust the labels
    return (wins + PRIOR_BOXES * overall) / (tries + PRIOR_BOXES)


def _has_objects(boxes: Boxes) -> np.ndarray:
    return np.bincount(objects_of(boxes).labels, minlength=len(boxes.classes)) > 0


def _covered(named: Boxes, truth: Boxes) -> np.ndarray:
    """[C] the classes whose true objects would mostly not be taken for background."""
    covered = np.zeros(len(truth), bool)
    for image in range(len(truth.images)):
        overlaps = iou(truth.xywh[truth.rows(image)], named.xywh[named.rows(image)])
        covered[truth.rows(image)] = overlaps.max(axis=1, initial=0) >= MATCH_IOU / 2
    return _rates(truth, covered, _has_objects(truth)) >= LEAST_COVERED


def _objects_alone(named: Boxes) -> Boxes:
    """The photos that have objects, with all the rest of each ignored."""
    named = objects_of(named)
    named = named.take_images(np.flatnonzero(np.diff(named.offsets)))
    return _with_ignored(named, np.arange(len(named.images)), np.pad(named.images.sizes, [(0, 0), (2, 0)]))


def _with_ignored(boxes: Boxes, images: np.ndarray, xywh: np.ndarray) -> Boxes:
    """With crowds at [n, 4] `xywh`, in [n] `images`."""
    order = np.argsort(images, kind="stable")

    def grown(column: np.ndarray, values: np.ndarray | int) -> np.ndarray:
        return np.insert(column, boxes.offsets[images[order] + 1], values, axis=0)

    masks = boxes.masks
    if masks:
        runs = Ragged(masks.runs.data, offsets_of(grown(np.diff(masks.runs.offsets), 0)))
        masks = Masks(runs, grown(masks.grids, 0))
    return Boxes(
        boxes.images,
        boxes.classes,
        boxes.offsets + offsets_of(np.bincount(images, minlength=len(boxes.images))),
        grown(boxes.xywh, xywh[order]),
        grown(boxes.labels, 0),
        crowd=grown(np.zeros(len(boxes), bool) if boxes.crowd is None else boxes.crowd, 1),
        masks=masks,
    )


def _listed(boxes: Boxes, wanted: np.ndarray) -> str:
    return ", ".join(repr(boxes.classes.names[position]) for position in np.flatnonzero(wanted))
