"""The linear probe: how well a backbone's pooled features tell image classes apart."""

import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch.utils.data import Dataset

from aptdet_cli.amp import mixed_precision
from aptdet_cli.backbones import Backbone
from aptdet_cli.boxes import ImageSet
from aptdet_cli.data.loading import data_loader
from aptdet_cli.errors import UserError
from aptdet_cli.evaluation.logistic_regression import LogisticRegression
from aptdet_cli.files.images import BrokenImage, Skips, open_image
from aptdet_cli.files.output import explain_full_disk
from aptdet_cli.files.tones import Tone
from aptdet_cli.formats.sources import find_images
from aptdet_cli.progress import progress

BATCH = 32
HELD_OUT_EVERY = 5


def probe_backbone(
    backbone: Backbone, folder: Path, val: Path | None, size: int, seed: int, tone: Tone
) -> dict[str, float]:
    sets = [_class_folders(place) for place in (folder, val) if place]
    names = np.unique(_class_names(sets[0]))
    if len(unknown := np.setdiff1d(_class_names(sets[-1]), names)):
        raise UserError(f"{val}: {folder} has no class {unknown[0]}; give both the same class folders")
    embedded = [_embed(backbone, _Crops(images, size, tone), names.tolist()) for images in sets]
    (features, labels), (val_features, val_labels) = embedded[0], embedded[-1]
    scored = np.arange(len(val_labels)) if val else np.flatnonzero(_held_out(labels, seed))
    if not len(scored):
        raise UserError(f"{folder}: no class has a second image to score on; add images, or give --val")
    fitted = np.setdiff1d(np.arange(len(labels)), [] if val else scored)
    classifier = LogisticRegression(features, labels, fitted, backbone.mean.device)
    return {
        "accuracy": classifier.accuracy(val_features, val_labels, scored),
        "classes": len(np.unique(labels)),
        "fitted": len(fitted),
        "scored": len(scored),
    }


def _class_folders(folder: Path) -> ImageSet:
    images = find_images(folder, None)
    if len(set(_class_names(images))) < 2 or not all("/" in name for name in images.names.tolist()):
        raise UserError(f"{folder}: not a folder of class folders; put each image in one of two or more")
    return images


def _class_names(images: ImageSet) -> list[str]:
    return [name.partition("/")[0] for name in images.names.tolist()]


def _held_out(labels: np.ndarray, seed: int) -> np.ndarray:
    """[N] bool: a share of each class, which always leaves it an image to fit."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        chosen[rng.permutation(np.flatnonzero(labels == label))[1::HELD_OUT_EVERY]] = True
    return chosen


@dataclass
class _Crops(Dataset):
    images: ImageSet
    size: int
    tone: Tone

    def __getitem__(self, indices: range) -> dict[str, np.ndarray | BrokenImage]:
        crops: dict[str, np.ndarray | BrokenImage] = {}
        square = (self.size, self.size)
        for index in indices:
            name = str(self.images.names[index])
            try:
                image = open_image(self.images.path(index), square, self.tone)
                crops[name] = np.asarray(ImageOps.fit(image, square))
            except BrokenImage as error:
                crops[name] = error
        return crops


@torch.no_grad()
def _embed(backbone: Backbone, dataset: _Crops, class_names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """[N, C] features, mapped from a temporary file, and [N] labels. ImageNet's would fill 10 GB."""
    count, label_of = len(dataset.images), {name: label for label, name in enumerate(class_names)}
    device, skips, labels = backbone.mean.device, Skips(count), []
    chunks = [range(start, min(start + BATCH, count)) for start in range(0, count, BATCH)]
    with (
        explain_full_disk(tempfile.gettempdir(), "point TMPDIR at a larger disk"),
        tempfile.TemporaryFile() as file,
        closing(data_loader(dataset, chunks, device)) as loaded,
    ):
        for crops in progress(loaded, len(chunks), "batches"):
            for name in [name for name, crop in crops.items() if isinstance(crop, BrokenImage)]:
                skips.add(name, str(crops.pop(name)))
            if crops:
                pixels = torch.from_numpy(np.stack(list(crops.values()))).to(device).permute(0, 3, 1, 2) / 255
                with mixed_precision(device):
                    [last] = backbone(pixels, [len(backbone.strides) - 1])
                file.write(last.float().mean(dim=(2, 3)).cpu().numpy().tobytes())
                labels += [label_of[name.partition("/")[0]] for name in crops]
        skips.finish()
        file.flush()
        return np.memmap(file, np.float32, "r").reshape(len(labels), -1), np.array(labels)
