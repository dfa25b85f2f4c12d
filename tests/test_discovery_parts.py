"""The pieces of `propose`, against SciPy, scikit-learn and torchvision."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.cluster import SpectralClustering
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import scaled_dot_product_attention
from torchvision.ops import box_iou, masks_to_boxes

from aptdet_cli.amp import _HeadByHead
from aptdet_cli.discovery import embeddings, regions, spectral
from aptdet_cli.discovery.forest import grow_forest
from aptdet_cli.discovery.superpixels import find_superpixels


@pytest.fixture(params=range(3), autouse=True)
def seed(request):
    torch.manual_seed(request.param)


def patchwork(kinds):
    """[1, 20, 24, 32] maps of noisy cells, and the [20, 24] kind of each."""
    truth = torch.arange(20 * 24).view(20, 24) * kinds // (20 * 24)
    return (torch.randn(kinds, 32)[truth] + 0.4 * torch.randn(20, 24, 32) + 0.7)[None], truth


def test_leading_eigenvectors_span_those_of_a_full_decomposition():
    affinity, _ = embeddings.normalised_affinity(patchwork(8)[0], spectral.TEMPERATURE)
    ours, exact = embeddings.leading_eigenvectors(affinity, 8, 0), torch.linalg.eigh(affinity)[1][..., -8:]
    assert torch.linalg.svdvals(ours.mT @ exact).min() > 0.999


def test_spectral_clusters_equal_scikit_learns():
    maps, _ = patchwork(8)
    affinity = embeddings.affinities(maps, spectral.TEMPERATURE)[0].double()
    reference = SpectralClustering(8, affinity="precomputed", random_state=0)
    ours = spectral.cluster_cells(maps, 0)[0, spectral.CLUSTER_COUNTS.index(8)]
    assert adjusted_rand_score(ours.flatten(), reference.fit_predict((affinity + affinity.T).numpy())) > 0.99


def test_connected_components_equal_scipys():
    labels = torch.randint(2, (17, 23))
    inside, count = ndimage.label(labels)
    expected = np.where(labels, inside, count + ndimage.label(1 - labels)[0])
    assert adjusted_rand_score(spectral.connected_components(labels[None])[0], expected.ravel()) == 1


def test_overlaps_equal_torchvisions():
    corners = torch.rand(30, 2) * 50
    boxes = torch.cat([corners, corners + 1 + torch.rand(30, 2) * 50], dim=1)
    torch.testing.assert_close(regions.overlaps_of(boxes[None])[0], box_iou(boxes, boxes))


def test_a_regions_box_and_area_are_those_of_its_connected_pixels():
    superpixels = find_superpixels(torch.rand(2, 3, 40, 56))
    forest = grow_forest(superpixels, torch.randn(2, *superpixels.colours.shape), superpixels.colours)
    members = forest.members(torch.arange(len(forest.areas)))
    masks = torch.stack([held[superpixels.labels[i]] for held, i in zip(members, forest.images, strict=True)])
    assert torch.equal(masks.sum(dim=(1, 2)).float(), forest.areas)
    assert torch.equal(masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1]), forest.boxes)
    assert all(ndimage.label(mask, np.ones((3, 3)))[1] == 1 for mask in masks)


def test_a_regions_outline_is_its_boundary_with_the_other_superpixels():
    superpixels = find_superpixels(torch.rand(1, 3, 40, 56))
    forest = grow_forest(superpixels, torch.randn(2, *superpixels.colours.shape), superpixels.colours)
    members = forest.members(torch.arange(len(forest.areas)))
    crossing = members[:, superpixels.neighbours].sum(dim=2) == 1
    torch.testing.assert_close(
        forest.boundaries, crossing.float() @ superpixels.boundaries, atol=1e-3, rtol=0
    )
    assert torch.equal(forest.costs > 0, members.sum(dim=1) > 1)


def test_attention_head_by_head_equals_torchs():
    parts, mask = torch.randn(3, 2, 4, 50, 16), torch.rand(50, 50) > 0.5
    with _HeadByHead():
        plain, masked = (
            scaled_dot_product_attention(*parts),
            scaled_dot_product_attention(*parts, attn_mask=mask),
        )
    torch.testing.assert_close(plain.float(), scaled_dot_product_attention(*parts), atol=0.03, rtol=0.02)
    assert torch.equal(masked, scaled_dot_product_attention(*parts, attn_mask=mask))
