import struct
import zlib
from unittest import mock

import numpy as np
import pytest
from labelled import coco, photos, save
from PIL import Image, ImageOps
from program import shell

from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, Skips, image_size, load_resized, open_image
from aptdet_cli.formats import sources
from aptdet_cli.formats.sources import find_images, is_boxes_file

QUARTERS = np.kron([[0, 80], [160, 240]], np.ones((24, 32))).astype(np.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    if suffix == "heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    stored, path = Image.fromarray(QUARTERS), tmp_path / f"x.{suffix}"
    stored.getexif()[274] = orientation
    stored.save(path, exif=stored.getexif().tobytes())
    expected = np.array(ImageOps.exif_transpose(stored), float)
    assert image_size(path) == expected.shape[::-1]
    assert np.abs(np.array(open_image(path))[..., 0] - expected).mean() < 4
    pixels, size = load_resized(path, 24, 100, 8)
    assert size == image_size(path)
    assert np.abs(pixels[..., 0] - expected[::2, ::2]).mean() < 6


@pytest.mark.parametrize(
    ("mode", "value", "name", "expected"),
    [
        ("L", 90, "x.bmp", (90, 90, 90)),
        ("1", 1, "x.png", (255, 255, 255)),
        ("P", (200, 10, 30), "x.png", (200, 10, 30)),
        ("RGBA", (0, 0, 0, 0), "x.png", (255, 255, 255)),
        ("LA", (0, 128), "x.png", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "x.jpg", (0, 255, 255)),
        ("I;16", 100 * 257, "x.png", (100, 100, 100)),
        ("I;16B", 100 * 257, "x.tif", (100, 100, 100)),
    ],
)
def test_colour_modes(tmp_path, mode, value, name, expected):
    Image.new(mode, (8, 8), value).save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((3, 3)) == pytest.approx(expected, abs=2)


def test_floating_point_images_are_stretched(tmp_path):
    Image.fromarray(np.array([[-1, 0, 3]], np.float32)).save(tmp_path / "x.tif")
    assert np.array(open_image(tmp_path / "x.tif"))[0, :, 0].tolist() == [0, 64, 255]


def test_cut_empty_and_foreign_files_are_broken(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "x.jpg")
    for content in (
        (tmp_path / "x.jpg").read_bytes()[:900],
        b"",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    ):
        (tmp_path / "x.jpg").write_bytes(content)
        with pytest.raises(BrokenImage, match=r"x\.jpg"):
            open_image(tmp_path / "x.jpg")


def test_too_many_pixels_are_refused_under_a_memory_cap(tmp_path):
    png = bytearray((photos(tmp_path, "a.png") / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", 40_000, 40_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    save(tmp_path / "boxes.json", coco(["a.png"], []))
    result = shell("ulimit -v 1500000; OMP_NUM_THREADS=1 aptdet show boxes.json -o out", tmp_path)
    assert result.returncode == 1
    assert "limit of 250,000,000 pixels" in result.stderr


@pytest.mark.parametrize(("total", "allowed"), [(1, 0), (2, 1), (8, 4), (30, 5), (1000, 100)])
def test_only_a_share_may_be_skipped(total, allowed):
    skips = Skips(total)
    for number in range(allowed):
        skips.add(f"{number}.jpg", "cut")
    assert len(skips.finish()) == allowed
    with pytest.raises(UserError, match=r"last\.jpg"):
        skips.add("last.jpg", "cut")


def test_an_untidy_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "log", log := mock.Mock())
    wanted = ["B.JPG", "cam1/x.jpg", "cam2/x.jpg", "linked/y.png", "été 猫.webp"]
    root = photos(
        tmp_path / "in", *wanted[:3], wanted[4], "._B.jpg", "__MACOSX/z.jpg", ".cache/t.jpg", "a.gif"
    )
    (root / "linked").symlink_to(photos(tmp_path / "elsewhere", "y.png"))
    (root / "again").symlink_to(root / "cam1")
    (root / "cam1/loop").symlink_to(tmp_path)
    (root / "notes.txt").touch()
    assert find_images(root).names.tolist() == wanted
    assert "1 .gif" in log.warning.call_args.args


@pytest.mark.parametrize("end", ["\n", "\r\n", "\0"])
def test_a_path_list_equals_its_folder(tmp_path, end):
    names = ["b c.jpg", "[1] a.jpg", "sub/é.png"]
    photos(tmp_path, *names)
    (tmp_path / "list.txt").write_bytes(
        end.join([names[1], *names, "sub", "._x.jpg", ""]).encode("utf-8-sig")
    )
    listed = find_images(tmp_path / "list.txt")
    assert not is_boxes_file(tmp_path / "list.txt")
    assert (listed.root, listed.names.tolist()) == (tmp_path, find_images(tmp_path).names.tolist())


def test_nothing_readable_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no images"):
        find_images(tmp_path)
    with pytest.raises(UserError, match=r"1 \.gif"):
        find_images(photos(tmp_path, "a.gif"))


def test_real_files(real_data):
    images = find_images(real_data / "image-formats")
    for image in range(len(images)):
        assert open_image(images.path(image)).size == image_size(images.path(image))
    first, *turned = (
        load_resized(path, 64, 99, 1)[0] for path in sorted(real_data.glob("image-formats/exif/*.jpg"))
    )
    assert max(np.abs(pixels - first.astype(float)).mean() for pixels in turned) < 3
