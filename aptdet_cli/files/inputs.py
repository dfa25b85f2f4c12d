"""Opening an argument or standard input, and telling from its first bytes what it holds."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, BinaryIO

from aptdet_cli.errors import UserError
from aptdet_cli.files.output import explain_full_disk

HEAD_BYTES = 512  # one tar header
SCRATCH_REMEDY = "set TMPDIR to a larger disk, or give a file in place of the pipe"


@dataclass(frozen=True)
class Input:
    name: str  # for messages
    path: Path | None  # None for standard input and for pipes, which cannot be opened again
    file: BinaryIO  # positioned at the start; seekable unless it is a pipe
    head: bytes  # the first bytes

    @property
    def is_stream(self) -> bool:
        return self.head.startswith(b"header.h5") or self.head[257:262] == b"ustar"

    @property
    def is_hdf5(self) -> bool:
        return self.head.startswith(b"\x89HDF\r\n\x1a\n")

    @property
    def is_table(self) -> bool:
        return self.is_stream or self.is_hdf5


class _Replay(io.RawIOBase):
    """A pipe with the bytes that were taken from it put back in front."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.head.readinto(buffer) or self.rest.readinto1(buffer)


def is_regular_file(file: IO[bytes]) -> bool:
    try:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except io.UnsupportedOperation:
        return False


@contextmanager
def open_input(source: Path | None) -> Iterator[Input]:
    """Open `source`, where None and "-" are standard input."""
    with ExitStack() as stack:
        file: BinaryIO
        if source is None or str(source) == "-":
            if sys.stdin.isatty():
                raise UserError("standard input: is a terminal; name an input file, or pipe one in")
            name, file, source = "standard input", sys.stdin.buffer, None
        elif source.is_dir():
            raise UserError(f"{source}: is a folder; name a file")
        elif not source.exists():
            raise UserError(f"{source}: no such file; check the path")
        else:
            name, file = str(source), stack.enter_context(source.open("rb"))
        head = file.read(HEAD_BYTES)
        if not head:
            raise UserError(f"{name}: is empty; see whether the command that wrote it failed")
        if is_regular_file(file):
            file.seek(0)
            yield Input(name, source, file, head)
        else:
            yield Input(name, None, io.BufferedReader(_Replay(head, file)), head)


@contextmanager
def seekable_file(opened: Input) -> Iterator[IO[bytes]]:
    """The input itself, or a temporary copy if it is a pipe."""
    if opened.file.seekable():
        yield opened.file
        return
    with ExitStack() as stack:
        with explain_full_disk(tempfile.gettempdir(), SCRATCH_REMEDY), ExitStack() as unless_copied:
            copy = unless_copied.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(opened.file, copy)
            copy.seek(0)
            stack.push(unless_copied.pop_all())
        yield copy
