"""The linear probe: how well a backbone's pooled features tell image classes apart."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import Dataset

from aptdet_cli.amp import mixed_precision
from aptdet_cli.backbones import Backbone
from aptdet_cli.boxes import ImageSet
from aptdet_cli.data.dataset import data_loader
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, open_image
from aptdet_cli.formats.sources import find_images
from aptdet_cli.progress import progress

BATCH = 32
HELD_OUT_EVERY = 5


def probe_backbone(
    backbone: Backbone, folder: Path, val: Path | None, size: int, seed: int
) -> dict[str, float]:
    features, classes = _embed(backbone, folder, size)
    if val:
        val_features, val_classes = _embed(backbone, val, size)
        if unknown := sorted(set(val_classes) - set(classes)):
            raise UserError(f"{val}: {folder} has no class {unknown[0]}; give both the same class folders")
    else:
        held_out = _held_out(classes, seed)
        if not held_out.any():
            raise UserError(f"{folder}: no class has a second image to score on; add images, or give --val")
        val_features, val_classes = features[held_out], classes[held_out]
        features, classes = features[~held_out], classes[~held_out]
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(features, classes)
    accuracy = float(classifier.score(val_features, val_classes))
    return {
        "accuracy": accuracy,
        "classes": len(set(classes)),
        "fitted": len(classes),
        "scored": len(val_classes),
    }


def _held_out(classes: np.ndarray, seed: int) -> np.ndarray:
    """[N] bool: a share of each class, which always leaves it an image to fit."""
    rng, chosen = np.random.default_rng(seed), np.zeros(len(classes), bool)
    for name in np.unique(classes):
        chosen[rng.permutation(np.flatnonzero(classes == name))[1::HELD_OUT_EVERY]] = True
    return chosen


@dataclass
class _Crops(Dataset):
    images: ImageSet
    size: int

    def __getitem__(self, indices: range) -> dict[str, np.ndarray | BrokenImage]:
        crops: dict[str, np.ndarray | BrokenImage] = {}
        square = (self.size, self.size)
        for index in indices:
            name = str(self.images.names[index])
            try:
                crops[name] = np.asarray(ImageOps.fit(open_image(self.images.path(index), square), square))
            except BrokenImage as error:
                crops[name] = error
        return crops


@torch.no_grad()
def _embed(backbone: Backbone, folder: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """[N, C] features, and [N] the name of each image's class folder."""
    images = find_images(folder, None)
    tops = {name.partition("/")[:2] for name in images.names.tolist()}
    if len(tops) < 2 or not all(slash for _, slash in tops):
        raise UserError(f"{folder}: not a folder of class folders; put each image in one of two or more")
    device, skips = backbone.mean.device, Skips(len(images))
    chunks = [range(start, min(start + BATCH, len(images))) for start in range(0, len(images), BATCH)]
    features, classes = [], []
    with closing(data_loader(_Crops(images, size), chunks, device)) as loaded:
        for crops in progress(loaded, len(chunks), "batches"):
            for name in [name for name, crop in crops.items() if isinstance(crop, BrokenImage)]:
                skips.add(name, str(crops.pop(name)))
            if crops:
                pixels = torch.from_numpy(np.stack(list(crops.values()))).to(device).permute(0, 3, 1, 2) / 255
                with mixed_precision(device):
                    [last] = backbone(pixels, [len(backbone.strides) - 1])
                features.append(last.float().mean(dim=(2, 3)).cpu().numpy())
                classes += [name.partition("/")[0] for name in crops]
    skips.finish()
    return np.concatenate(features), np.array(classes)
