"""A frozen backbone's maps, kept on disk under a digest of the pixels that gave them."""

import hashlib
import uuid
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.detectors.interface import Detector
from aptdet_cli.formats.runs import write_atomically


class FeatureCache:
    """Without a folder, every call runs the backbone."""

    def __init__(self, detector: Detector, folder: Path | None) -> None:
        self.detector, self.folder = detector, folder and folder / _backbone_digest(detector)

    @torch.no_grad()
    def maps(self, pixels: Tensor) -> Tensor | None:
        """[3, H, W] uint8 -> [C, h, w] float16, or None if the detector cannot take stored maps."""
        pixels = pixels.permute(1, 2, 0).contiguous()  # channels last, which resizes fastest
        path = (
            self.folder
            and self.folder / f"{hashlib.sha256(pixels.numpy().data).hexdigest()[:32]}-{len(pixels)}"
        )
        if path and path.exists():
            return load_file(path)["maps"].permute(2, 0, 1)
        device = next(self.detector.parameters()).device
        found = self.detector.storable_maps(pixels.permute(2, 0, 1)[None].to(device) / 255)
        if found is None:
            return None
        maps = found[0].permute(1, 2, 0).contiguous().cpu()
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            own = path.with_suffix(f".{uuid.uuid4().hex}")  # other jobs may be filling the same folder
            write_atomically(own, save({"maps": maps}))
            own.replace(path)
        return maps.permute(2, 0, 1)


def _backbone_digest(detector: Detector) -> str:
    settings = (detector.backbone.name, type(detector).__name__, getattr(detector.options, "layers", ()))
    return hashlib.sha256(repr(settings).encode() + save(weights_of(detector.backbone))).hexdigest()[:16]
