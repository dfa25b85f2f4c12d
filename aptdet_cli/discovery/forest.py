"""Agglomerative clustering of superpixels, for several trees of every image in a batch at once.

The trees are disjoint parts of one graph. In each round, all neighbours that are each other's cheapest
choice merge, so some 35 rounds of tensor operations replace thousands of single merges.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from aptdet_cli.discovery.superpixels import Superpixels, join_boundaries

FAINT_EDGE = 0.1  # added to edge strength, so that features still count where colours agree


@dataclass(frozen=True)
class Forest:
    """Every region of T trees, but for their roots."""

    owners: Tensor  # [rounds, T, B, S]: the slot that holds each superpixel as a round begins
    rounds: Tensor  # [R]: the round in which the region merged into a larger one
    slots: Tensor  # [R]: its position among T * B * S until then
    areas: Tensor  # [R]
    means: Tensor  # [R, M]: of the superpixels' traits
    boxes: Tensor  # [R, 4]: left, top, right, bottom
    boundaries: Tensor  # [R, 4]: those of `Superpixels`, summed over its outline within the image
    costs: Tensor  # [R]: of the merge that made it, and 0 for a single superpixel
    shared_lengths: Tensor  # [R]: of its boundary with the region that it merged with

    @property
    def fills(self) -> Tensor:
        """The share of its box that each region covers."""
        return self.areas / (self.boxes[:, 2:] - self.boxes[:, :2]).prod(dim=1)

    @property
    def trees(self) -> Tensor:
        return self.slots // self.owners[0, 0].numel()

    @property
    def images(self) -> Tensor:
        return self.slots // self.owners.shape[3] % self.owners.shape[2]

    def members(self, regions: Tensor) -> Tensor:
        """Regions [...] -> [..., S]: which superpixels of its image each one holds."""
        owners = self.owners[self.rounds[regions], self.trees[regions], self.images[regions]]
        return owners == self.slots[regions, None]


def grow_forest(superpixels: Superpixels, vectors: Tensor, traits: Tensor) -> Forest:
    """Merge by `vectors` [T, B, S, D], and average `traits` [B, S, M] over each region on the way."""
    trees, leaves, device = len(vectors), superpixels.areas.numel(), vectors.device
    count = trees * leaves
    vector = vectors.flatten(0, 2).clone()
    trait, extent = (values.flatten(0, 1).repeat(trees, 1) for values in (traits, superpixels.extents))
    area = superpixels.areas.flatten().repeat(trees)
    pairs = torch.cat([superpixels.neighbours + tree * leaves for tree in range(trees)], dim=1)
    boundaries = superpixels.boundaries.repeat(trees, 1)
    outline = boundaries.new_zeros(count, 4).index_add_(0, pairs.flatten(), boundaries.repeat(2, 1))
    successor = torch.arange(count, device=device)
    owner, cost, ended = successor, torch.zeros_like(area), []
    owners: list[Tensor] = []

    while not owners or len(boundaries):
        costs = _costs(pairs, boundaries, vector, area)
        chosen = _mutual_choices(pairs, costs, count)
        kept, absorbed = both = pairs[:, chosen]
        slots = both.flatten()
        owners.append(owner.int())
        seams = boundaries.index_select(0, chosen)
        states = (values.index_select(0, slots) for values in (area, trait, extent, outline, cost))
        ended.append([slots, *states, seams[:, 0].repeat(2)])

        share = (area[absorbed] / (area[kept] + area[absorbed]))[:, None]
        for means in (vector, trait):
            ours, theirs = means.index_select(0, kept), means.index_select(0, absorbed)
            means.index_copy_(0, kept, ours + share * (theirs - ours))
        cost[kept] = costs[chosen]
        area[kept] += area[absorbed]
        extent[kept] = torch.maximum(extent[kept], extent[absorbed])
        outline[kept] += outline[absorbed] - 2 * seams

        successor = successor.index_copy(0, absorbed, kept)
        owner = successor.take(owner)
        first, second = successor.take(pairs)
        apart = (first != second).nonzero()[:, 0]
        pairs, boundaries = join_boundaries(
            first.take(apart), second.take(apart), boundaries.index_select(0, apart), count
        )

    rounds = torch.cat([torch.full_like(regions[0], number) for number, regions in enumerate(ended)])
    slots, areas, means, extents, *others = (torch.cat(column) for column in zip(*ended, strict=True))
    boxes = torch.cat([0 - extents[:, :2], extents[:, 2:]], dim=1)
    return Forest(
        torch.stack(owners).view(-1, *vectors.shape[:3]), rounds, slots, areas, means, boxes, *others
    )


def _costs(pairs: Tensor, boundaries: Tensor, vector: Tensor, area: Tensor) -> Tensor:
    """Ward's cost with a softened size term, raised where a colour edge lies between the two."""
    difference = vector.index_select(0, pairs[0]).sub_(vector.index_select(0, pairs[1]))
    first, second = area.take(pairs)
    root = (first * second / (first + second)).sqrt()
    length, strength = boundaries[:, :2].unbind(1)
    return (difference.square_().sum(dim=1) + 1e-6) * root * root.sqrt() * (strength / length + FAINT_EDGE)


def _mutual_choices(pairs: Tensor, costs: Tensor, count: int) -> Tensor:
    """The positions of the pairs that are the cheapest of both their regions."""
    # Positive floats sort as their bits do. The position in the low half breaks ties.
    keys = (costs.view(torch.int32).long() << 32) + torch.arange(len(costs), device=costs.device)
    cheapest = keys.new_full((count,), torch.iinfo(torch.int64).max)
    cheapest.scatter_reduce_(0, pairs.flatten(), keys.repeat(2), "amin")
    first, second = cheapest.take(pairs)
    return (first == second).nonzero()[:, 0]
