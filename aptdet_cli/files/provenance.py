"""What a file says about itself: what made it, and where its images are."""

import json
import os
from pathlib import Path
from typing import Any

from aptdet_cli.files.output import is_plain_file

Origin = dict[str, Any]

# Fields that a command adds to its output's origin.
MEASURED: Origin = {"sizes_measured": True}  # sizes come from the images, so a sample is enough to check
PSEUDO_LABELS: Origin = {"pseudo_labels": True}  # scores rank the boxes, so training heeds them
LABELLED_IMAGES = "labelled images"  # in what `name` writes: the file names whose boxes were drawn
# Files of 0.1.0 and 0.2.0 have only the command's name.
FORMERLY_IMPLIED = dict.fromkeys(("propose", "cluster", "relabel"), MEASURED | PSEUDO_LABELS)
FORMERLY_IMPLIED["predict"] = MEASURED


def made_by(command: str, **settings: Any) -> Origin:
    """The origin of a command's output. It holds no time and no output path, so equal runs are equal."""
    return {"command": command, "settings": json.loads(json.dumps(settings, default=str))}


def made_from(source: Origin, command: str, **settings: Any) -> Origin:
    """The origin of an output made from a file whose origin is `source`.

    The shard and the skipped images stay at the top, where joining looks for them.
    """
    carried = {key: source[key] for key in ("shard", "skipped", *MEASURED, *PSEUDO_LABELS) if source.get(key)}
    earlier = {key: value for key, value in source.items() if key not in ("shard", "skipped")}
    return made_by(command, **settings) | ({"input": earlier} if earlier else {}) | carried


def migrate_origin(origin: Origin) -> Origin:
    """A stored origin with the fields that its release did not write."""
    earlier = {"input": migrate_origin(origin["input"])} if isinstance(origin.get("input"), dict) else {}
    return origin | earlier | FORMERLY_IMPLIED.get(str(origin.get("command")), {})


def history(origin: Origin) -> list[Origin]:
    """The steps that led to a file, from the last to the first."""
    earlier = origin.get("input")
    return [origin, *(history(earlier) if isinstance(earlier, dict) else [])]


def describe_root(root: Path | None, output: Path | None) -> dict[str, str]:
    """The images' folder as `output` records it: absolute, and relative to a file named with -o."""
    if root is None:
        return {}
    places = {"absolute": str(root)}
    if output is not None and is_plain_file(output):
        places["relative"] = os.path.relpath(root, output.resolve().parent)
    return places


def find_root(
    places: dict[str, str], source: Path | None, images_dir: Path | None, image: str = ""
) -> Path | None:
    """The images' folder today: --images, the relative place if it holds `image`, or the absolute one."""
    if images_dir is not None:
        return images_dir.resolve()
    absolute = Path(places["absolute"]) if "absolute" in places else None
    if "relative" in places and source is not None:
        moved = Path(os.path.normpath(source.resolve().parent / places["relative"]))
        if os.access(moved / image, os.F_OK):
            return moved
    return absolute
