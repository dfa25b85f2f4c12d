"""Putting images into another tool's folder, so that the tool sees the pixels that aptdet sees."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from PIL import ExifTags, Image

from aptdet_cli.boxes import ImageSet
from aptdet_cli.errors import UserError
from aptdet_cli.files.frames import split_frame
from aptdet_cli.files.images import BrokenImage, Skips, open_image

# The suffixes under which trainers and browsers know each type.
PORTABLE = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",), "WEBP": (".webp",), "BMP": (".bmp",)}
PORTABLE["MPO"] = PORTABLE["JPEG"]
JPEG_END = b"\xff\xd9"


def copy_images(
    images: ImageSet, folder: Path, *, link: bool = False, add_suffix: bool = True
) -> Iterator[tuple[int, str]]:
    """Yield each readable image's position, and its name in `folder`. Other types become PNG.

    With `add_suffix`, a.tif becomes a.tif.png, which pairs with its original again. Without, a.png.
    """
    skips = Skips(len(images))
    for image, name in enumerate(images.names.tolist()):
        source = images.path(image)
        # ultralytics finds a label by replacing the last folder called "images", so none may lie inside.
        *folders, file = PurePosixPath(name).parts
        inside = Path(*(part for part in folders if part not in ("/", "..", "images")), file)
        suffixes = _portable_suffixes(source)
        is_frame = split_frame(source) is not None
        if inside.suffix.lower() not in (fitting := suffixes or PORTABLE["JPEG" if is_frame else "PNG"]):
            inside = (
                Path(f"{inside}{fitting[0]}") if add_suffix or is_frame else inside.with_suffix(fitting[0])
            )
        if (target := folder / inside).exists():
            raise UserError(f"{source}: would share the name {inside} with another image; rename one of them")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not suffixes:
            try:
                open_image(source).save(target, compress_level=1, quality=95)
            except BrokenImage as error:
                skips.add(name, str(error))
                continue
        elif link and not (".jpg" in suffixes and _would_be_repaired(source)):
            target.symlink_to(source.absolute())
        else:
            shutil.copyfile(source, target)
        yield image, inside.as_posix()
    skips.finish()


def _portable_suffixes(path: Path) -> tuple[str, ...]:
    """None where other programs would show the file differently, or not at all."""
    with (
        contextlib.suppress(OSError, ValueError, SyntaxError),
        Image.open(path, formats=["JPEG", "PNG", "WEBP", "BMP"]) as image,
    ):
        suffixes = PORTABLE[str(image.format)]
        turned = ".jpg" not in suffixes and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 1
        if image.mode in ("RGB", "RGBA", "L", "P") and not turned:
            return suffixes
    return ()


def _would_be_repaired(jpeg: Path) -> bool:
    """YOLO trainers save a JPEG again if anything follows its end, as in many phones' photos."""
    with jpeg.open("rb") as file:
        file.seek(-len(JPEG_END), 2)
        return file.read() != JPEG_END
