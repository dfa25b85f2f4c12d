"""What `propose` costs a GPU, and that its batched merging is the plain one."""

import numpy as np
import pytest
import torch
from emulated_gpu import GPU, emulated_gpu

from aptdet_cli.discovery.merging import FAINT_EDGE, merge_regions
from aptdet_cli.discovery.proposer import draft_proposals
from aptdet_cli.discovery.superpixels import find_superpixels
from aptdet_cli.formats.hdf5.features import ImageFeatures

BATCH = 32
# Of one image of the batch. Larger images take more rounds of merging: see docs/gpus.md.
MOST_LAUNCHES, MOST_WAITS = {"trees": 70, "spectral": 50}, 1


def noise(random):
    maps = list(random.standard_normal((3, 4, 6, 32)).astype(np.float16))
    return ImageFeatures("noise", 0, (84, 56), maps, random.integers(256, size=(56, 84, 3), dtype=np.uint8))


@pytest.mark.parametrize("method", MOST_LAUNCHES)
@torch.inference_mode()
def test_a_batch_takes_few_launches_and_waits(method):
    random = np.random.default_rng(0)
    with emulated_gpu() as counts:
        drafts = draft_proposals([noise(random) for _ in range(BATCH)], method, 100, GPU, seed=0)
    assert all(draft.scores.any() for draft in drafts)
    assert counts.launches.total() <= BATCH * MOST_LAUNCHES[method], counts.launches.most_common(9)
    assert counts.waits.total() <= BATCH * MOST_WAITS, counts.waits


def plain_merges(pairs, boundaries, vectors, areas):
    """Reciprocal nearest neighbours, one pair at a time."""
    regions = {name: [name] for name in range(len(areas))}
    edges, merges = dict(zip(map(tuple, pairs.tolist()), boundaries, strict=True)), []

    def cost(pair):
        ours, theirs = (np.average(vectors[regions[n]], 0, areas[regions[n]]) for n in pair)
        size = 1 / sum(1 / areas[regions[n]].sum() for n in pair)
        return (
            (np.square(ours - theirs).sum() + 1e-6)
            * size**0.75
            * (edges[pair][1] / edges[pair][0] + FAINT_EDGE)
        )

    while edges:
        best = {name: pair for pair in sorted(edges, key=cost, reverse=True) for name in pair}
        chosen = {high: low for low, high in edges if best[low] == best[high]}
        for high, low in chosen.items():
            regions[low] += regions.pop(high)
            merges.append((low, high))
        pieces, edges = edges, {}
        for pair, boundary in pieces.items():
            low, high = sorted(chosen.get(name, name) for name in pair)
            if low != high:
                edges[low, high] = edges.get((low, high), 0) + boundary
    return sorted(merges)


@pytest.mark.parametrize("seed", range(2))
def test_both_devices_merge_as_a_plain_loop_does(seed):
    torch.manual_seed(seed)
    superpixels = find_superpixels(torch.rand(1, 3, 48, 64))
    areas = superpixels.areas[0]
    graph = superpixels.neighbours, superpixels.boundaries, torch.randn(len(areas), 4), areas
    with emulated_gpu():
        on_gpu = merge_regions(*(values.to(GPU) for values in graph)).pairs.tolist()
    expected = plain_merges(*(values.numpy() for values in graph))
    assert sorted(map(tuple, on_gpu)) == sorted(map(tuple, merge_regions(*graph).pairs.tolist())) == expected


def test_vectors_that_are_no_numbers_still_merge():
    superpixels = find_superpixels(torch.rand(1, 3, 30, 30, generator=torch.Generator().manual_seed(0)))
    areas = superpixels.areas[0]
    vectors = torch.full((len(areas), 2), torch.nan)
    assert (
        len(merge_regions(superpixels.neighbours, superpixels.boundaries, vectors, areas).pairs)
        == len(areas) - 1
    )
