"""Tiles: groups of like pseudo-classes, in the order in which they are worth a look."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from aptdet_cli.naming.candidates import one_per_object, scores_of
from aptdet_cli.naming.survey import Survey

CROPS = 8
GROUP_SIMILARITY = 0.8  # between every two classes of a tile
GROUP_SCORE_RATIO = 1.35  # of their best scores: a clean class must not share its name with a poor one
SIZE_POWER, SCORE_POWER, WHOLENESS_POWER = 0.25, 2.0, 2.0  # in a tile's merit
FAMILIAR = 0.3  # the similarity from which a tile is more of the same
REPEAT_PENALTY = 0.7  # of the merit of a tile that is just like an earlier one


@dataclass(frozen=True)
class Tile:
    members: np.ndarray  # positions in the class list, the largest class first
    rows: np.ndarray  # of `Survey.sure`, best first


def make_tiles(survey: Survey) -> list[Tile]:
    """Whole objects before parts and background, and what is new before more of the same."""
    tiles = _group(survey)
    merits = np.array([_merit(tile, survey) for tile in tiles])
    leaders = [tile.members[0] for tile in tiles]
    repetition = ((survey.similarity[np.ix_(leaders, leaders)] - FAMILIAR) / (1 - FAMILIAR)).clip(0, 1)
    seen, order = np.zeros(len(tiles)), []
    for _ in tiles:  # maximal marginal relevance; rounding keeps one order on every machine
        order.append(best := int((merits * (1 - REPEAT_PENALTY * seen)).round(9).argmax()))
        seen, merits[best] = np.maximum(seen, repetition[best]), -np.inf
    return [tiles[position] for position in order]


def typical_rows(tile: Tile, survey: Survey) -> list[int]:
    """A box from each eighth of the tile's scores, in a photo of its own where there is one."""
    rows: list[int] = []
    shown: set[int] = set()
    for stratum in np.array_split(tile.rows, min(CROPS, len(tile.rows))):
        images = np.searchsorted(survey.sure.offsets, stratum, side="right") - 1
        fresh = int(np.isin(images, list(shown)).argmin())
        rows.append(int(stratum[fresh]))
        shown.add(int(images[fresh]))
    return rows


def _group(survey: Survey) -> list[Tile]:
    counts = np.bincount(survey.sure.labels, minlength=len(survey.sure.classes))
    used = np.flatnonzero(counts)
    used = used[np.argsort(-counts[used], kind="stable")]
    best = survey.scale.class_best[used]
    unequal = best[:, None] > GROUP_SCORE_RATIO * best
    distances = np.where(unequal | unequal.T, 2, 1 - survey.similarity[np.ix_(used, used)])
    groups = np.zeros(len(counts), int)
    if len(used) > 1:
        tree = linkage(squareform(distances.clip(min=0), checks=False), "complete")
        groups[used] = fcluster(tree, 1 - GROUP_SIMILARITY, "distance")
    ranked = np.argsort(-scores_of(survey.sure), kind="stable")
    ranked = ranked[one_per_object(survey.sure, groups[survey.sure.labels])[ranked]]
    group_of_rows = groups[survey.sure.labels[ranked]]
    tiles = [Tile(used[groups[used] == g], ranked[group_of_rows == g]) for g in np.unique(groups[used])]
    return [tile for tile in tiles if len(tile.rows) >= CROPS] or tiles


def _merit(tile: Tile, survey: Survey) -> float:
    score, wholeness = scores_of(survey.sure)[tile.rows].mean(), survey.wholeness[tile.rows].mean()
    return float(len(tile.rows) ** SIZE_POWER * score**SCORE_POWER * wholeness**WHOLENESS_POWER)
