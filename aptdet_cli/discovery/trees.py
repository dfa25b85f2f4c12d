"""The default method: regions of several merge trees, ranked by how much each looks like an object."""

from functools import partial

import torch
from torch import Tensor

from aptdet_cli.discovery import regions
from aptdet_cli.discovery.embeddings import diffusion_map, for_each_map, principal_components
from aptdet_cli.discovery.forest import Forest, grow_forest
from aptdet_cli.discovery.objectness import log_objectness, log_size, traits_of
from aptdet_cli.discovery.regions import FeatureBatch, Regions
from aptdet_cli.discovery.superpixels import find_superpixels, opponent_colours

DIMENSIONS = 32
TEMPERATURE = 0.2
AGREEMENT_POWER = (0.8, 0.39)  # as in `objectness.POWERS`
CROWDING = 1.4
HALF_SCORE = -1.0  # the log objectness that scores 0.5
SOFTENING = 0.4  # training weighs boxes by score, and should hear more than each image's best few
# A box's margin in pixels: its limit, and what each e-fold of distinctness and of raggedness adds.
WIDEST_MARGIN, DISTINCT_MARGIN, RAGGED_MARGIN = 3.0, 2.2, 3.9
# Each tree's view of the features, and the weights of colour and of texture beside it.
TREES = (
    ("keys", 1.5, 0.0),
    ("keys", 5.0, 0.0),
    ("output", 1.5, 6.0),
    ("early", 2.5, 3.0),
    ("diffusion", 0.7, 0.0),
    ("diffusion", 2.5, 2.0),
)


def find_regions(batch: FeatureBatch, max_boxes: int, seed: int) -> Regions:
    colours = opponent_colours(batch.pixels)
    superpixels = find_superpixels(colours)
    if not len(superpixels.boundaries):
        return regions.no_regions(batch)
    views = _views(batch.maps, seed)
    samples = {name: superpixels.sample(view) for name, view in views.items()}
    vectors = [
        torch.cat([samples[view], colour * superpixels.colours, texture * superpixels.textures[..., None]], 2)
        for view, colour, texture in TREES
    ]
    traits = traits_of(superpixels, batch.maps[-1], views["output"])
    forest = grow_forest(superpixels, torch.stack(vectors), traits)

    odds = (log_objectness(forest, colours, views["output"]) - HALF_SCORE).exp()
    listed, odds = regions.shortlist(forest.images, odds, len(batch.pixels))
    # Widened, or a pixel's difference would part small boxes.
    overlaps = regions.overlaps_of(regions.widened(forest.boxes[listed], 1))
    power = AGREEMENT_POWER[0] + AGREEMENT_POWER[1] * log_size(forest.areas[listed])
    agreed = odds * regions.agreement(overlaps, forest.trees[listed], odds, len(TREES)) ** power.clamp(min=0)
    places, chosen_odds = regions.soft_nms(agreed, overlaps, max_boxes, CROWDING)

    chosen = listed.gather(1, places)
    boxes = regions.widened(forest.boxes[chosen], _margins(forest, chosen))
    height, width = colours.shape[2:]
    boxes[..., 0::2].clamp_(0, width)
    boxes[..., 1::2].clamp_(0, height)
    members = forest.members(chosen)
    features = superpixels.sample(batch.maps[-1])
    descriptors = regions.pool_descriptors(members * superpixels.areas[:, None], features)
    scores = (SOFTENING * chosen_odds.log()).sigmoid()
    return Regions(boxes, scores, descriptors, (superpixels.labels, members))


def _margins(forest: Forest, chosen: Tensor) -> Tensor:
    """[B, K, 1] pixels by which boxes reach past their regions.

    A region ends halfway up its edge and loses faint limbs, most of all where it is ragged. People draw
    outside both, and more loosely round a thing that stands alone than round one of a crowd.
    """
    distinctness = forest.means[chosen][..., -DIMENSIONS:].square().sum(dim=2).clamp(max=1.3) + 0.05
    margins = DISTINCT_MARGIN * distinctness.log() - RAGGED_MARGIN * forest.fills[chosen].log()
    return margins.clamp(0, WIDEST_MARGIN)[..., None]


def _views(maps: list[Tensor], seed: int) -> dict[str, Tensor]:
    """[B, h, w, DIMENSIONS] each. A CNN has no keys: its last map but one takes their place."""
    named = {"early": maps[0], "keys": maps[max(0, len(maps) - 2)], "output": maps[-1]}
    reduced = for_each_map(partial(principal_components, count=DIMENSIONS, seed=seed), [*named.values()])
    views = dict(zip(named, reduced, strict=True))
    return views | {"diffusion": diffusion_map(views["keys"], DIMENSIONS, TEMPERATURE, seed)}
