"""How pixels of any depth and any number of bands become eight-bit RGB."""

from typing import Literal

import numpy as np
from PIL import Image

# "high-byte" keeps the top 8 of 16 bits and takes any fourth band for alpha. Runs trained so keep it.
Tone = Literal["auto", "high-byte"]

FULL_SCALES = (1, 255, 1023, 4095, 16383, 65535)  # white in floating point, and in 8 to 16 bits
LEAST_SPAN = 0.25  # of its full scale: a picture that uses less is stretched
TAIL = 0.001  # the share of pixels at either end that may be dead or hot
SAMPLED_PIXELS = 1_000_000


def pillow_to_rgb(image: Image.Image, tone: Tone) -> Image.Image:
    if image.mode.startswith("I;16") or image.mode in ("I", "F"):
        values = np.asarray(image)
        if tone == "auto":
            return bands_to_rgb(values)
        image = Image.fromarray(_high_byte(values))
    elif image.format == "TIFF" and image.mode in ("LA", "RGBA") and tone == "auto":
        return bands_to_rgb(np.asarray(image))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def bands_to_rgb(values: np.ndarray, alpha: bool | None = None, no_data: float | None = None) -> Image.Image:
    """[H, W] or [H, W, bands] of any type. `alpha` says whether the last of 2 or 4 bands is, if known."""
    values = np.atleast_3d(values)
    opacity = None
    if values.shape[2] in (2, 4) and (_looks_like_alpha(values[..., -1]) if alpha is None else alpha):
        values, opacity = values[..., :-1], values[..., -1]
        opaque = np.iinfo(opacity.dtype).max if alpha else opacity.max()
        opacity = (opacity * np.float32(255 / opaque)).round().astype(np.uint8)
    levels = _eight_bits(values[..., :3], opacity, no_data)
    if levels.shape[2] == 2:
        levels = np.dstack([levels, np.zeros_like(levels[..., 0])])
    image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if opacity is not None:
        image.putalpha(Image.fromarray(opacity))
    return pillow_to_rgb(image, "auto")


def _high_byte(values: np.ndarray) -> np.ndarray:
    if values.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)  # no fixed white, so stretched
    values -= values.min()
    values *= 255 / (values.max() or 1)
    return values.round().astype(np.uint8)


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Writers tag an infrared band as alpha by default. In a real one, much of what shows is opaque."""
    top = band.max()
    return bool(top in FULL_SCALES and np.count_nonzero(band == top) >= np.count_nonzero(band) / 4)


def _eight_bits(values: np.ndarray, opacity: np.ndarray | None, no_data: float | None) -> np.ndarray:
    """All bands share one scale, which keeps their colours. Pixels without data become black."""
    if values.dtype == np.uint8:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        known = np.isfinite(values) if no_data is None else np.isfinite(values) & (values != no_data)
        if opacity is not None:
            known &= opacity[..., None] > 0
        step = int(np.ceil(np.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS)))
        sample = values[::step, ::step][known[::step, ::step]].astype(np.float64)
        black, white = _black_and_white(sample) if len(sample) else (0.0, 1.0)
        levels = values.astype(np.result_type(values.dtype, np.float32))
        levels -= black
        levels *= 255 / (white - black)
        levels[~known] = 0
        return levels.clip(0, 255, out=levels).round().astype(np.uint8)


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """The full scale of the likely bit depth if the picture uses it well, or else the picture's range."""
    values = _without_fill(values)
    low, high = np.quantile(values, [TAIL, 1 - TAIL], method="nearest")
    if span := high - low:  # small warm objects stay in the range, and far outliers do not
        values = values[(values >= low - span) & (values <= high + span)]
    low, high = float(values.min()), float(values.max())
    full = next((scale for scale in FULL_SCALES if high <= scale), None)
    if full and low >= 0 and (high == low or high - low >= LEAST_SPAN * full):
        return 0, full
    return low, high if high > low else low + max(1, abs(low))


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Less an undeclared no-data value, such as 0 or -9999: an extreme that lies far from all the rest."""
    distinct = np.unique(values)
    if len(distinct) < 8:  # a mask or a drawing, in which every level counts
        return values
    span = distinct[-2] - distinct[1]
    low = distinct[1] if distinct[1] - distinct[0] > 2 * span else distinct[0]
    high = distinct[-2] if distinct[-1] - distinct[-2] > 2 * span else distinct[-1]
    return values[(values >= low) & (values <= high)]
