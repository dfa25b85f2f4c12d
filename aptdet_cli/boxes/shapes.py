"""The shapes that labelling tools draw, as upright boxes [x, y, width, height]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

DECIMALS = 3  # of a pixel; more would only show the rounding of shares and sines


def box_around_points(points: ArrayLike) -> list[float]:
    """[n, 2] points, such as a polygon or two opposite corners in either order."""
    xy = np.asarray(points, float).reshape(-1, 2)
    return np.r_[xy.min(axis=0), np.ptp(xy, axis=0)].round(DECIMALS).tolist()


def rotated_box(
    xywh: Sequence[float], degrees: float, pivot: tuple[float, float] = (0.5, 0.5)
) -> list[float]:
    """Around a box turned clockwise about `pivot`, which is in shares of the box."""
    start, extent = np.array(xywh, float).reshape(2, 2)
    corners = (np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) - pivot) * extent
    return box_around_points(corners @ _rotation(degrees) + start + extent * pivot)


def box_around_ellipse(centre: ArrayLike, radii: ArrayLike, degrees: float = 0) -> list[float]:
    reach = np.linalg.norm(np.diag(np.asarray(radii, float)) @ _rotation(degrees), axis=0)
    return box_around_points([np.subtract(centre, reach), np.add(centre, reach)])


def voc_box(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """VOC numbers pixels from 1 and includes the last. Some tools write 0, or swap the corners."""
    (left, right), (top, bottom) = sorted((x1, x2)), sorted((y1, y2))
    if left < right and top < bottom:  # anything else is a stray click, and keeps its zero size
        left, top = (edge - 1 if edge >= 1 else edge for edge in (left, top))
    return [left, top, right - left, bottom - top]


def _rotation(degrees: float) -> np.ndarray:
    """[2, 2] for row vectors. With y downwards, it turns clockwise."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, sin], [-sin, cos]])
