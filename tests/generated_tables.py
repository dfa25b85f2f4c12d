"""Seeded feature maps and proposals, for tests of the files that hold them."""

import io
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from pycocotools import mask as rle

from aptdet_cli.boxes import ImageSet, Masks, Ragged
from aptdet_cli.boxes.shards import take_shard
from aptdet_cli.files.provenance import made_by, made_from
from aptdet_cli.formats.hdf5.features import ImageFeatures, write_features
from aptdet_cli.formats.hdf5.proposals import ImageProposals, write_proposals
from aptdet_cli.formats.hdf5.records import Header, Skipped

GROUPS = 4


def features_of(number, channels=8):
    random = np.random.default_rng(number)
    h, w = random.integers(1, 9, 2)
    maps = [random.normal(size=shape).astype(np.float16) for shape in [(h, w, channels), (2 * h, w, 3)]]
    pixels = random.integers(0, 256, (4 * h, 4 * w, 3), np.uint8)
    return ImageFeatures(f"día {number}\n.jpg", number, (64, 48), maps, pixels)


def proposals_of(name, number, width=16):
    """Descriptors point along one of a few axes, at any length. A box's x tells which axis."""
    random = np.random.default_rng(number)
    count = number % 13
    groups = random.integers(GROUPS, size=count)
    descriptors = (np.eye(width)[groups] + random.normal(0, 0.02, (count, width))) * random.uniform(
        1, 30, (count, 1)
    )
    xywh = np.column_stack([groups, random.integers(1, 20, (count, 3))]).astype(float)
    runs = Ragged.of(
        rle.encode(np.asfortranarray(random.random((6, 8)) < 0.5, np.uint8))["counts"] for _ in groups
    )
    masks = Masks(runs, np.tile(np.int32([8, 6]), (count, 1)))
    return ImageProposals(
        name, number, (64, 48), xywh, random.random(count), masks, descriptors.astype(np.float16)
    )


def save_proposals(output, count=80, shard=None, root="/photos", encoder="tiny", first=1, width=16):
    """As `featurize --shard | propose` would. Every 17th image is broken."""
    ids = np.arange(first, first + count)
    names = np.array([f"{number:04}.jpg" for number in ids], np.dtypes.StringDType())
    images, mark = take_shard(ImageSet(Path(root), names, ids, np.zeros((count, 2), np.int32)), shard)
    records = (
        proposals_of(name, number, width) if number % 17 else Skipped(name, "broken")
        for name, number in zip(images.names, images.ids, strict=True)
    )
    origin = made_from(made_by("featurize", encoder=encoder) | {"shard": mark}, "propose", max_boxes=100)
    write_proposals(records, Header(images.root, origin, len(images)), output)
    return output


def writer(call):
    """A shell command that makes this call, with what this module offers, and fails as aptdet does."""
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from generated_tables import *\n"
        "from aptdet_cli import cli\n"
        f"cli.aptdet = cli.click.Command('write', callback=lambda: ({call}) and 0)\n"
        "cli.main()"
    )
    return shlex.join([sys.executable, "-c", script])


def save_features(output, count=70, channels=8, root="/photos"):
    records = (features_of(number, channels) for number in range(count))
    write_features(records, Header(Path(root), made_by("featurize", encoder="tiny"), count), output)
    return output


def as_stream(save, path, **settings):
    """Keep at `path` what `save` sends down a pipe."""
    pipe = io.TextIOWrapper(io.BytesIO())
    with mock.patch("sys.stdout", pipe):
        save(None, **settings)
    path.write_bytes(pipe.buffer.getvalue())
    return path
