"""Large images in `featurize | propose`: the tiles, the choice to make them, and the joins."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from program import aptdet
from pycocotools import mask as rle

from aptdet_cli.boxes.rle import box_around
from aptdet_cli.boxes.tiles import tile_grid
from aptdet_cli.discovery import zooming
from aptdet_cli.discovery.masks import encode_masks
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.features import ImageFeatures, Tile, read_features

ENCODER = ("--encoder", "test_vit", "--weights", "none", "--size", "128")


@pytest.mark.parametrize("seed", range(20))
def test_a_box_no_larger_than_the_overlap_lies_whole_in_a_tile(seed):
    rng = np.random.default_rng(seed)
    size, tile, overlap = rng.integers(20, 300, 2), rng.integers(20, 90, 2), int(rng.integers(1, 20))
    tiles = tile_grid(tuple(size), tuple(tile), overlap)
    assert (tiles[:, 2:] - tiles[:, :2] == np.minimum(size, tile)).all()
    assert tiles.min() == 0 and (tiles[:, 2:].max(axis=0) == size).all()
    starts = rng.integers(0, size - overlap + 1, (200, 1, 2))
    assert ((tiles[:, :2] <= starts) & (starts + overlap <= tiles[:, 2:])).all(axis=2).any(axis=1).all()


@pytest.mark.parametrize(
    "place", [Tile(0, 0, 9, 7), Tile(2, 3, 15, 12), Tile(6, 5, 15, 12), Tile(3, 0, 15, 7)]
)
def test_run_lengths_equal_pycocotools(place):
    rng = np.random.default_rng(0)
    labels, members = rng.integers(4, size=(7, 9)), np.array(list(product([False, True], repeat=4)))
    masks = encode_masks(labels, members, place)
    for row, held in enumerate(members):
        drawn = np.zeros(place.grid[::-1], np.uint8, order="F")
        drawn[place.top : place.top + 7, place.left : place.left + 9] = held[labels]
        assert masks.runs[row] == rle.encode(drawn)["counts"]


def test_only_a_sharp_image_of_small_things_asks_for_tiles():
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(256, size=(200, 300, 3), dtype=np.uint8))
    sharp = noise.filter(ImageFilter.BoxBlur(1))
    assert zooming.has_finer_detail(sharp, 0.25)
    assert not zooming.has_finer_detail(sharp.resize((1600, 1200), Image.Resampling.BICUBIC), 0.25)
    cells = rng.normal(size=(24, 24, 16))
    for maps, expected in (
        (cells, True),
        (cells[:3, :3].repeat(8, 0).repeat(8, 1), False),
        (0 * cells, False),
    ):
        assert zooming.is_fine_grained(ImageFeatures("a", 1, (1, 1), [maps])) == expected


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """The boxes of one large block and many small ones, some of which lie on seams."""
    monkeypatch.chdir(tmp_path)
    small = [(x, y, 14, 14) for x, y in product(range(15, 500, 43), (30, 95, 120, 290))]
    boxes = np.array([(120, 150, 260, 110), *small])
    image = Image.new("RGB", (512, 320), "grey")
    for x, y, width, height in boxes.tolist():
        ImageDraw.Draw(image).rectangle((x, y, x + width - 1, y + height - 1), "yellow")
    Path("images").mkdir()
    image.save("images/a.png")
    Path("images/b.png").write_text("broken")
    image.resize((192, 120)).save("images/c.png")
    return boxes


def test_tiles_find_small_things_once_and_large_ones_whole(scene):
    aptdet("featurize", "images", *ENCODER, "--scale", 1, "-o", "f.h5")
    facts = json.loads(aptdet("info", "f.h5", "--json").stdout)
    assert (facts["images"], facts["tiles"]) == (2, 9)
    aptdet("propose", "f.h5", "-o", "p.h5")
    found = read_boxes(Path("p.h5"))
    assert found.images.names.tolist() == ["a.png", "c.png"] and len(found.origin["skipped"]) == 1
    rows = np.arange(len(found))[found.rows(0)]
    overlaps = rle.iou(found.xywh[rows], scene.astype(float), [0] * len(scene))
    assert overlaps.max(axis=0).min() > 0.65 and overlaps[:, 0].max() > 0.9
    assert np.median((overlaps[:100] > 0.65).sum(axis=0)) == 1
    for row in rows[overlaps.argmax(axis=0)]:
        grid = found.masks.grids[row]
        around = box_around(found.masks.runs[row], *grid.tolist()) * np.tile((512, 320) / grid, 2)
        assert around == pytest.approx(found.xywh[row], abs=10)
    aptdet("propose", "f.h5", "--method", "spectral", "--max-boxes", 7, "-o", "p.h5")
    assert np.diff(read_boxes(Path("p.h5")).offsets).tolist() == [7, 7]


def test_a_scale_of_zero_never_tiles(scene):
    aptdet("featurize", "images", *ENCODER, "--scale", 0, "-o", "f.h5")
    with read_features(Path("f.h5")) as (_, records):
        assert sorted(record.name for record in records) == ["a.png", "b.png", "c.png"]
