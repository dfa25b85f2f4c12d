"""Images at a detector's input size, with its frozen backbone's maps where those are stored.

On a CPU the backbone is nine tenths of a training step. Running it once for each image, and
augmenting its maps along with the pixels, is what makes training on a laptop practical.
"""

import hashlib
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from aptdet_cli.boxes import ImageSet
from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.files.images import BrokenImage, load_resized
from aptdet_cli.formats.runs import digest_of, write_file
from aptdet_cli.progress import progress
from aptdet_cli.recipes.schema import Input


@dataclass(frozen=True)
class Photo:
    pixels: Tensor  # [3, H, W] uint8
    size: tuple[int, int]  # width and height of the upright original
    maps: Tensor | None = None  # [C, H / stride, W / stride] float16


@dataclass(frozen=True)
class ImageCache:
    images: ImageSet
    sizes: Input
    multiple: int
    store: Path | None = None  # holds the maps of one backbone at one input size

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Photo:
        path = self.images.path(index)
        if (stored := self._stored_path(index)) and stored.exists():
            parts = load_file(stored)  # channels last, which resizes fastest
            pixels, maps = (parts[name].permute(2, 0, 1) for name in ("pixels", "maps"))
            return Photo(pixels, (int(parts["size"][0]), int(parts["size"][1])), maps)
        array, size = load_resized(path, self.sizes.short_side, self.sizes.long_side, self.multiple)
        if self.store:  # a batch cannot mix photos that have maps with some that do not
            raise BrokenImage(f"{path}: it has changed since its maps were stored in {self.store}")
        return Photo(torch.tensor(array).permute(2, 0, 1), size)

    def _stored_path(self, index: int) -> Path | None:
        """Named after the image's path, length and time, so that a changed image is computed again."""
        path = self.images.path(index)
        if self.store is None or not path.is_file():
            return None
        status = path.stat()
        return self.store / digest_of([str(path.resolve()), status.st_size, status.st_mtime_ns])

    @torch.no_grad()
    def stored_in(self, cache: Path, detector: Detector, share: slice = slice(None)) -> "ImageCache":
        """These photos with the detector's maps, of which `share` are computed now if `cache` lacks them."""
        device = next(detector.parameters()).device
        detector.eval()
        if len(self) > self.sizes.stored_images:
            return self
        if detector.storable_maps(torch.zeros(1, 3, self.multiple, self.multiple, device=device)) is None:
            return self
        photos = replace(self, store=cache / self._store_name(detector))
        paths = {index: photos._stored_path(index) for index in range(len(self))[share]}
        missing = {index: path for index, path in paths.items() if path and not path.exists()}
        for index, path in progress(missing.items(), len(missing), "backbone passes"):
            with suppress(BrokenImage):  # named when it is first needed
                photo = self[index]
                maps = detector.storable_maps(photo.pixels[None].to(device) / 255)
                assert maps is not None
                parts = {"pixels": photo.pixels, "maps": maps[0].cpu()}
                parts = {name: part.permute(1, 2, 0).contiguous() for name, part in parts.items()}
                path.parent.mkdir(parents=True, exist_ok=True)
                own = path.with_suffix(f".{uuid.uuid4().hex}")  # other jobs may be filling the same store
                write_file(own, save(parts | {"size": torch.tensor(photo.size)}))
                own.replace(path)
        return photos

    def _store_name(self, detector: Detector) -> str:
        settings = (
            detector.backbone.name,
            detector.options.layers,
            self.sizes.short_side,
            self.sizes.long_side,
        )
        return hashlib.sha256(repr(settings).encode() + save(weights_of(detector.backbone))).hexdigest()[:16]
