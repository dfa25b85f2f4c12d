"""Which files of a folder `show` drew, so that they are never taken for photos."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

DRAWN_LIST = ".aptdet-drawn"  # file names, each ended by NUL


def drawn_in(folder: Path) -> set[str]:
    listing = folder / DRAWN_LIST
    return set(os.fsdecode(listing.read_bytes()).split("\0")) if listing.is_file() else set()


def mark_drawn(paths: Iterable[Path]) -> None:
    """Call this before drawing, so that an interrupted job leaves nothing unmarked. It makes the folders."""
    names = defaultdict(set)
    for path in paths:
        names[path.parent].add(path.name)
    for folder, wanted in names.items():
        folder.mkdir(parents=True, exist_ok=True)
        new = sorted(wanted - drawn_in(folder))
        with (folder / DRAWN_LIST).open("ab") as listing:
            listing.write(b"".join(os.fsencode(name) + b"\0" for name in new))
