"""From a stream of feature maps to a stream of proposals, by any method."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from aptdet_cli.boxes import Masks, Ragged
from aptdet_cli.boxes.tiles import cut_by_seam
from aptdet_cli.discovery import embeddings, seams, selective_search, spectral, trees, workers
from aptdet_cli.discovery.masks import encode_masks
from aptdet_cli.discovery.regions import FeatureBatch
from aptdet_cli.formats.hdf5.features import ImageFeatures, Tile
from aptdet_cli.formats.hdf5.proposals import ImageProposals
from aptdet_cli.formats.hdf5.records import Skipped
from aptdet_cli.hardware import usable_cores

METHODS = {
    "trees": trees.find_regions,
    "spectral": spectral.find_regions,
    "selective-search": selective_search.find_regions,
}
SEAM_MARGIN = 2  # pixels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A view's regions as they leave the device: in its own pixels, with masks still to be encoded."""

    image: tuple[str, int | str, tuple[int, int]]  # name, id and size
    tile: Tile | None
    size: tuple[int, int]  # the view's width and height
    boxes: np.ndarray  # [K, 4] corners
    scores: np.ndarray  # [K], and 0 in unused places
    descriptors: np.ndarray  # [K, C]
    masks: tuple[np.ndarray, np.ndarray] | None  # [h, w] labels, and [K, labels] booleans


def propose_regions(
    records: Iterable[ImageFeatures | Skipped],
    method: str,
    max_boxes: int | None,
    device: torch.device,
    batch_size: int | None,
    seed: int,
) -> Iterator[ImageProposals | Skipped]:
    if device.type == "mps" or (method == "selective-search" and device.type != "cpu"):
        log.info("%s runs on the CPU, as it needs what %s lacks", method, device.type)  # float64, or OpenCV
        device = torch.device("cpu")
    batch_size, count = workers.choose_batch_size(batch_size, device), max_boxes or seams.DEFAULT_BOXES
    find = partial(draft_proposals, method=method, max_boxes=count, device=device, seed=seed)
    with workers.processes(usable_cores()) as cpu, workers.threads(workers.GPU_THREADS) as gpu:
        if device.type == "cpu":  # one trip to a worker, and not two
            views = cpu.map_batches(partial(_finished, find), records, _shapes, batch_size)
        else:
            embeddings.load_linalg(device)
            views = cpu.map(finish, gpu.map_batches(find, records, _shapes, batch_size))
        yield from seams.join_views(views, max_boxes)


def _finished(find: partial[list[Draft]], images: list[ImageFeatures]) -> list[seams.View | Skipped]:
    return [finish(draft) for draft in find(images)]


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
    masks = None
    if found.masks:
        labels, members = found.masks
        labels = labels.short() if members.shape[2] < 2**15 else labels.int()  # most of what workers are sent
        masks = labels.cpu().numpy(), members.cpu().numpy()
    height, width = batch.pixels.shape[1:3]
    return [
        Draft(
            (image.name, image.id, image.size),
            image.tile,
            (width, height),
            boxes[row],
            scores[row],
            descriptors[row],
            masks and (masks[0][row], masks[1][row]),
        )
        for row, image in enumerate(images)
    ]


def finish(draft: Draft | Skipped) -> seams.View | Skipped:
    """The view's proposals in the image's own pixels, without those that a seam cuts."""
    if isinstance(draft, Skipped):
        return draft
    tile = draft.tile or Tile(0, 0, *draft.size)
    origin = np.array([tile.left, tile.top] * 2)
    boxes = draft.boxes.astype(float) + origin
    cut = cut_by_seam(boxes, origin + np.array([0, 0, *draft.size]), tile.grid, SEAM_MARGIN)
    kept = (draft.scores > 0) & ~cut
    corners = (boxes[kept].reshape(-1, 2, 2) / tile.grid * draft.image[2]).round(2)
    xywh = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]]).round(2)
    if draft.masks is None:
        masks = Masks(Ragged.of([b""] * len(xywh)), np.zeros((len(xywh), 2), np.int32))
    else:
        labels, members = draft.masks
        masks = encode_masks(labels, members[kept], _in_cells(tile, labels.shape, draft.size))
    return draft.tile, ImageProposals(*draft.image, xywh, draft.scores[kept], masks, draft.descriptors[kept])


def _in_cells(tile: Tile, shape: tuple[int, ...], size: tuple[int, int]) -> Tile:
    """The tile's place, counted in the [h, w] cells that cover its `size`."""
    cells, pixels = np.array(shape[::-1]), np.array(size)
    grid = np.rint(cells * tile.grid / pixels).astype(int)
    corner = np.rint(cells * tile[:2] / pixels).astype(int).clip(max=grid - cells)
    return Tile(*corner.tolist(), *grid.tolist())
