"""From image files to feature maps."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.models import VisionTransformer
from torch import Tensor

from aptdet_cli.amp import frozen_precision
from aptdet_cli.backbones import load_backbone
from aptdet_cli.boxes import ImageSet
from aptdet_cli.discovery import workers, zooming
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, image_size, load_resized, open_image, resized_size
from aptdet_cli.formats.hdf5.features import ImageFeatures
from aptdet_cli.formats.hdf5.records import Skipped
from aptdet_cli.hardware import usable_cores
from aptdet_cli.progress import progress

LONGEST_ASPECT = 1.75  # wider images shrink further, which bounds the work for each
COMMON_ASPECTS = (1, 4 / 3, 3 / 2, LONGEST_ASPECT)

log = logging.getLogger(__name__)


class Encoder:
    """A backbone's chosen layers. A ViT adds the attention keys of the last of them, just before it."""

    def __init__(self, name: str, weights: str, layers: list[int] | None, device: torch.device, seed: int):
        torch.manual_seed(seed)
        self.backbone = load_backbone(name, weights).eval()
        if self.backbone.pretraining == "trained on labels":
            log.warning("%s was trained on labels, so what follows is not unsupervised", name)
        self.device, self.weights = device, _identity(weights, seed)
        self.layers = self._checked(layers)
        self.stride = self.backbone.strides[self.layers[-1]]
        self.backbone.to(device)
        self._seen = threading.local()  # several threads run the one network
        net = self.backbone.net
        attention = net.blocks[self.layers[-1]] if isinstance(net, VisionTransformer) else None
        self._projection = getattr(getattr(attention, "attn", None), "qkv", None)
        if self._projection is not None:
            self._projection.register_forward_hook(lambda _, __, qkv: setattr(self._seen, "qkv", qkv))

    def _checked(self, layers: list[int] | None) -> list[int]:
        layers, count = layers or self.backbone.usual_layers(), len(self.backbone.strides)
        if max(layers) >= count:
            raise UserError(f"{self.backbone.name}: has layers 0 to {count - 1}; give --layers among them")
        return sorted(set(layers))

    def settings(self) -> dict[str, Any]:
        maps = [f"layer {layer}" for layer in self.layers]
        if self._projection is not None:
            maps.insert(-1, f"keys {self.layers[-1]}")
        return {"encoder": self.backbone.name, "weights": self.weights, "maps": maps}

    def maps(self, pixels: Tensor) -> list[Tensor]:
        """[B, H, W, 3] uint8 -> [B, h, w, C] float16 for each map."""
        with frozen_precision(self.device):
            outputs = self.backbone(pixels.permute(0, 3, 1, 2).contiguous() / 255, self.layers)
        maps = [output.permute(0, 2, 3, 1) for output in outputs]
        if self._projection is not None:
            keys = self._seen.qkv[:, self.backbone.net.num_prefix_tokens :].chunk(3, dim=-1)[1]
            maps.insert(-1, keys.unflatten(1, maps[-1].shape[1:3]))
        return [values.half().contiguous() for values in maps]

    def encode(self, batch: list[ImageFeatures]) -> list[ImageFeatures]:
        pixels = torch.from_numpy(np.array([image.pixels for image in batch])).to(self.device)
        maps = self.maps(pixels)
        if not torch.stack([values.isfinite().all() for values in maps]).all():
            raise UserError(f"{self.backbone.name}: its features overflow 16 bits; check the weights")
        arrays = [values.cpu().numpy() for values in maps]
        return [replace(image, maps=[values[row] for values in arrays]) for row, image in enumerate(batch)]


def _identity(weights: str, seed: int) -> str:
    """What tells these weights from others, wherever their file lies."""
    if weights in ("hub", "none"):
        return "hub" if weights == "hub" else f"random, seed {seed}"
    with Path(weights).open("rb") as file:
        return f"sha256 {hashlib.file_digest(file, 'sha256').hexdigest()[:32]}"


def featurize_images(
    images: ImageSet, encoder: Encoder, size: int, scale: float | None, batch_size: int | None
) -> Iterator[ImageFeatures | Skipped]:
    """Each image whole, and then its tiles: up to `scale`, or without one, as far as it needs them."""
    batch_size = workers.choose_batch_size(batch_size, encoder.device)
    cores, skips, on_cpu = usable_cores(), Skips(len(images)), encoder.device.type == "cpu"
    entries = ((images.path(row), images.names.item(row), images.ids.item(row)) for row in range(len(images)))
    tiled = 0
    with (
        workers.processes(cores) as decoders,
        workers.threads(cores if on_cpu else workers.GPU_THREADS) as pool,
    ):
        encode = partial(pool.map_batches, encoder.encode, shape_of=_shape, batch_size=batch_size)
        decoded = decoders.map(partial(_decode, size, encoder.stride, not on_cpu), entries)
        for row, record in enumerate(progress(encode(decoded), len(images), "images")):
            yield record
            if isinstance(record, Skipped):
                skips.add(record.name, record.reason)
                continue
            for number, tile in enumerate(
                _tiles(record, images.path(row), encode, size, encoder.stride, scale)
            ):
                if not (tiled or scale):
                    log.info(
                        "%s is large and full of small things, so it is tiled; --scale sets that", record.name
                    )
                tiled += number == 0
                yield tile
    if tiled:
        log.info("tiled %d of %d images", tiled, len(images))
    skips.finish()


def _tiles(
    whole: ImageFeatures, path: Path, encode: Callable, size: int, stride: int, scale: float | None
) -> Iterator[ImageFeatures]:
    """Scale by scale. Left to itself, it stops where the tiles look like ordinary photos."""
    chooses, first = scale is None, zooming.scale_of(whole)
    scales = zooming.closer_scales(whole, 1.0 if scale is None else scale)
    if not scales or (chooses and (first * zooming.LEAST_ZOOM > 1 or not zooming.is_fine_grained(whole))):
        return
    image = open_image(path)
    if chooses and not zooming.has_finer_detail(image, first):
        return
    for step in scales:
        fine_grained = []
        for tile in encode(zooming.cut_tiles(whole, image, step, size, stride)):
            fine_grained.append(not chooses or zooming.is_fine_grained(tile))
            yield tile
        if np.mean(fine_grained) < 0.5:
            return


def _shape(image: ImageFeatures) -> tuple[int, ...]:
    return image.arrays["pixels"].shape


def common_shape(
    size: tuple[int, int], short_side: int, stride: int, long_side: int | None = None
) -> tuple[int, int]:
    """The width and height at the nearest of a few aspect ratios, so that mixed photos fill batches."""
    aspect = max(size) / min(size)
    if aspect <= 1.15 * LONGEST_ASPECT:
        nearest = min(COMMON_ASPECTS, key=lambda common: abs(math.log(common / aspect)))
        long = round(nearest * 12)  # twelfths hold each of them exactly
        size = (long, 12) if size[0] > size[1] else (12, long)
    return resized_size(size, short_side, long_side or round(short_side * LONGEST_ASPECT), stride)


def _decode(
    size: int, stride: int, few_shapes: bool, entry: tuple[Path, str, int | str]
) -> ImageFeatures | Skipped:
    path, name, image_id = entry
    try:
        if few_shapes:
            own_size = image_size(path)
            shape = common_shape(own_size, size, stride)
            pixels = np.array(open_image(path, shape).resize(shape, Image.Resampling.BICUBIC))
        else:
            pixels, own_size = load_resized(path, size, round(size * LONGEST_ASPECT), stride)
    except BrokenImage as error:
        return Skipped(name, str(error))
    return ImageFeatures(name, image_id, own_size, [], pixels)
