"""A small copy of a clustering's centroids, which tells how alike two pseudo-classes are.

It is text, so that it travels with the class list through every format and through runs.
"""

import base64

import numpy as np

from aptdet_cli.boxes import Classes

COMPONENTS = 64


def pack_centroids(centroids: np.ndarray) -> str:
    """[K, D] -> base64 of [K, COMPONENTS] int8: the directions of their leading principal components."""
    centred = centroids.astype(np.float64) - centroids.mean(axis=0)
    axes = np.linalg.svd(centred, full_matrices=False).Vh[:COMPONENTS]
    points = np.pad(centred @ axes.T, [(0, 0), (0, COMPONENTS - len(axes))])
    points *= 127 / np.abs(points).max(axis=1, keepdims=True).clip(min=1e-12)
    return base64.b64encode(points.round().astype(np.int8).tobytes()).decode()


def centroid_similarity(classes: Classes) -> np.ndarray | None:
    """[K, K] cosines, or None without centroids. Sums of whole numbers are the same on every machine."""
    values = np.frombuffer(base64.b64decode(classes.centroids), np.int8)
    if len(values) != len(classes) * COMPONENTS:
        return None
    points = values.reshape(-1, COMPONENTS).astype(np.float64)
    lengths = np.sqrt(np.square(points).sum(axis=1)).clip(min=1)
    return points @ points.T / np.outer(lengths, lengths)
