"""Identifying images by their content, wherever they lie and whatever their times say.

A million photos are too many to read at each `make`. In a compressed file an edit changes the length or
shifts all that follows, so the length and a few blocks stand for the whole. BMP and TIFF files can change
in one place only, and are read whole.
"""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aptdet_cli.files.frames import split_frame

UNREADABLE = "unreadable"
BLOCK_BYTES, BLOCKS = 16_384, 4
UNCOMPRESSED_STARTS = (b"BM", b"II", b"MM")
READERS = 16  # threads, which hide a network disk's delays
FILES_PER_TASK = 256


def content_digests(paths: Iterable[Path]) -> list[str]:
    """32 hex digits for each image or video frame, or UNREADABLE."""
    images = [split_frame(path) or (path, None) for path in paths]
    files = list(dict.fromkeys(file for file, _ in images))
    tasks = [files[start : start + FILES_PER_TASK] for start in range(0, len(files), FILES_PER_TASK)]
    if len(tasks) <= 1:
        digests = _digest_files(files)
    else:
        with ThreadPoolExecutor(READERS) as pool:
            digests = {
                file: digest for done in pool.map(_digest_files, tasks) for file, digest in done.items()
            }
    return [
        digests[file]
        if time is None or digests[file] == UNREADABLE
        else fingerprint([digests[file], str(time)])
        for file, time in images
    ]


def fingerprint(parts: Iterable[str]) -> str:
    """One digest for many names or digests, in their order."""
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:32]


def _digest_files(paths: list[Path]) -> dict[Path, str]:
    return {path: _digest_file(path) for path in paths}


def _digest_file(path: Path) -> str:
    try:
        with path.open("rb", buffering=0) as file:
            length, head = os.fstat(file.fileno()).st_size, file.read(BLOCK_BYTES)
            digest = hashlib.sha256(b"%d:" % length + head)
            if length <= BLOCKS * BLOCK_BYTES or head.startswith(UNCOMPRESSED_STARTS):
                hashlib.file_digest(file, lambda: digest)
            else:
                for block in range(1, BLOCKS):
                    start = (length - BLOCK_BYTES) * block // (BLOCKS - 1)
                    digest.update(os.pread(file.fileno(), BLOCK_BYTES, start))
    except OSError:
        return UNREADABLE
    return digest.hexdigest()[:32]
