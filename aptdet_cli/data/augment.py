"""Zoom, flip, crop, mosaic, stitch, copy-paste and colour, applied alike to pixels, maps, boxes and masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.ops import box_area
from torchvision.transforms.v2 import functional as colour

from aptdet_cli.data.scale import LEAST_SIDE
from aptdet_cli.detectors.box_ops import crop_masks, paste_masks
from aptdet_cli.detectors.interface import MASK_SIDE
from aptdet_cli.recipes.schema import Augment

LEAST_VISIBLE = 0.3  # of its box; an object cut to less is ignored, like a crowd
MOSAIC_ZOOM = 0.7  # a tile shows a quarter of the sample, so its image shrinks to keep objects whole
MOST_PASTED = 5
MOST_ROWS, SUREST_STITCHED = 4, 8  # of a stitched grid; and of each image's boxes, with any that are as sure
GREY = 114
# DETR's crop: an image is brought to one of these short sides, and each side of the cut is in this range.
DETR_SHORT_SIDES, DETR_CROP_SIDES = (400, 500, 600), (384, 600)


@dataclass
class Objects:
    boxes: Tensor  # [n, 4] x1 y1 x2 y2 in pixels
    labels: Tensor  # [n]
    weights: Tensor  # [n]
    crowd: Tensor  # [n] bool
    masks: Tensor | None = None  # [n, MASK_SIDE, MASK_SIDE] bool, each spanning its box

    def __getitem__(self, rows: Tensor | slice) -> "Objects":
        return replace(self, **{name: column[rows] for name, column in self.columns().items()})

    def __add__(self, other: "Objects") -> "Objects":
        theirs = other.columns()
        return replace(
            self, **{name: torch.cat([ours, theirs[name]]) for name, ours in self.columns().items()}
        )

    def columns(self) -> dict[str, Tensor]:
        return {name: column for name, column in vars(self).items() if column is not None}


@dataclass
class Sample:
    pixels: Tensor  # [3, H, W] uint8
    maps: Tensor | None  # [C, H / stride, W / stride] float16
    objects: Objects
    names: list[str] = field(default_factory=list)  # of the images in it
    broken: dict[str, str] = field(default_factory=dict)  # images that were passed over, and why

    @property
    def stride(self) -> int:
        return 1 if self.maps is None else self.pixels.shape[1] // self.maps.shape[1]


def augment(
    draw: Callable[[], Sample],
    settings: Augment,
    unit: int,
    rng: np.random.Generator,
    shrink: float = MOSAIC_ZOOM,
) -> Sample:
    """A training sample from as many sources as it needs. Every cut falls on a multiple of `unit`."""
    if settings.random_crop:
        draw = partial(_random_crop, draw, settings.random_crop, unit, rng)

    def zoomed_size(source: Sample, factor: float) -> tuple[int, int]:
        zoom = factor * rng.uniform(*settings.scale)
        height, width = (max(1, round(side * zoom / unit)) * unit for side in source.pixels.shape[1:])
        return width, height

    first = draw()
    zoomed = zoomed_size(first, 1.0)
    width, height = (max(1, round(settings.crop / unit)) * unit,) * 2 if settings.crop else zoomed
    sample = _blank(first, width, height)
    if settings.stitch and rng.random() < settings.stitch and min(width, height) >= MOST_ROWS * unit:
        _stitch(first, draw, settings.flip, sample, unit, rng)
    elif rng.random() < settings.mosaic and min(width, height) >= 2 * unit:
        x, y = (round(rng.uniform(0.3, 0.7) * side / unit) * unit for side in (width, height))
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        for source, tile in zip([first, draw(), draw(), draw()], tiles, strict=True):
            _place(source, zoomed_size(source, shrink), rng.random() < settings.flip, sample, tile, unit, rng)
    else:
        _place(first, zoomed, rng.random() < settings.flip, sample, (0, 0, width, height), unit, rng)
    if rng.random() < settings.copy_paste:
        source, donor = draw(), _blank(first, width, height)
        size = zoomed_size(source, shrink)
        _place(source, size, rng.random() < settings.flip, donor, (0, 0, width, height), unit, rng)
        _paste_objects(donor, sample, rng)
    if rng.random() < settings.colour:
        for adjust in (colour.adjust_brightness, colour.adjust_contrast, colour.adjust_saturation):
            sample.pixels = adjust(sample.pixels, rng.uniform(0.6, 1.4))
    return sample


def _stitch(
    first: Sample,
    draw: Callable[[], Sample],
    flip: float,
    sample: Sample,
    unit: int,
    rng: np.random.Generator,
) -> None:
    """A grid of whole images, as in Stitcher. Large objects, which are found well, then teach small ones."""
    rows = rng.choice(np.arange(2, MOST_ROWS + 1))
    ys, xs = (
        (np.linspace(0, side // unit, rows + 1).astype(int) * unit).tolist()
        for side in sample.pixels.shape[1:]
    )
    for number, ((left, right), (top, bottom)) in enumerate(product(pairwise(xs), pairwise(ys))):
        source = draw() if number else first
        height, width = source.pixels.shape[1:]
        zoom = max((right - left) / width, (bottom - top) / height)
        width, height = (math.ceil(round(side * zoom) / unit) * unit for side in (width, height))
        weights = source.objects.weights  # a doubtful box, once shrunk, shows nothing to learn
        surest = weights >= weights.topk(min(SUREST_STITCHED, len(weights))).values[-1:].sum()
        source = replace(source, objects=source.objects[surest])
        _place(source, (width, height), rng.random() < flip, sample, (left, top, right, bottom), unit, rng)


def _random_crop(
    draw: Callable[[], Sample], probability: float, unit: int, rng: np.random.Generator
) -> Sample:
    """As in DETR, the part is enlarged until its short side is the whole image's."""
    source = draw()
    if rng.random() >= probability:
        return source
    whole = np.array(source.pixels.shape[:0:-1])  # width and height
    resized = whole * rng.choice(DETR_SHORT_SIDES) / whole.min()
    part = rng.uniform(DETR_CROP_SIDES[0], resized.clip(max=DETR_CROP_SIDES[1]))
    sizes = np.stack([resized, part]) * whole.min() / part.min()
    zoomed, (width, height) = (np.rint(sizes / unit).astype(int) * unit).tolist()
    sample = _blank(source, width, height)
    _place(source, zoomed, False, sample, (0, 0, width, height), unit, rng)
    return sample


def _blank(like: Sample, width: int, height: int) -> Sample:
    maps = like.maps
    if maps is not None:
        maps = maps.new_zeros(height // like.stride, width // like.stride, len(maps)).permute(2, 0, 1)
    pixels = torch.full((height, width, 3), GREY, dtype=torch.uint8).permute(2, 0, 1)
    return Sample(pixels, maps, like.objects[:0])


def _place(
    source: Sample,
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
        if shape != plane.shape[1:]:
            batch = plane.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # torch's fast path wants these strides
            plane = interpolate(batch, shape, mode="bilinear", antialias=stride == 1)[0]
        w, h = shown_width // stride, shown_height // stride
        cut = plane.narrow(1, top // stride, h).narrow(2, left // stride, w)
        canvas.narrow(1, y // stride, h).narrow(2, x // stride, w).copy_(cut.flip(2) if flip else cut)

    copy(source.pixels, sample.pixels, 1)
    if source.maps is not None and sample.maps is not None:
        copy(source.maps, sample.maps, sample.stride)

    zoom = torch.tensor([width / source.pixels.shape[2], height / source.pixels.shape[1]] * 2)
    moved = replace(source.objects, boxes=source.objects.boxes * zoom - torch.tensor([left, top] * 2))
    shown = clip_objects(moved, shown_width, shown_height)
    if flip:
        shown.boxes[:, [0, 2]] = shown_width - shown.boxes[:, [2, 0]]
        shown.masks = None if shown.masks is None else shown.masks.flip(2)
    sample.objects += replace(shown, boxes=shown.boxes + torch.tensor([x, y] * 2))
    sample.names += source.names
    sample.broken |= source.broken


def clip_objects(objects: Objects, width: int, height: int) -> Objects:
    """What shows of them in a window at the origin."""
    boxes = objects.boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
    kept = (boxes[:, 2:] - boxes[:, :2] >= LEAST_SIDE).all(dim=1)
    whole, boxes = objects[kept], boxes[kept]
    # An object that fills the window is worth learning, however much of it lies outside.
    cut_off = box_area(boxes) < LEAST_VISIBLE * box_area(whole.boxes).clamp(max=width * height)
    if whole.masks is not None:
        cut = (boxes != whole.boxes).any(dim=1)
        whole.masks[cut] = crop_masks(whole.masks[cut], whole.boxes[cut], boxes[cut], (MASK_SIDE, MASK_SIDE))
    return replace(whole, boxes=boxes, crowd=whole.crowd | cut_off)


def _paste_objects(donor: Sample, sample: Sample, rng: np.random.Generator) -> None:
    """Lay a few of the donor's objects over the sample: by their masks, or else as rectangles."""
    solid = np.flatnonzero(~donor.objects.crowd.numpy())
    pasted, (height, width) = (
        donor.objects[torch.from_numpy(rng.permutation(solid)[:MOST_PASTED])],
        sample.pixels.shape[1:],
    )
    shapes = torch.ones(len(pasted.boxes), 1, 1, dtype=torch.bool)
    if pasted.masks is not None:
        shapes = pasted.masks | ~pasted.masks.any(dim=(1, 2), keepdim=True)
    cover = paste_masks(shapes, pasted.boxes, (height, width)).any(dim=0)
    sample.pixels = torch.where(cover, donor.pixels, sample.pixels)
    if donor.maps is not None and sample.maps is not None:
        centres = slice(sample.stride // 2, None, sample.stride)
        sample.maps = torch.where(cover[centres, centres], donor.maps, sample.maps)
    under = sample.objects
    frames = torch.tensor([0.0, 0, width, height]).expand_as(under.boxes)
    hidden = crop_masks(cover.expand(len(frames), -1, -1), frames, under.boxes, (MASK_SIDE, MASK_SIDE))
    under.crowd = under.crowd | (hidden.float().mean(dim=(1, 2)) > 1 - LEAST_VISIBLE)
    under.masks = None if under.masks is None else under.masks & ~hidden
    sample.objects = under + pasted
    sample.names += donor.names
    sample.broken |= donor.broken
