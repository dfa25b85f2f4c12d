"""Opening images. Every command sees the same pixels: upright, RGB, eight bits."""

import contextlib
import functools
import logging
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from aptdet_cli.errors import UserError
from aptdet_cli.files.frames import split_frame
from aptdet_cli.files.scientific import open_scientific
from aptdet_cli.files.tones import Tone, bands_to_rgb, pillow_to_rgb
from aptdet_cli.files.videos import BrokenVideo, frame_size, read_frame

MAX_PIXELS = 250_000_000  # phones reach 200 million
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = HEIC_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"}
DECODING_ERRORS = (
    *(OSError, EOFError, SyntaxError, struct.error, Image.DecompressionBombError),
    *(ValueError, TypeError, RuntimeError, LookupError, ArithmeticError),
)

# What turns each EXIF orientation upright. From 5 on, width and height change places.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

log = logging.getLogger(__name__)


class BrokenImage(UserError):
    """One image cannot be read. Commands that work on many skip it."""


class Skips:
    """The broken images of one input. A few are tolerated, but a lost mount must not look like success."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.allowed = max(total // 10, min(5, total // 2))
        self.skipped: list[dict[str, str]] = []

    def add(self, name: str, reason: str) -> None:
        self.skipped.append({"name": str(name), "reason": str(reason)})
        detail = reason if str(name) in str(reason) else f"{name}: {reason}"
        if len(self.skipped) > self.allowed:
            raise UserError(
                f"{detail}. That makes {len(self.skipped)} unreadable images of {self.total}, and at most "
                f"{self.allowed} may be skipped; mend or remove them, or point to the right folder"
            )
        log.warning("skipped %s", detail)

    def finish(self) -> list[dict[str, str]]:
        if self.skipped:
            log.warning("skipped %d of %d images", len(self.skipped), self.total)
        return self.skipped


@dataclass(frozen=True)
class _Header:
    size: tuple[int, int]  # width and height, upright
    decode: Callable[[tuple[int, int] | None], Image.Image]  # to upright RGB of at least a size, or whole


def image_size(path: Path) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _open(path, "auto") as header:
        return header.size


def open_image(path: Path, at_least: tuple[int, int] | None = None, tone: Tone = "auto") -> Image.Image:
    """The upright RGB image. With `at_least`, a JPEG may come back smaller, which decodes far faster."""
    with _open(path, tone) as header:
        return header.decode(at_least)


def load_resized(
    path: Path, short_side: int, long_side: int, multiple: int, tone: Tone = "auto"
) -> tuple[np.ndarray, tuple[int, int]]:
    """[H, W, 3] uint8 pixels with sides that `multiple` divides, and the upright original's size."""
    with _open(path, tone) as header:
        target = resized_size(header.size, short_side, long_side, multiple)
        return np.array(header.decode(target).resize(target, Image.Resampling.BICUBIC)), header.size


def resized_size(size: tuple[int, int], short_side: int, long_side: int, multiple: int) -> tuple[int, int]:
    scale = min(short_side / min(size), long_side / max(size))
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
    return width, height


def upright_rgb(image: Image.Image | np.ndarray, tone: Tone = "auto") -> Image.Image:
    """What `open_image` would give for a file of this Pillow image, or [H, W] or [H, W, bands] array."""
    if isinstance(image, Image.Image):
        image.load()
        return _turned(pillow_to_rgb(image, tone), _orientation(image))
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "buif":
        raise UserError(f"an array of {image.dtype} in the shape {image.shape} is no image; give [H, W, 3]")
    if image.ndim == 3 and image.shape[0] <= 4 < image.shape[2]:
        raise UserError(f"an array in the shape {image.shape} has its bands first; give [H, W, 3]")
    if tone == "high-byte":
        if image.ndim == 3 and image.dtype == np.uint16:
            image = (image >> 8).astype(np.uint8)
        with contextlib.suppress(TypeError):  # Pillow has no such mode, so that rule says nothing of it
            return pillow_to_rgb(Image.fromarray(image), tone)
    return bands_to_rgb(image)


@functools.cache
def _decoders() -> list[str]:
    """The formats that a file may really be in. Not all of Pillow's: its EPS reader runs the file."""
    formats = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"]
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats.append("HEIF")
    return formats


@contextlib.contextmanager
def _open(path: Path, tone: Tone) -> Iterator[_Header]:
    """The image, not yet decoded. Whatever fails inside becomes BrokenImage."""
    try:
        if frame := split_frame(path):
            yield _Header(frame_size(frame[0]), lambda _: read_frame(*frame))
        else:
            with Path(path).open("rb") as file:
                yield _read_header(path, file, tone)
    except BrokenVideo as error:
        raise BrokenImage(str(error)) from error
    except UnidentifiedImageError as error:
        if Path(path).suffix.lower() in HEIC_SUFFIXES and "HEIF" not in _decoders():
            raise BrokenImage(f"{path}: HEIC needs an extra; pip install 'aptdet[heic]'") from error
        kinds = "JPEG, PNG, WebP, TIFF, BMP or HEIC image"
        rule = "" if tone == "auto" else f' that the run\'s tone rule, "{tone}", can read'
        raise BrokenImage(f"{path}: not a {kinds}{rule}") from error
    except DECODING_ERRORS as error:
        raise BrokenImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _read_header(path: Path, file: BinaryIO, tone: Tone) -> _Header:
    if tone == "auto" and (deep := open_scientific(file)):
        _check_size(path, deep.size, deep.bands)
        size = _swapped(deep.size, deep.orientation)
        return _Header(size, lambda _: _turned(deep.decode(), deep.orientation))
    image = Image.open(file, formats=_decoders())
    _check_size(path, image.size)
    orientation = _orientation(image)

    def decode(at_least: tuple[int, int] | None) -> Image.Image:
        if at_least:
            image.draft(None, _swapped(at_least, orientation))
        image.load()
        return _turned(pillow_to_rgb(image, tone), orientation)

    return _Header(_swapped(image.size, orientation), decode)


def _check_size(path: Path, size: tuple[int, int], bands: int = 1) -> None:
    limit = MAX_PIXELS * 4 // max(4, bands)
    if size[0] * size[1] > limit:
        raise BrokenImage(
            f"{path}: {size[0]} x {size[1]} is over the limit of {limit:,} pixels; "
            "shrink it or cut it into tiles"
        )


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own would decode
    except (SyntaxError, ValueError, struct.error):  # damaged metadata does not spoil the picture
        return 1
    return orientation if orientation in TURNS else 1


def _swapped(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if 5 <= orientation <= 8 else size


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image
