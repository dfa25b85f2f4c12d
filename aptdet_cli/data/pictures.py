"""An image from which any window can be cut at any zoom, in memory that does not grow with the zoom."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from aptdet_cli.files.images import image_size, open_image
from aptdet_cli.files.tones import Tone


@dataclass
class Picture:
    size: tuple[int, int]  # width and height of the upright original
    source: Path | Image.Image
    tone: Tone = "auto"
    _decoded: tuple[tuple[int, int], Image.Image] | None = field(default=None, repr=False)

    @classmethod
    def open(cls, path: Path, tone: Tone) -> Self:
        return cls(image_size(path), path, tone)

    def zoomed_size(self, zoom: float, multiple: int) -> tuple[int, int]:
        width, height = (max(1, round(side * zoom / multiple)) * multiple for side in self.size)
        return width, height

    def pixels(self, size: tuple[int, int], window: tuple[int, int, int, int] | None = None) -> Tensor:
        """[3, H, W] uint8: the window x1 y1 x2 y2 of this picture, once resized to `size`."""
        image = self._image(size)
        x1, y1, x2, y2 = window or (0, 0, *size)
        box = np.array([x1, y1, x2, y2]) * np.tile(image.size, 2) / np.tile(size, 2)
        cut = image.resize((x2 - x1, y2 - y1), Image.Resampling.BICUBIC, tuple(box))
        return torch.from_numpy(np.array(cut)).permute(2, 0, 1)

    def _image(self, size: tuple[int, int]) -> Image.Image:
        if isinstance(self.source, Image.Image):
            return self.source
        if self._decoded is None or (self._decoded[0] != size and self._decoded[1].size != self.size):
            self._decoded = None  # never two copies at once
            self._decoded = size, open_image(self.source, size, self.tone)  # a JPEG decodes faster, smaller
        return self._decoded[1]

    def forget_pixels(self) -> None:
        self._decoded = None
