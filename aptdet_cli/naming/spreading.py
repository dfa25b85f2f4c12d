"""From the names that a person gave to a verdict on every pseudo-class."""

import numpy as np

from aptdet_cli.naming.names_file import BACKGROUND, UNNAMED, UNSURE, Names
from aptdet_cli.naming.survey import Survey
from aptdet_cli.naming.tiles import GROUP_SCORE_RATIO, Tile

SURELY_SEEN = 100  # past this many tiles, one without a name may well have been scrolled past
ALIKE, MARGIN = 0.7, 0.05  # a name spreads to a class that is this like it, and this much less like the rest
RELATED = 0.6  # from here, a class is not taken for background beside a named one


def decide_classes(names: Names, tiles: list[Tile], survey: Survey) -> np.ndarray:
    """[K] each pseudo-class's position in the names, or UNSURE or BACKGROUND."""
    given = names.given
    passed_over = _seen(given, tiles) & (given == UNNAMED)

    def nearest(wanted: np.ndarray) -> np.ndarray:
        return survey.similarity[:, wanted].max(axis=1, initial=-1)

    to_names = np.stack([nearest(given == name) for name in range(len(names.names))], axis=1)  # [K, names]
    to_best = to_names.max(axis=1)
    to_second = np.sort(np.pad(to_names, [(0, 0), (1, 0)], constant_values=-1), axis=1)[:, -2]
    to_unwanted = nearest(passed_over | (given == BACKGROUND))
    to_rest = np.max([to_second, to_unwanted, nearest(given == UNSURE)], axis=0)
    # A class that scores far under its like holds that thing's parts and near misses.
    models = np.where(given >= 0, survey.similarity, -1).argmax(axis=1)
    as_good = survey.scale.class_best * GROUP_SCORE_RATIO >= survey.scale.class_best[models]
    rules = [
        (given != UNNAMED, given),
        (
            (to_best >= ALIKE) & (to_best >= to_rest + MARGIN) & as_good & ~passed_over,
            to_names.argmax(axis=1),
        ),
        (to_best >= RELATED, UNSURE),
        (passed_over | (to_unwanted >= RELATED), BACKGROUND),
    ]
    return np.select([when for when, _ in rules], [verdict for _, verdict in rules], UNSURE)


def _seen(given: np.ndarray, tiles: list[Tile]) -> np.ndarray:
    """[K] the classes of the tiles down to the last one that has a name."""
    last = max((n for n, tile in enumerate(tiles, 1) if (given[tile.members] != UNNAMED).any()), default=0)
    seen = np.zeros(len(given), bool)
    for tile in tiles[: min(last, SURELY_SEEN)]:
        seen[tile.members] = True
    return seen
