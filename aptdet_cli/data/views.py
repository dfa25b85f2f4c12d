"""Views: augmented crops that go through a frozen backbone once, and are then used many times.

On a CPU the backbone is most of a training step. Later samples are cut from the stored views, with their
maps resized and joined along with their pixels. That is data echoing, and makes a laptop enough.
"""

import json
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.torch import save

from aptdet_cli.data.augment import MOST_ROWS, Objects, Sample, augment
from aptdet_cli.data.feature_cache import FeatureCache
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.files.images import Skips
from aptdet_cli.formats.runs import write_atomically
from aptdet_cli.progress import progress
from aptdet_cli.recipes.schema import Augment

CROP_SHARE = 6 / 7  # of a view's side, so that samples from it still differ


@dataclass(frozen=True)
class StoredViews:
    folder: Path
    count: int
    objects: list[Objects] | None = None  # in place of the stored ones

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, rng: np.random.Generator | None = None) -> Sample:
        with safe_open(self.folder / str(index), "pt") as file:
            parts = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            notes = json.loads(file.metadata()["notes"])
        pixels, maps = (
            parts.pop(name).permute(2, 0, 1) if name in parts else None for name in ("pixels", "maps")
        )
        assert pixels is not None
        if self.objects:
            return Sample(pixels, maps, self.objects[index], notes["names"])
        return Sample(pixels, maps, Objects(**parts), **notes)

    def report_broken(self, images: int) -> None:
        """Name the images that were passed over, and fail if they are too many."""
        skips = Skips(images)
        for name, reason in dict(
            pair for view in range(self.count) for pair in self.load(view).broken.items()
        ).items():
            skips.add(name, reason)

    def fill(
        self, images: LabelledImages, settings: Augment, cache: FeatureCache | None, seed: int, share: slice
    ) -> None:
        """Make this rank's share of the views that are missing. An image's views follow each other.

        A whole image's views depend only on its name and the seed, so later stages find their maps cached.
        """
        order = np.sort(np.resize(np.arange(len(images)), self.count))
        missing = [view for view in range(self.count)[share] if not (self.folder / str(view)).exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        for view in progress(missing, len(missing), "backbone passes"):
            index = int(order[view])
            name = zlib.crc32(os.fsencode(images.labels.images.path(index).name))
            rng = np.random.default_rng([seed, name, view - int(np.searchsorted(order, index))])
            others = rng.integers(
                len(images), size=MOST_ROWS**2 if settings.stitch else int(settings.copy_paste > 0)
            )
            draws = (images.load(source, rng) for source in [index, *others.tolist()])
            sample = augment(draws.__next__, replace(settings, mosaic=0), images.multiple, rng)
            planes = {"pixels": sample.pixels, "maps": cache.maps(sample.pixels) if cache else None}
            parts = {name: plane.permute(1, 2, 0) for name, plane in planes.items() if plane is not None}
            parts |= sample.objects.columns()
            notes = {"notes": json.dumps({"names": sample.names, "broken": sample.broken})}
            tensors = {name: part.contiguous() for name, part in parts.items()}
            write_atomically(self.folder / str(view), save(tensors, notes))


def echo_settings(settings: Augment) -> Augment:
    """What is left to do to a view. It has been flipped already, which the backbone must see."""
    zooms = (0.75, 4 / 3) if settings.scale[0] < settings.scale[1] else (1.0, 1.0)
    return Augment(zooms, round(CROP_SHARE * settings.crop), 0.0, settings.mosaic, colour=settings.colour)
