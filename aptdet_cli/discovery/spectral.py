"""The paper's method: spectral clustering of each map for several K, then connected components."""

import torch
from torch import Tensor
from torch.nn import functional

from aptdet_cli.amp import frozen_precision
from aptdet_cli.discovery import regions
from aptdet_cli.discovery.embeddings import (
    for_each_map,
    leading_eigenvectors,
    normalised_affinity,
    within_cell_limit,
)
from aptdet_cli.discovery.regions import FeatureBatch, Regions

CLUSTER_COUNTS = (2, 4, 8, 16, 32)
TEMPERATURE = 0.1
LLOYD_STEPS = 8
CROWDING = 2.0
SAME_CONTENT, TOUCHING = 0.98, 0.5  # the cosine and the IoU from which two regions merge


def find_regions(batch: FeatureBatch, max_boxes: int, seed: int) -> Regions:
    clusterings = for_each_map(lambda maps: cluster_cells(within_cell_limit(maps), seed), batch.maps)
    return regions_of(batch, clusterings, max_boxes)


def cluster_cells(maps: Tensor, seed: int) -> Tensor:
    """[B, h, w, C] -> [B, len(CLUSTER_COUNTS), h, w] labels. All K share one set of eigenvectors."""
    with frozen_precision(maps.device):  # the affinities' products are half of the work
        affinity, scale = normalised_affinity(maps, TEMPERATURE)
    embedding = leading_eigenvectors(affinity, max(CLUSTER_COUNTS), seed) * scale
    labels = [_k_means(embedding[..., :count].contiguous()) for count in CLUSTER_COUNTS]
    return torch.stack(labels, dim=1).unflatten(2, maps.shape[1:3])


def _k_means(points: Tensor) -> Tensor:
    """[B, n, K] -> [B, n] labels of K clusters."""
    images, count = torch.arange(len(points), device=points.device), points.shape[2]
    # Clusters lie along nearly orthogonal directions, so each seed is the point least explained so far.
    unexplained, seeds = points.clone(), []
    for _ in range(count):
        farthest = torch.linalg.vector_norm(unexplained, dim=2).argmax(dim=1)
        seeds.append(points[images, farthest])
        direction = functional.normalize(unexplained[images, farthest], dim=1)[:, None]
        unexplained.addcmul_(unexplained @ direction.mT, direction, value=-1)
    centres = torch.stack(seeds, dim=1)
    labels = (points @ functional.normalize(centres, dim=2).mT).max(dim=2).indices
    for _ in range(LLOYD_STEPS):
        members = torch.zeros_like(points).scatter_(2, labels[..., None], 1.0).mT
        sizes = members.sum(dim=2, keepdim=True)
        centres = torch.where(sizes > 0, members @ points / sizes, centres)
        labels = (
            torch.baddbmm(centres.square().sum(dim=2)[:, None], points, centres.mT, alpha=-2).min(2).indices
        )
    return labels


def connected_components(labels: Tensor) -> Tensor:
    """[N, h, w] labels -> [N, h * w]: for each cell, the first cell of its 4-connected component."""
    height, width = labels.shape[1:]
    cells = torch.arange(height * width, device=labels.device).view(height, width)
    first = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
    second = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
    joined = labels.flatten(1)[:, first] == labels.flatten(1)[:, second]
    first, second = first * joined, second * joined  # the other pairs join cell 0 to itself
    roots = cells.flatten().repeat(len(labels), 1)
    while True:
        ours, theirs = roots.gather(1, first), roots.gather(1, second)
        merged = roots.scatter_reduce(1, ours.maximum(theirs), ours.minimum(theirs), "amin")
        for _ in range(3):  # follow chains of roots
            merged = merged.gather(1, merged)
        if torch.equal(merged, roots):
            return roots
        roots = merged


def regions_of(batch: FeatureBatch, clusterings: list[Tensor], max_boxes: int) -> Regions:
    """The best components of [B, K, h, w] clusterings, where others that repeat one count in its favour."""
    size = max(labels.shape[2:] for labels in clusterings)
    labels = torch.cat(
        [functional.interpolate(x.float(), size, mode="nearest-exact") for x in clusterings], 1
    )
    batch_size, voter_count, height, width = labels.shape
    roots = connected_components(labels.flatten(0, 1))  # [B * voters, h * w]
    cells = torch.arange(height * width, device=roots.device).expand_as(roots)
    rows, starts = (roots == cells).nonzero().unbind(1)  # of each component

    def over_cells(values: Tensor, reduction: str) -> Tensor:
        return torch.zeros_like(roots).scatter_reduce_(1, roots, values, reduction, include_self=False)[
            rows, starts
        ]

    x, y = cells % width, cells // width
    sides = [
        over_cells(x, "amin"),
        over_cells(y, "amin"),
        over_cells(x + 1, "amax"),
        over_cells(y + 1, "amax"),
    ]
    boxes = torch.stack(sides, dim=1).float()
    areas = over_cells(torch.ones_like(roots), "sum")
    scores = (areas / (height * width)) ** 0.25 * _has_detail(batch.pixels)[rows // voter_count]
    listed, scores = regions.shortlist(rows // voter_count, scores, batch_size)

    members = roots.int()[rows[listed]] == starts[listed, None]
    features = functional.interpolate(batch.maps[-1].permute(0, 3, 1, 2), size).flatten(2).mT
    descriptors = regions.pool_descriptors(members.float(), features)
    overlaps = regions.overlaps_of(boxes[listed])
    scores = scores * regions.agreement(overlaps, rows[listed] % voter_count, scores, voter_count)
    similar = (descriptors @ descriptors.mT >= SAME_CONTENT) & (overlaps >= TOUCHING)
    places, scores = regions.soft_nms(scores, overlaps.masked_fill(similar, 1), max_boxes, CROWDING)

    chosen = torch.arange(batch_size, device=places.device)[:, None], places
    scale = boxes.new_tensor([batch.pixels.shape[2] / width, batch.pixels.shape[1] / height] * 2)
    grid = cells[0].view(height, width).expand(batch_size, -1, -1)
    return Regions(boxes[listed][chosen] * scale, scores, descriptors[chosen], (grid, members[chosen]))


def _has_detail(pixels: Tensor) -> Tensor:
    """[B]. Features of one flat colour still differ by position, and would be clustered by that."""
    return (pixels != pixels[:, :1, :1]).flatten(1).any(dim=1)
