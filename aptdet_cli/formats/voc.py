"""Reading PASCAL VOC: one XML file for each image."""

from pathlib import Path
from xml.etree import ElementTree

from aptdet_cli.boxes import Boxes, Classes
from aptdet_cli.boxes.builder import Collector, image_set
from aptdet_cli.errors import UserError
from aptdet_cli.files.images import IMAGE_SUFFIXES
from aptdet_cli.formats.locating import files_under

Object = tuple[str, list[float], bool]  # class name, box, difficult


def read_voc(folder: Path, images_dir: Path | None = None, split: str | None = None) -> Boxes:
    """`Annotations` and `JPEGImages` in `folder`, or XML files that lie beside their images."""
    labels = _subfolder(folder, "annotations") or folder
    root = (images_dir or _subfolder(folder, "jpegimages", "images") or folder).resolve()
    files = [name for name in files_under(labels) if name.lower().endswith(".xml")]
    if split:
        files = _of_split(files, folder / "ImageSets" / "Main" / f"{split}.txt")
    if not files:
        raise UserError(f"{labels}: no XML files; give a VOC folder")
    pictures = {name for name in files_under(root) if Path(name).suffix.lower() in IMAGE_SUFFIXES}
    by_stem = {name.rpartition(".")[0]: name for name in sorted(pictures)}
    names, sizes, objects = [], [], []
    for file in files:
        stated_name, size, found = _read_xml(labels / file)
        stem, stated = file.rpartition(".")[0], str(Path(file).parent / stated_name)
        # Files are often renamed after labelling, so the XML's own name counts for more than the name in it.
        agrees = stated in pictures and stated.rpartition(".")[0] == stem
        names.append(stated if agrees else by_stem.get(stem, stated))
        sizes.append(size)
        objects.append(found)
    class_names = sorted({name for found in objects for name, _, _ in found})
    positions = {name: position for position, name in enumerate(class_names)}
    collector = Collector(folder, image_set(root, names, sizes=sizes))
    for image, found in enumerate(objects):
        for name, xywh, difficult in found:
            collector.add(image, xywh, positions[name], difficult=difficult)
    return collector.finish(Classes(tuple(range(1, len(class_names) + 1)), tuple(class_names)))


def _subfolder(folder: Path, *names: str) -> Path | None:
    present = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    return next((present[name] for name in names if name in present), None)


def _of_split(files: list[str], listing: Path) -> list[str]:
    if not listing.is_file():
        raise UserError(f"{listing}: no such file; give --split the name of a list in ImageSets/Main")
    stems = {line.strip() for line in listing.read_text("utf-8-sig", "replace").splitlines()} - {""}
    if absent := stems - {file.rpartition(".")[0] for file in files}:
        raise UserError(f"{listing}: lists {min(absent)!r}, which has no XML file; add it, or take it out")
    return [file for file in files if file.rpartition(".")[0] in stems]


def _read_xml(path: Path) -> tuple[str, tuple[int, int], list[Object]]:
    try:
        tree = ElementTree.parse(path).getroot()
        if tree.tag != "annotation":
            raise ValueError(f"it starts with <{tree.tag}>")
        width, height = (round(float(_text(tree, f"size/{side}", "0"))) for side in ("width", "height"))
        name = _text(tree, "filename", f"{path.stem}.jpg").replace("\\", "/").rpartition("/")[2]
        return name, (width, height), [_object(element) for element in tree.iterfind("object")]
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise UserError(f"{path}: not a VOC annotation ({error}); correct it or remove it") from error


def _object(element: ElementTree.Element) -> Object:
    left, top, right, bottom = (
        float(_text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")
    )
    if left < right and top < bottom:  # anything else is a stray click, and keeps its zero size
        # VOC numbers pixels from 1 and includes the last. Some tools write 0 all the same.
        left, top = (edge - 1 if edge >= 1 else edge for edge in (left, top))
    difficult = _text(element, "difficult", "0").lower() in ("1", "true")
    return _text(element, "name"), [left, top, right - left, bottom - top], difficult


def _text(element: ElementTree.Element, tag: str, default: str = "") -> str:
    if not (text := (element.findtext(tag) or "").strip() or default):
        raise ValueError(f"an object has no {tag}")
    return text
