"""TIFF and 16-bit colour PNG, whose depth and bands Pillow would refuse or flatten."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps

from aptdet_cli.files.tones import bands_to_rgb

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_BANDS_AS_COLUMNS = 16

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # odd metadata, which we do not use


@dataclass(frozen=True)
class ScientificImage:
    size: tuple[int, int]  # width and height as stored
    bands: int
    orientation: int  # as in EXIF
    decode: Callable[[], Image.Image]  # to RGB, not yet turned


def open_scientific(file: BinaryIO) -> ScientificImage | None:
    """The file's header, or None for a picture that is left to Pillow."""
    head = file.read(26)
    file.seek(0)
    if head.startswith(TIFF_STARTS):
        return _tiff(file)
    if head.startswith(b"\x89PNG") and head[24:] in (b"\x10\x02", b"\x10\x04", b"\x10\x06"):  # depth, colour
        return _png(file)
    return None


def _png(file: BinaryIO) -> ScientificImage:
    import imagecodecs

    def decode() -> Image.Image:
        file.seek(0)
        return bands_to_rgb(imagecodecs.png_decode(file.read()), alpha=True)

    header = Image.open(file, formats=["PNG"])
    return ScientificImage(header.size, 3, Image.Image.getexif(header).get(274, 1), decode)


def _tiff(file: BinaryIO) -> ScientificImage | None:
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    tiff = tifffile.TiffFile(file)
    page = tiff.pages.first
    if page.photometric not in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return None
    orientation = int(page.tags.valueof("Orientation", 1))
    series = tiff.series[0]
    if series.axes == "QYX" and series.shape[2] <= MOST_BANDS_AS_COLUMNS < series.shape[0]:
        # tifffile and scikit-image save an [H, W, bands] array as H narrow pages.
        height, width, bands = series.shape
        return ScientificImage((width, height), bands, orientation, lambda: bands_to_rgb(series.asarray()))
    pages = [tiff.pages[index] for index in _channel_pages(series)] if page.samplesperpixel == 1 else [page]
    is_premultiplied = page.dtype == np.uint8 and page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,)
    if page.bitspersample < 8 or is_premultiplied:  # scans and cut-outs, which Pillow knows better
        return None

    def decode() -> Image.Image:
        values = np.dstack([_bands_last(one.asarray(squeeze=False, maxworkers=1)) for one in pages])
        may_have_alpha = any(sample != EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples)
        no_data = page.nodata if "GDAL_NODATA" in page.tags else None
        image = bands_to_rgb(values, None if may_have_alpha else False, no_data)
        return ImageOps.invert(image) if page.photometric == PHOTOMETRIC.MINISWHITE else image

    bands = len(pages) * page.samplesperpixel * page.imagedepth
    return ScientificImage((page.imagewidth, page.imagelength), bands, orientation, decode)


def _channel_pages(series: Any) -> range:
    """ImageJ and OME-TIFF give each channel a page. Of a stack in depth or time, the first picture counts."""
    if "C" not in series.axes[:-2]:
        return range(1)
    axis = series.axes.index("C")
    step = math.prod(series.shape[axis + 1 : -2])
    return range(0, min(3, series.shape[axis]) * step, step)


def _bands_last(page: np.ndarray) -> np.ndarray:
    """[separate bands, depth, H, W, interleaved bands] -> [H, W, bands]."""
    return page[0, 0] if len(page) == 1 else np.moveaxis(page[:, 0, :, :, 0], 0, -1)
