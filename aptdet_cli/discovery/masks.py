"""Run lengths of regions that are unions of labels, without drawing any of them."""

import numpy as np

from aptdet_cli.boxes import Masks, Ragged
from aptdet_cli.boxes.rle import encode_ends
from aptdet_cli.formats.hdf5.features import Tile


def encode_masks(labels: np.ndarray, members: np.ndarray, place: Tile) -> Masks:
    """The masks that [n, labels] booleans pick from [h, w] labels, which lie at `place` in their grid.

    A mask can change only where the label does, so the work is by runs of labels and not by pixels.
    """
    (left, top, width, height), outside = place, members.shape[1]
    columns = np.pad(labels.T, ((0, 0), (0, 1)), constant_values=outside)  # each column ends outside
    starts = np.flatnonzero(np.diff(columns.ravel(), prepend=outside))
    run_labels = columns.ravel()[starts].astype(np.intp)
    x, y = np.divmod(starts, columns.shape[1])
    positions = (x + left) * height + y + top
    first_runs, last_runs = np.full(outside + 1, len(starts)), np.zeros(outside + 1, int)
    np.minimum.at(first_runs, run_labels, np.arange(len(starts)))
    np.maximum.at(last_runs, run_labels, np.arange(len(starts)))

    def encode(held: np.ndarray) -> bytes:
        held = np.append(held, False)
        span = slice(first_runs[held].min(initial=len(starts)), last_runs[held].max(initial=0) + 2)
        ends = positions[span][np.diff(held.take(run_labels[span]), prepend=False)]
        return encode_ends(ends, width, height)

    return Masks(Ragged.of(map(encode, members)), np.tile(np.array(place.grid, np.int32), (len(members), 1)))
