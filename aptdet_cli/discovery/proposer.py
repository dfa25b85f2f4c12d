"""From a stream of feature maps to a stream of proposals, by any method."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch

from aptdet_cli.boxes import Masks, Ragged
from aptdet_cli.discovery import selective_search, spectral, trees, workers
from aptdet_cli.discovery.masks import encode_masks
from aptdet_cli.discovery.regions import FeatureBatch
from aptdet_cli.formats.hdf5.features import ImageFeatures
from aptdet_cli.formats.hdf5.proposals import ImageProposals
from aptdet_cli.formats.hdf5.records import Skipped
from aptdet_cli.hardware import usable_cores

METHODS = {
    "trees": trees.find_regions,
    "spectral": spectral.find_regions,
    "selective-search": selective_search.find_regions,
}


@dataclass(frozen=True)
class Draft:
    """An image's proposals as they leave the device, with their masks still to be encoded."""

    proposals: ImageProposals
    masks: tuple[np.ndarray, np.ndarray] | None  # [h, w] labels, and [n, labels] booleans


def propose_regions(
    records: Iterable[ImageFeatures | Skipped],
    method: str,
    max_boxes: int,
    device: torch.device,
    batch_size: int | None,
    seed: int,
) -> Iterator[ImageProposals | Skipped]:
    if method == "selective-search":  # OpenCV has no GPU version of it
        device = torch.device("cpu")
    batch_size = workers.choose_batch_size(batch_size, device)
    find = partial(draft_proposals, method=method, max_boxes=max_boxes, device=device, seed=seed)
    with workers.processes(usable_cores()) as cpu, workers.threads(workers.GPU_THREADS) as gpu:
        finders = cpu if device.type == "cpu" else gpu
        windows = workers.windows(records, batch_size)
        drafts = finders.map(partial(workers.in_batches, find, _shapes, batch_size), windows)
        yield from cpu.map(finish, chain.from_iterable(drafts))


def _shapes(image: ImageFeatures) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in image.arrays.values())


def batch_of(images: list[ImageFeatures], device: torch.device) -> FeatureBatch:
    columns = zip(*(image.arrays.values() for image in images), strict=True)
    *maps, pixels = (torch.from_numpy(np.stack(arrays)).to(device) for arrays in columns)
    return FeatureBatch(pixels, [values.float() for values in maps])


def draft_proposals(
    images: list[ImageFeatures], method: str, max_boxes: int, device: torch.device, seed: int
) -> list[Draft]:
    batch = batch_of(images, device)
    found = METHODS[method](batch, max_boxes, seed)
    boxes, scores, descriptors = (
        x.cpu().numpy() for x in (found.boxes, found.scores, found.descriptors.half())
    )
    masks = found.masks and (found.masks[0].int().cpu().numpy(), found.masks[1].cpu().numpy())
    height, width = batch.pixels.shape[1:3]
    drafts = []
    for row, image in enumerate(images):
        count = np.count_nonzero(scores[row])
        corners = (boxes[row, :count].reshape(-1, 2, 2).astype(float) / (width, height) * image.size).round(2)
        xywh = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]]).round(2)
        no_masks = Masks(Ragged.of([b""] * count), np.zeros((count, 2), np.int32))
        proposals = ImageProposals(
            image.name, image.id, image.size, xywh, scores[row, :count], no_masks, descriptors[row, :count]
        )
        drafts.append(Draft(proposals, masks and (masks[0][row], masks[1][row, :count])))
    return drafts


def finish(draft: Draft | Skipped) -> ImageProposals | Skipped:
    if isinstance(draft, Skipped):
        return draft
    if draft.masks is None:
        return draft.proposals
    labels, members = draft.masks
    return replace(draft.proposals, masks=encode_masks(labels, members, (0, 0), labels.shape[::-1]))
