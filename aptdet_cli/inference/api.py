"""`load_detector`: a finished run as a function of images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from aptdet_cli.data.pictures import Picture
from aptdet_cli.data.scale import scale_of
from aptdet_cli.detectors.factory import load_model
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, upright_rgb
from aptdet_cli.files.tones import Tone
from aptdet_cli.formats.runs import Run, open_finished_run
from aptdet_cli.hardware import choose_device
from aptdet_cli.inference.found import Found
from aptdet_cli.inference.predictor import Predictor, Selection, whole_pixels

AnyImage = str | os.PathLike[str] | Image.Image | np.ndarray


def load_detector(run: str | os.PathLike[str], device: str | None = None) -> "RunDetector":
    """The detector in the folder that `aptdet train` wrote, by default on the GPU if there is one."""
    return RunDetector(open_finished_run(Path(run)), device)


class RunDetector:
    """Calls change nothing in it, so threads can share one."""

    def __init__(self, run: Run, device: str | None) -> None:
        self.run, self.class_names = run, run.classes.names
        with torch.random.fork_rng(devices=[]):  # new layers draw random weights
            self.model = load_model(run).requires_grad_(False).to(choose_device(device))

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        images: AnyImage,
        *,
        min_score: float = 0.0,
        max_boxes: int | None = None,
        masks: bool | None = None,
        scale: float | None = None,
    ) -> Found: ...

    @overload
    def __call__(
        self,
        images: Sequence[AnyImage],
        *,
        min_score: float = 0.0,
        max_boxes: int | None = None,
        masks: bool | None = None,
        scale: float | None = None,
    ) -> list[Found]: ...

    def __call__(self, images: AnyImage | Sequence[AnyImage], **choices: Any) -> Found | list[Found]:
        """What `aptdet predict` finds, with the options of the same names.

        An image is a path, a Pillow image, or an RGB array of [height, width, 3]. A list gives a list.
        """
        if not isinstance(images, list | tuple):
            return self([images], **choices)[0]  # type: ignore[list-item]
        predictor, found = self.predictor(**choices), []
        scale, multiple = predictor.scale, self.model.pad_multiple
        pictures = (_picture(image, scale.settings.tone) for image in images)
        prepared = ((one, whole_pixels(one, scale, multiple, predictor.few_shapes)) for one in pictures)
        for result in predictor.each(prepared):
            if isinstance(result, BrokenImage):
                raise result
            found.append(result)
        return found

    def predictor(
        self,
        min_score: float = 0.0,
        max_boxes: int | None = None,
        masks: bool | None = None,
        scale: float | None = None,
        overlap: float | None = None,
    ) -> Predictor:
        learnt = self.run.origin["masks"]
        if masks and not learnt:
            raise UserError(
                f"{self.run.folder}: it has learnt no masks; pretrain it, or use labels with masks"
            )
        masks = learnt and not self.model.masks_are_optional if masks is None else masks
        selection = Selection(max_boxes, min_score, overlap, masks)
        return Predictor(self.model, self.run.classes, scale_of(self.run, scale), selection)


def _picture(image: AnyImage, tone: Tone) -> Picture:
    if isinstance(image, Image.Image | np.ndarray):
        upright = upright_rgb(image, tone)
        return Picture(upright.size, upright)
    return Picture.open(Path(image), tone)
