"""Agglomerative clustering by reciprocal nearest neighbours, on a graph of regions.

In each round, all neighbours that are each other's cheapest choice merge, so some 40 rounds of tensor
operations replace thousands of single merges. No shape changes within a round, so a GPU runs several
before the host waits to drop the regions and the pairs that are gone.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.discovery.superpixels import join_boundaries, pair_keys

FAINT_EDGE = 0.1  # added to edge strength, so that features still count where colours agree
GPU_ROUNDS = 7  # between two waits
INFINITE_KEY = 0x7F800000 << 32  # the bits of an infinite cost, in the high half


class Merges(NamedTuple):
    """M merges, in the order of their rounds. A region is known by its first leaf."""

    pairs: Tensor  # [M, 2]: the region that is kept, and the one that it absorbs
    sizes: Tensor  # [M, 2]: their numbers of leaves
    costs: Tensor  # [M]
    seams: Tensor  # [M, 4]: the boundary between them


def merge_regions(pairs: Tensor, boundaries: Tensor, vectors: Tensor, areas: Tensor) -> Merges:
    """Merge N leaves by [N, D] `vectors`, until none of the [E, 2] `pairs`, lower first, is left."""
    areas = areas[:, None]
    vectors = vectors.nan_to_num(0, 0, 0)  # a pair whose cost is no number would never merge
    sums = torch.cat([vectors * areas, areas, torch.ones_like(areas)], dim=1)
    names = torch.arange(len(sums), device=sums.device)
    found = []
    while len(boundaries):
        merges, pairs, sums = _rounds(pairs, boundaries, sums, GPU_ROUNDS if sums.is_cuda else 1)
        found.append(merges._replace(pairs=_at(names, merges.pairs)))
        alive = sums.new_ones(len(sums), dtype=torch.bool).index_fill_(0, merges.pairs[:, 1], False)
        rows = alive.nonzero_static(size=len(sums) - len(merges.costs))[:, 0]
        names, sums = _at(names, rows), sums.index_select(0, rows)
        pairs = _at(alive.cumsum(dim=0) - 1, pairs)
        # The pairs within one region, of which there are always some, get the first key.
        keys = pair_keys(pairs[:, 0], pairs[:, 1], len(sums)) * (pairs[:, 0] != pairs[:, 1])
        pairs, boundaries = (values[1:] for values in join_boundaries(keys, boundaries, len(sums)))
    return Merges(*map(torch.cat, zip(*found, strict=True)))


def _rounds(pairs: Tensor, pieces: Tensor, sums: Tensor, count: int) -> tuple[Merges, Tensor, Tensor]:
    """The merges of `count` rounds, and the `pairs` and `sums` that they leave, in the same rows."""
    regions, positions = (torch.arange(len(rows), device=sums.device) for rows in (sums, pieces))
    signs, bags = torch.arange(1.0, -2, -2, device=sums.device), 2 * positions
    no_keys = torch.full_like(regions, INFINITE_KEY - 1)
    boundaries, log = pieces, []
    for number in range(count):
        (lower, higher), ends = pairs.T, pairs.flatten()
        if number:  # a pair may now be listed several times, each with a piece of its boundary
            keys = pair_keys(lower, higher, len(sums))
            groups = torch.searchsorted(keys.sort().values, keys)
            boundaries = torch.zeros_like(pieces).index_add_(0, groups, pieces).index_select(0, groups)
        areas, sizes = sums[:, -2:].T.gather(1, ends.expand(2, -1)).view(2, -1, 2)
        weights = signs / areas
        # The difference of the two means, in one pass over them.
        steps = functional.embedding_bag(ends, sums, bags, mode="sum", per_sample_weights=weights.flatten())
        costs = _costs(steps[:, :-2], weights, boundaries).masked_fill_(lower == higher, torch.inf)

        # Positive floats sort as their bits do. The position in the low half breaks ties.
        keys = torch.add(positions[:, None].expand(-1, 2), costs.view(torch.int32)[:, None], alpha=1 << 32)
        cheapest = no_keys.scatter_reduce(0, ends, keys.flatten(), "amin")
        chosen = torch.minimum(*_at(cheapest, pairs).T) == keys[:, 0]
        log.append((chosen, pairs, sizes, costs, boundaries))

        successors = regions.scatter_reduce(0, higher, torch.where(chosen, lower, higher), "amin")
        sums = torch.zeros_like(sums).scatter_add_(0, successors[:, None].expand_as(sums), sums)
        first, second = _at(successors, pairs).T
        pairs = torch.empty_like(pairs)
        torch.minimum(first, second, out=pairs[:, 0])
        torch.maximum(first, second, out=pairs[:, 1])
    chosen, *columns = map(torch.cat, zip(*log, strict=True))
    rows = chosen.nonzero()[:, 0]
    return Merges(*(column.index_select(0, rows) for column in columns)), pairs, sums


def _at(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, and three times as fast on a CPU."""
    return values.index_select(0, positions.flatten()).view_as(positions)


def _costs(steps: Tensor, weights: Tensor, boundaries: Tensor) -> Tensor:
    """Ward's cost with a softened size term, raised where a colour edge lies between the two."""
    distances = torch.linalg.vector_norm(steps, dim=1)
    edges = boundaries[:, 1] / boundaries[:, 0] + FAINT_EDGE
    inverse_areas = weights[:, 0] - weights[:, 1]  # the second has a minus sign
    return (distances.square() + 1e-6) * edges / inverse_areas**0.75
