"""Zoom, flip, crop, mosaic, copy-paste and colour, applied alike to pixels, maps, boxes and masks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.ops import box_area
from torchvision.transforms.v2 import functional as colour

from aptdet_cli.data.feature_cache import Photo
from aptdet_cli.recipes.schema import Augment

LEAST_VISIBLE = 0.3  # of its box; an object cut to less is ignored, like a crowd
LEAST_SIDE = 1.0  # pixels
MOSAIC_ZOOM = 0.7  # a tile shows a quarter of the sample, so its image shrinks to keep objects whole
MOST_PASTED = 5
GREY = 114


@dataclass(frozen=True)
class Source:
    """A photo with its labels."""

    photo: Photo
    boxes: Tensor  # [n, 4] x1 y1 x2 y2, as shares of the image's width and height
    labels: Tensor  # [n]
    weights: Tensor  # [n]
    crowd: Tensor  # [n] bool
    mask: Callable[[int], np.ndarray | None] | None  # decodes one box's mask; None if masks are unwanted


@dataclass
class Sample:
    pixels: Tensor  # [3, H, W] uint8
    maps: Tensor | None  # [C, H / stride, W / stride]
    boxes: Tensor  # [n, 4] x1 y1 x2 y2 in pixels
    labels: Tensor  # [n]
    weights: Tensor  # [n]
    crowd: Tensor  # [n] bool
    masks: Tensor | None  # [n, H, W] bool


def augment(draw: Callable[[], Source], settings: Augment, unit: int, rng: np.random.Generator) -> Sample:
    """A training sample from as many sources as it needs. Every cut falls on a multiple of `unit`."""
    first = draw()
    zoomed = _zoomed_size(first, settings, 1.0, unit, rng)
    width, height = (max(1, round(settings.crop / unit)) * unit,) * 2 if settings.crop else zoomed
    sample = _blank(first, width, height)
    if rng.random() < settings.mosaic and min(width, height) >= 2 * unit:
        x, y = (round(rng.uniform(0.3, 0.7) * side / unit) * unit for side in (width, height))
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        for source, tile in zip([first, draw(), draw(), draw()], tiles, strict=True):
            size = _zoomed_size(source, settings, MOSAIC_ZOOM, unit, rng)
            _place(source, size, rng.random() < settings.flip, sample, tile, unit, rng)
    else:
        _place(first, zoomed, rng.random() < settings.flip, sample, (0, 0, width, height), unit, rng)
    if rng.random() < settings.copy_paste:
        source, donor = draw(), _blank(first, width, height)
        size = _zoomed_size(source, settings, MOSAIC_ZOOM, unit, rng)
        _place(source, size, rng.random() < settings.flip, donor, (0, 0, width, height), unit, rng)
        _paste_objects(donor, sample, rng)
    if rng.random() < settings.colour:
        for adjust in (colour.adjust_brightness, colour.adjust_contrast, colour.adjust_saturation):
            sample.pixels = adjust(sample.pixels, rng.uniform(0.6, 1.4))
    return sample


def _zoomed_size(
    source: Source, settings: Augment, factor: float, unit: int, rng: np.random.Generator
) -> tuple[int, int]:
    zoom = factor * rng.uniform(*settings.scale)
    height, width = (max(1, round(side * zoom / unit)) * unit for side in source.photo.pixels.shape[1:])
    return width, height


def _stride(photo: Photo | Sample) -> int:
    return 1 if photo.maps is None else photo.pixels.shape[1] // photo.maps.shape[1]


def _blank(like: Source, width: int, height: int) -> Sample:
    maps, stride = like.photo.maps, _stride(like.photo)
    if maps is not None:
        maps = maps.new_zeros(height // stride, width // stride, len(maps)).permute(2, 0, 1)
    masks = None if like.mask is None else torch.zeros(0, height, width, dtype=torch.bool)
    pixels = torch.full((height, width, 3), GREY, dtype=torch.uint8).permute(2, 0, 1)
    return Sample(pixels, maps, like.boxes[:0], like.labels[:0], like.weights[:0], like.crowd[:0], masks)


def _place(
    source: Source,
    size: tuple[int, int],
    flip: bool,
    sample: Sample,
    tile: tuple[int, int, int, int],
    unit: int,
    rng: np.random.Generator,
) -> None:
    """Resize the source to `size`, and add to the sample what shows of it through the tile."""
    width, height = size
    shown_width, shown_height = min(width, tile[2] - tile[0]), min(height, tile[3] - tile[1])

    def anywhere(spare: int) -> int:
        return int(rng.integers(spare // unit + 1)) * unit

    left, top = anywhere(width - shown_width), anywhere(height - shown_height)  # in the source
    x = tile[0] + anywhere(tile[2] - tile[0] - shown_width)  # in the sample
    y = tile[1] + anywhere(tile[3] - tile[1] - shown_height)

    def copy(plane: Tensor, canvas: Tensor, stride: int) -> None:
        shape = (height // stride, width // stride)
        batch = plane.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # torch's fast path wants these strides
        plane = interpolate(batch, shape, mode="bilinear", antialias=stride == 1)[0]
        w, h = shown_width // stride, shown_height // stride
        cut = plane.narrow(1, top // stride, h).narrow(2, left // stride, w)
        canvas.narrow(1, y // stride, h).narrow(2, x // stride, w).copy_(cut.flip(2) if flip else cut)

    copy(source.photo.pixels, sample.pixels, 1)
    if source.photo.maps is not None and sample.maps is not None:
        copy(source.photo.maps, sample.maps, _stride(sample))

    whole = source.boxes * torch.tensor([width, height] * 2) - torch.tensor([left, top] * 2)
    boxes = whole.clamp(min=0).minimum(torch.tensor([shown_width, shown_height] * 2))
    if flip:
        boxes[:, [0, 2]] = shown_width - boxes[:, [2, 0]]
    kept = (boxes[:, 2:] - boxes[:, :2] >= LEAST_SIDE).all(dim=1)
    # An object that fills the tile is worth learning, however much of it lies outside.
    cut_off = box_area(boxes) < LEAST_VISIBLE * box_area(whole).clamp(max=shown_width * shown_height)
    sample.boxes = torch.cat([sample.boxes, boxes[kept] + torch.tensor([x, y] * 2)])
    sample.labels = torch.cat([sample.labels, source.labels[kept]])
    sample.weights = torch.cat([sample.weights, source.weights[kept]])
    sample.crowd = torch.cat([sample.crowd, (source.crowd | cut_off)[kept]])

    if source.mask is not None and sample.masks is not None:
        masks = np.zeros((int(kept.sum()), *sample.pixels.shape[1:]), bool)
        down = (top + np.arange(shown_height) + 0.5) / height
        across = (left + np.arange(shown_width)[:: -1 if flip else 1] + 0.5) / width
        for mask, row in zip(masks, kept.nonzero()[:, 0].tolist(), strict=True):
            if (grid := source.mask(row)) is not None:
                rows, columns = (down * grid.shape[0]).astype(int), (across * grid.shape[1]).astype(int)
                mask[y : y + shown_height, x : x + shown_width] = grid[:, columns][rows]
        sample.masks = torch.cat([sample.masks, torch.from_numpy(masks)])


def _paste_objects(donor: Sample, sample: Sample, rng: np.random.Generator) -> None:
    """Lay a few of the donor's objects over the sample: by their masks, or else as rectangles."""
    chosen = torch.from_numpy(rng.permutation(np.flatnonzero(~donor.crowd.numpy()))[:MOST_PASTED])
    cover = torch.zeros(sample.pixels.shape[1:], dtype=torch.bool)
    for row in chosen:
        if donor.masks is not None and donor.masks[row].any():
            cover |= donor.masks[row]
        else:
            cover[_window(donor.boxes[row])] = True
    sample.pixels = torch.where(cover, donor.pixels, sample.pixels)
    if donor.maps is not None and sample.maps is not None:
        centres = slice(_stride(sample) // 2, None, _stride(sample))
        sample.maps = torch.where(cover[centres, centres], donor.maps, sample.maps)
    covered = torch.tensor([cover[_window(box)].float().mean() for box in sample.boxes])
    sample.boxes = torch.cat([sample.boxes, donor.boxes[chosen]])
    sample.labels = torch.cat([sample.labels, donor.labels[chosen]])
    sample.weights = torch.cat([sample.weights, donor.weights[chosen]])
    sample.crowd = torch.cat([sample.crowd | (covered > 1 - LEAST_VISIBLE), donor.crowd[chosen]])
    if donor.masks is not None and sample.masks is not None:
        sample.masks = torch.cat([sample.masks & ~cover, donor.masks[chosen]])


def _window(box: Tensor) -> tuple[slice, slice]:
    x1, y1, x2, y2 = box.round().int().tolist()
    return slice(y1, y2), slice(x1, x2)
