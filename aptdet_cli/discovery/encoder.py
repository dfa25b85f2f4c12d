"""From image files to feature maps."""

import hashlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.models import VisionTransformer
from torch import Tensor

from aptdet_cli.amp import frozen_precision
from aptdet_cli.backbones import load_backbone
from aptdet_cli.boxes import ImageSet
from aptdet_cli.discovery import workers
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, load_resized
from aptdet_cli.formats.hdf5.features import ImageFeatures
from aptdet_cli.formats.hdf5.records import Skipped
from aptdet_cli.hardware import usable_cores

LONGEST_ASPECT = 1.75  # wider images shrink further, which bounds the work for each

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
    images: ImageSet, encoder: Encoder, size: int, batch_size: int | None
) -> Iterator[ImageFeatures | Skipped]:
    batch_size = workers.choose_batch_size(batch_size, encoder.device)
    cores, skips = usable_cores(), Skips(len(images))
    entries = ((images.path(row), images.names.item(row), images.ids.item(row)) for row in range(len(images)))
    with (
        workers.processes(cores) as decoders,
        workers.threads(cores if encoder.device.type == "cpu" else workers.GPU_THREADS) as encoders,
    ):
        decoded = decoders.map(partial(_decode, size, encoder.stride), entries)
        encode = partial(workers.in_batches, encoder.encode, _shape, batch_size)
        for record in chain.from_iterable(encoders.map(encode, workers.windows(decoded, batch_size))):
            if isinstance(record, Skipped):
                skips.add(record.name, record.reason)
            yield record
    skips.finish()


def _shape(image: ImageFeatures) -> tuple[int, ...]:
    return image.arrays["pixels"].shape


def _decode(size: int, stride: int, entry: tuple[Path, str, int | str]) -> ImageFeatures | Skipped:
    path, name, image_id = entry
    try:
        pixels, own_size = load_resized(path, size, round(size * LONGEST_ASPECT), stride)
    except BrokenImage as error:
        return Skipped(name, str(error))
    return ImageFeatures(name, image_id, own_size, [], pixels)
