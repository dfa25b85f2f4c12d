"""Merge trees over superpixels: several for every image of a batch, as disjoint parts of one graph.

Each tree puts its leaves in a dendrogram's order, so that every region is a span of them.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.discovery.merging import Merges, merge_regions
from aptdet_cli.discovery.superpixels import Superpixels


@dataclass(frozen=True)
class Forest:
    """Every region of T trees, but for their roots."""

    places: Tensor  # [T, B, S]: where each superpixel stands in the order of all T * B * S leaves
    starts: Tensor  # [R]: the place of the region's first leaf
    sizes: Tensor  # [R]: its number of leaves
    areas: Tensor  # [R]
    means: Tensor  # [R, M]: of the superpixels' traits
    boxes: Tensor  # [R, 4]: left, top, right, bottom
    boundaries: Tensor  # [R, 4]: those of `Superpixels`, summed over its outline within the image
    costs: Tensor  # [R]: of the merge that made it, and 0 for a single superpixel
    shared_lengths: Tensor  # [R]: of its boundary with the region that it merged with

    @cached_property
    def fills(self) -> Tensor:
        """The share of its box that each region covers."""
        return self.areas / (self.boxes[:, 2:] - self.boxes[:, :2]).prod(dim=1)

    @cached_property
    def trees(self) -> Tensor:
        return self.starts // self.places[0].numel()

    @cached_property
    def images(self) -> Tensor:
        return self.starts // self.places.shape[2] % self.places.shape[1]

    def members(self, regions: Tensor) -> Tensor:
        """Regions [...] -> [..., S]: which superpixels of its image each one holds."""
        places = self.places[self.trees[regions], self.images[regions]] - self.starts[regions, None]
        return (places >= 0) & (places < self.sizes[regions, None])


def grow_forest(superpixels: Superpixels, vectors: Tensor, traits: Tensor) -> Forest:
    """Merge by `vectors` [T, B, S, D], and average `traits` [B, S, M] over each region.

    Some image must have more than one superpixel.
    """
    trees, leaves, areas = len(vectors), superpixels.areas.numel(), superpixels.areas.flatten()
    slots = torch.arange(trees * leaves, device=vectors.device)
    pairs = (superpixels.neighbours + slots[::leaves, None, None]).flatten(0, 1)
    boundaries = superpixels.boundaries.repeat(trees, 1)
    merges = merge_regions(pairs, boundaries, vectors.flatten(0, 2), areas.repeat(trees))

    places = _dendrogram_order(merges, slots.view(-1, vectors.shape[2]))
    order = torch.empty_like(slots).index_copy_(0, places, slots)
    firsts, sizes = merges.pairs.flatten(), merges.sizes.flatten().long()
    starts, offsets = places.take(firsts), sizes.cumsum(dim=0) - sizes
    shifts = (starts - offsets).repeat_interleave(sizes, output_size=int(sizes.sum()))
    held = order.index_select(0, shifts.add_(torch.arange(len(shifts), device=slots.device)))
    # `held` lists the leaves of one region after another.
    weighted = torch.cat([areas[:, None], traits.flatten(0, 1) * areas[:, None]], dim=1)
    sums = functional.embedding_bag(held, weighted.repeat(trees, 1), offsets, mode="sum")
    extents = superpixels.extents.flatten(0, 1).repeat(trees, 1)
    extents = functional.embedding_bag(held, extents, offsets, mode="max")

    # An outline is those of the leaves, less both sides of the seam by which each but the first joined.
    seams = boundaries.new_zeros(len(slots), 4).index_copy_(0, merges.pairs[:, 1], 2 * merges.seams)
    outlines = torch.zeros_like(seams).index_add_(0, pairs.T.flatten(), boundaries.repeat(2, 1)).sub_(seams)
    running = functional.pad(outlines.index_select(0, order).T.contiguous().double().cumsum(dim=1), (1, 0))
    outlines = (running[:, starts + sizes] - running[:, starts]).T.float() + seams.index_select(0, firsts)
    return Forest(
        places.view(vectors.shape[:3]),
        starts,
        sizes,
        sums[:, 0],
        sums[:, 1:] / sums[:, :1],
        torch.cat([0 - extents[:, :2], extents[:, 2:]], dim=1),
        outlines,
        _earlier_costs(merges),
        merges.seams[:, :1].expand(-1, 2).flatten(),
    )


def _dendrogram_order(merges: Merges, slots: Tensor) -> Tensor:
    """The places of [trees, S] leaves, where an absorbed region follows the one that absorbed it."""
    kept, absorbed = merges.pairs.T
    roots = slots[:, :1].expand_as(slots).flatten()
    parents = roots.index_copy(0, absorbed, kept)
    distances = (slots.flatten() - roots).index_copy_(0, absorbed, merges.sizes[:, 0].long())
    for _ in range(slots.shape[1].bit_length()):  # each step doubles the way up to the root
        distances, parents = distances + distances.index_select(0, parents), parents.index_select(0, parents)
    return roots + distances


def _earlier_costs(merges: Merges) -> Tensor:
    """[2 * M]: for both regions of each merge, the cost of the last one in which it took part, or 0."""
    regions, order = merges.pairs.flatten().sort(stable=True)
    costs = merges.costs.take(order[:-1] // 2) * (regions[1:] == regions[:-1])
    return costs.new_zeros(len(order)).index_copy_(0, order[1:], costs)
