"""Pseudo-classes: k-means over the proposals' descriptors, fitted on a sample and assigned in a stream."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

# The OpenBLAS in faiss's wheels takes recent processors for a Pentium 4, and is then five times slower.
if {"AVX512_SKX", "X86_V4"} & set(np.show_config("dicts")["SIMD Extensions"].get("found", ())):
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")

import faiss

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.boxes.centroids import pack_centroids
from aptdet_cli.discovery.rescoring import rescore
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import made_from
from aptdet_cli.formats.hdf5.proposal_sets import ProposalSet
from aptdet_cli.hardware import usable_cores
from aptdet_cli.progress import progress

DEFAULT_CLASSES = 2048
PROPOSALS_PER_CLASS = 100  # with fewer, a detector sees too little of each class to learn it
SAMPLE_PER_CLASS = 256  # faiss's own default
SAMPLE_BYTES = 1 << 30
ITERATIONS = 20
BATCH_ROWS = 1 << 14

log = logging.getLogger(__name__)


def cluster_proposals(
    proposals: ProposalSet, num_classes: int | None, seed: int, keep_scores: bool = False
) -> Boxes:
    boxes = proposals.boxes
    num_classes = _choose_class_count(num_classes, len(boxes), proposals.name)
    faiss.omp_set_num_threads(usable_cores())
    centroids = _fit(_draw_sample(proposals, num_classes, seed), num_classes, seed)
    labels = _assign(proposals.descriptors(), centroids, len(boxes))
    if unused := num_classes - np.count_nonzero(np.bincount(labels)):
        log.warning("%d of the %d classes are empty, as too few proposals differ", unused, num_classes)
    log.info("%d boxes of %d images in %d pseudo-classes", len(boxes), len(boxes.images), num_classes)
    ids = tuple(range(1, num_classes + 1))
    identity = hashlib.sha256(centroids.tobytes()).hexdigest()[:16]
    classes = Classes(
        ids, tuple(f"pseudo-{class_id}" for class_id in ids), identity, pack_centroids(centroids)
    )
    # The other methods are the papers', and keep the papers' ranking.
    rescored = not keep_scores and boxes.origin.get("settings", {}).get("method") == "trees"
    settings = {"classes": num_classes, "max_boxes": proposals.max_boxes, "rescored": rescored, "seed": seed}
    boxes = replace(
        boxes, classes=classes, labels=labels, origin=made_from(boxes.origin, "cluster", **settings)
    )
    return replace(boxes, scores=rescore(boxes)) if rescored else boxes


def _choose_class_count(asked: int | None, proposals: int, name: str) -> int:
    if not proposals:
        raise UserError(f"{name}: holds no proposals, so there is nothing to cluster; check the images")
    if asked is not None:
        if asked > proposals:
            raise UserError(f"{name}: {proposals} proposals cannot fill {asked} classes; lower -k or omit it")
        return asked
    count = min(DEFAULT_CLASSES, max(1, round(proposals / PROPOSALS_PER_CLASS)))
    if count < DEFAULT_CLASSES:
        log.info("%d proposals cannot fill %d classes: lowered to %d", proposals, DEFAULT_CLASSES, count)
    return count


def _unit_rows(descriptors: np.ndarray) -> np.ndarray:
    """[n, D] float32 of length 1. A row of zeros stays as it is."""
    rows = descriptors.astype(np.float32)
    faiss.normalize_L2(rows)
    return rows


def _draw_sample(proposals: ProposalSet, num_classes: int, seed: int) -> np.ndarray:
    """[S, D] descriptors drawn evenly from all, in memory that does not grow with their number."""
    total, width = len(proposals.boxes), next(proposals.descriptors()).shape[1]
    size = min(total, num_classes * SAMPLE_PER_CLASS, max(SAMPLE_BYTES // (4 * width), num_classes))
    chosen = np.sort(np.random.default_rng(seed).choice(total, size, replace=False))
    sample, start = np.empty((size, width), np.float32), 0
    for piece in proposals.descriptors():
        first, last = np.searchsorted(chosen, [start, start + len(piece)])
        sample[first:last] = _unit_rows(piece[chosen[first:last] - start])
        start += len(piece)
    return sample


def _fit(sample: np.ndarray, num_classes: int, seed: int) -> np.ndarray:
    """[K, D] centroids."""
    log.info("fitting %d classes to %d descriptors", num_classes, len(sample))
    kmeans = faiss.Kmeans(
        sample.shape[1],
        num_classes,
        niter=ITERATIONS,
        seed=seed,
        min_points_per_centroid=1,  # or faiss prints warnings of its own
        max_points_per_centroid=SAMPLE_PER_CLASS,
    )
    kmeans.train(sample)
    return np.asarray(kmeans.centroids)


def _assign(descriptors: Iterable[np.ndarray], centroids: np.ndarray, total: int) -> np.ndarray:
    """[total] the nearest centroid of each descriptor."""
    index = faiss.IndexFlatL2(centroids.shape[1])
    index.add(centroids)
    batches = progress(_even_batches(descriptors), -(-total // BATCH_ROWS), "batches")
    return np.concatenate([index.search(_unit_rows(rows), 1)[1][:, 0].astype(np.int32) for rows in batches])


def _even_batches(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same batches however the input was split: a matrix product's rounding depends on its shape."""
    waiting: list[np.ndarray] = []
    rows = 0
    for piece in pieces:
        waiting.append(piece)
        rows += len(piece)
        if rows >= BATCH_ROWS:
            *full, rest = np.split(np.concatenate(waiting), range(BATCH_ROWS, rows + 1, BATCH_ROWS))
            yield from full
            waiting, rows = [rest], len(rest)
    if rows:
        yield np.concatenate(waiting)
