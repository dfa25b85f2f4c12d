"""Opening images. Every command sees the same pixels: upright, RGB, eight bits."""

import contextlib
import functools
import logging
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from aptdet_cli.errors import UserError

MAX_PIXELS = 250_000_000  # phones reach 200 million
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = HEIC_SUFFIXES | {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp"}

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
Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a phone's photo; MAX_PIXELS takes its place
warnings.filterwarnings("ignore", category=UserWarning, module="PIL")  # odd metadata, which we do not use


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


def image_size(path: Path) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _header(path) as (image, orientation):
        return _swapped(image.size, orientation)


def open_image(path: Path, at_least: tuple[int, int] | None = None) -> Image.Image:
    """The upright RGB image. With `at_least`, a JPEG may come back smaller, which decodes far faster."""
    with _header(path) as (image, orientation):
        return _decode(image, orientation, at_least)


def load_resized(
    path: Path, short_side: int, long_side: int, multiple: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """[H, W, 3] uint8 pixels with sides that `multiple` divides, and the upright original's size."""
    with _header(path) as (image, orientation):
        size = _swapped(image.size, orientation)
        scale = min(short_side / min(size), long_side / max(size))
        width, height = (max(1, round(side * scale / multiple)) * multiple for side in size)
        upright = _decode(image, orientation, (width, height))
        return np.array(upright.resize((width, height), Image.Resampling.BICUBIC)), size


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
def _header(path: Path) -> Iterator[tuple[Image.Image, int]]:
    """The image, not yet decoded, and its orientation. Whatever fails inside becomes BrokenImage."""
    try:
        with Path(path).open("rb") as file:
            image = Image.open(file, formats=_decoders())
            if image.width * image.height > MAX_PIXELS:
                raise BrokenImage(
                    f"{path}: {image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels; "
                    "shrink it or cut it into tiles"
                )
            yield image, _orientation(image)
    except UnidentifiedImageError as error:
        if Path(path).suffix.lower() in HEIC_SUFFIXES and "HEIF" not in _decoders():
            raise BrokenImage(f"{path}: HEIC needs an extra; pip install 'aptdet[heic]'") from error
        raise BrokenImage(f"{path}: not a JPEG, PNG, WebP, TIFF, BMP or HEIC image") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise BrokenImage(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own would decode
    except (SyntaxError, ValueError, struct.error):  # damaged metadata does not spoil the picture
        return 1
    return orientation if orientation in TURNS else 1


def _swapped(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def _decode(image: Image.Image, orientation: int, at_least: tuple[int, int] | None) -> Image.Image:
    if at_least:
        image.draft(None, _swapped(at_least, orientation))
    image.load()
    image = _to_rgb(image)
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):  # these have no fixed white, so their own range is stretched
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        values -= values.min()
        values *= 255 / (values.max() or 1)
        image = Image.fromarray(values.round().astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
