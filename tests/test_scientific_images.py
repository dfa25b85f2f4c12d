"""Deep, many-band and floating-point images, as instruments and libraries save them."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from aptdet_cli.errors import UserError
from aptdet_cli.files.images import BrokenImage, image_size, load_resized, open_image, upright_rgb

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))
COLOUR = np.dstack([RAMP * 200, RAMP * 0 + 60, RAMP * 0 + 30]).round().astype(np.uint8)
THERMAL = (7430 + RAMP * 230).round()


@pytest.fixture
def seen(tmp_path):
    """The pixels that aptdet sees in a TIFF of these values."""

    def see(values, tone="auto", **options):
        tifffile.imwrite(tmp_path / "x.tif", values, **options)
        image = open_image(tmp_path / "x.tif", tone=tone)
        assert image.mode == "RGB" and image.size == image_size(tmp_path / "x.tif")
        return np.asarray(image, int)

    return see


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_any_depth_in_a_16_bit_file(seen, tmp_path, bits, compression):
    values = (COLOUR / 255 * (2**bits - 1)).round().astype(np.uint16)
    assert np.array_equal(seen(values, compression=compression), COLOUR)
    assert np.array_equal(seen(values[..., 0], compression=compression)[..., 1], COLOUR[..., 0])
    for picture in (values, values[..., :1]):
        (tmp_path / "x.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(picture)))
        assert (np.asarray(open_image(tmp_path / "x.png")) == COLOUR[..., : picture.shape[2]]).all()


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.moveaxis(COLOUR, 2, 0) * np.uint16(257), {"planarconfig": "separate", "photometric": "rgb"}),
        (COLOUR / np.float32(255), {"photometric": "rgb"}),
        (COLOUR.astype(float), {"photometric": "rgb"}),
        (COLOUR * np.uint16(257), {"byteorder": ">", "bigtiff": True, "tile": (16, 16)}),
        (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack([COLOUR, COLOUR[..., :2]]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.dstack([COLOUR, COLOUR[..., :2]]), {}),
        (
            np.moveaxis(COLOUR, 2, 0),
            {"imagej": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
        ),
        (np.dstack([COLOUR, COLOUR[..., 1]]), {}),
        (np.dstack([COLOUR, (RAMP * 255).astype(np.uint8)]), {}),
        (np.dstack([COLOUR, COLOUR[..., 0]]) * np.uint16(16), {}),
    ],
    ids=[
        *("separate", "float", "float-255", "big-endian", "3-bands", "5-bands", "5-bands-as-pages", "imagej"),
        *("infrared", "saturated-infrared", "12-bit-infrared"),
    ],
)
def test_every_layout_gives_the_same_picture(seen, values, options):
    assert np.abs(seen(values, **options) - COLOUR).max() <= 1


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_real_alpha_band_is_a_cut_out(seen, scale):
    alpha = np.zeros((48, 64), np.uint8)
    alpha[10:20, :], alpha[20, :] = 255, 128
    pixels = seen(np.dstack([COLOUR, alpha]) * scale)
    assert (pixels[:10] == 255).all() and np.array_equal(pixels[10:20], COLOUR[10:20])
    assert np.abs(pixels[20] - (COLOUR[20] / 2 + 127)).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "fill", "tag"),
    [
        ("u2", 7430, None),
        ("u2", 0, None),
        ("u2", 65535, None),
        ("u2", 7000, "7000"),
        ("i2", -32768, None),
        ("i4", -9999, None),
        ("f4", np.nan, None),
        ("f4", -np.inf, None),
        ("f4", np.finfo("f4").min, None),
        ("f8", -9999, "-9999"),
    ],
)
def test_a_thermal_range_is_stretched_whatever_fills_the_border(seen, dtype, fill, tag):
    values = THERMAL.astype(dtype)
    values[:20] = fill
    pixels = seen(values, extratags=[(42113, "s", 0, tag)] if tag else [])[..., 0]
    assert np.abs(pixels[20:] - RAMP[20:] * 255).max() <= 2
    assert (pixels[:20] == (255 if fill == 65535 else 0)).all()


def test_hot_pixels_do_not_darken_a_frame_and_a_small_warm_object_keeps_its_detail(seen):
    values = np.kron(THERMAL, np.ones((4, 4))).astype(np.uint16)
    values[0, :3], values[1, :2] = (16000, 15000, 14000), (7750, 7800)
    pixels = seen(values)[..., 0]
    assert pixels[-1, -1] > 150
    assert pixels[-1, -1] < pixels[1, 0] < pixels[1, 1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_tiffs_are_turned_as_pillow_turns_ordinary_ones(seen, orientation):
    picture = COLOUR.copy()
    picture[:9] = 0
    tags = [(274, "H", 1, orientation)]
    assert np.array_equal(
        seen(picture * np.uint16(257), extratags=tags), seen(picture, "high-byte", extratags=tags)
    )


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits"])
def test_the_rules_agree_on_ordinary_tiffs(tmp_path, mode, compression):
    Image.fromarray(COLOUR).convert(mode).save(path := tmp_path / "x.tif", compression=compression)
    assert np.array_equal(open_image(path), open_image(path, tone="high-byte"))


def test_the_high_byte_rule_sees_what_stored_runs_saw(seen, tmp_path):
    assert (seen(THERMAL.astype(np.uint16), "high-byte") == 29).all()
    assert (load_resized(tmp_path / "x.tif", 16, 32, 8, "high-byte")[0] == 29).all()
    assert seen(np.dstack([COLOUR, COLOUR[..., 1] - 20]), "high-byte")[0, -1].tolist() == [246, 224, 220]
    assert seen((RAMP / 2).astype(np.float32), "high-byte").max() == 255


@pytest.mark.parametrize("tone", ["auto", "high-byte"])
@pytest.mark.parametrize(
    "values",
    [COLOUR, COLOUR[..., 0], COLOUR * np.uint16(16), THERMAL.astype("u2"), THERMAL.astype("f4")],
    ids=["rgb", "grey", "12-bit", "thermal", "float"],
)
def test_an_array_looks_like_its_file(seen, values, tone):
    assert np.array_equal(upright_rgb(values, tone), seen(values, tone))


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif"])
def test_a_pillow_image_looks_like_its_file(tmp_path, name):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(COLOUR).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as opened:
        assert upright_rgb(opened).size == (48, 64)
        assert np.array_equal(upright_rgb(opened), open_image(tmp_path / name))


def test_an_array_with_its_bands_first_is_refused():
    with pytest.raises(UserError, match="bands first"):
        upright_rgb(np.moveaxis(COLOUR, 2, 0))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_damaged_tiff_is_read_or_named_as_broken(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "x.tif", COLOUR * np.uint16(16), compression=compression)
    whole, random = np.fromfile(path, np.uint8), np.random.default_rng(0)
    for length in (6, 100, len(whole) - 50):
        whole[:length].tofile(path)
        with pytest.raises(BrokenImage, match=r"x\.tif"):
            open_image(path)
    for _ in range(150):
        damaged = whole.copy()
        damaged[random.integers(4, 260)] = random.integers(256)
        damaged.tofile(path)
        try:
            if max(image_size(path)) < 1000:
                assert open_image(path).size == image_size(path)
        except BrokenImage as error:
            assert "x.tif" in str(error)
