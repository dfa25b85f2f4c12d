"""The default method: regions of several merge trees, ranked by how much each looks like an object."""

import torch
from torch import Tensor

from aptdet_cli.discovery import regions
from aptdet_cli.discovery.embeddings import diffusion_map, principal_components
from aptdet_cli.discovery.forest import grow_forest
from aptdet_cli.discovery.objectness import objectness, traits_of
from aptdet_cli.discovery.regions import Batch, Regions
from aptdet_cli.discovery.superpixels import find_superpixels

DIMENSIONS = 32
TEMPERATURE = 0.2
MASK_STEP = 2  # masks keep every second pixel
HALF_SCORE = 0.01  # the merit that scores 0.5
# Each tree's view of the features, and the weight of colour beside it.
TREES = (
    ("keys", 1.5),
    ("keys", 5.0),
    ("output", 1.5),
    ("early", 2.5),
    ("diffusion", 0.7),
    ("diffusion", 3.0),
)


def find_regions(batch: Batch, max_boxes: int, seed: int) -> Regions:
    superpixels = find_superpixels(batch.pixels)
    views = _views(batch.maps, seed)
    samples = {name: superpixels.sample(view) for name, view in views.items()}
    vectors = [torch.cat([samples[view], weight * superpixels.colours], dim=2) for view, weight in TREES]
    forest = grow_forest(superpixels, torch.stack(vectors), traits_of(superpixels, samples["keys"]))
    if not len(forest.slots):
        return regions.no_regions(batch)

    merits = objectness(forest, views["keys"], *batch.pixels.shape[1:3])
    listed, merits = regions.shortlist(forest.images, merits, len(batch.pixels))
    overlaps = regions.overlaps_of(forest.boxes[listed])
    merits = merits * regions.agreement(overlaps, forest.trees[listed], merits, len(TREES)) ** 1.5
    places, merits = regions.choose(merits, overlaps, max_boxes)

    chosen = listed.gather(1, places)
    members = forest.members(chosen)
    features = superpixels.sample(batch.maps[-1])
    descriptors = regions.pool_descriptors(members * superpixels.areas[:, None], features)
    labels = superpixels.labels[:, ::MASK_STEP, ::MASK_STEP]
    return Regions(forest.boxes[chosen], merits / (merits + HALF_SCORE), descriptors, (labels, members))


def _views(maps: list[Tensor], seed: int) -> dict[str, Tensor]:
    """[B, h, w, DIMENSIONS] each. A CNN has no keys: its last map but one takes their place."""
    named = {"early": maps[0], "keys": maps[max(0, len(maps) - 2)], "output": maps[-1]}
    views = {name: principal_components(values, DIMENSIONS, seed) for name, values in named.items()}
    return views | {"diffusion": diffusion_map(views["keys"], DIMENSIONS, TEMPERATURE, seed)}
