"""Features, proposals and boxes are all tables: a header, then blocks of columns.

A table is one HDF5 file on disk and a tar stream in a pipe. This module hides which.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import Input, is_regular_file, seekable_file
from aptdet_cli.files.output import open_output
from aptdet_cli.formats.hdf5 import file as hdf5
from aptdet_cli.formats.hdf5.streams import StreamReader, write_stream

VERSION = 1
MAKERS = {
    "features": "aptdet featurize",
    "proposals": "aptdet propose",
    "boxes": "aptdet propose and aptdet cluster",
}


@dataclass(frozen=True)
class Table:
    kind: str
    header: dict[str, Any]
    reader: hdf5.FileReader | StreamReader


def write_table(
    kind: str, header: dict[str, Any], blocks: Iterable[hdf5.Columns], output: Path | None
) -> None:
    """Write a file where the output is one, whether by -o or by `>`, and a stream anywhere else."""
    contents = ({"kind": np.bytes_(kind), "version": VERSION}, hdf5.pack_json([header]), blocks)
    with open_output(output, binary_data=True) as out:
        if is_regular_file(out):
            with _readable_too(out) as descriptor:
                hdf5.write_file(descriptor, *contents)
        else:
            write_stream(out, *contents)


@contextmanager
def _readable_too(out: IO[bytes]) -> Iterator[int]:
    """HDF5 reads back what it writes, and the shell opens `> f.h5` for writing only."""
    if os.fstat(out.fileno()).st_size:
        raise UserError("standard output: already holds data, and HDF5 cannot be appended; use -o FILE")
    same_file = Path(f"/proc/self/fd/{out.fileno()}")
    try:
        if os.access(same_file, os.R_OK | os.W_OK):
            with same_file.open("r+b") as file:
                yield file.fileno()
            out.seek(0, os.SEEK_END)
        else:
            with tempfile.TemporaryFile() as file:
                yield file.fileno()
                file.seek(0)
                shutil.copyfileobj(file, out)
    except BaseException:
        os.ftruncate(out.fileno(), 0)
        raise


@contextmanager
def open_table(opened: Input, *kinds: str) -> Iterator[Table]:
    """Read the header of a table, which must be of one of `kinds`."""
    name, wanted = opened.name, kinds[0]
    with ExitStack() as stack:
        reader: hdf5.FileReader | StreamReader
        if opened.is_stream:
            reader = StreamReader(opened.file, name)
        elif opened.is_hdf5:
            file = stack.enter_context(seekable_file(opened))
            reader = stack.enter_context(hdf5.read_file(file, opened.head, name))
        else:
            raise UserError(f"{name}: is not HDF5, so it holds no {wanted}; make them with {MAKERS[wanted]}")
        kind, version = reader.attributes.get("kind"), reader.attributes.get("version")
        kind = kind.decode(errors="replace") if isinstance(kind, bytes) else str(kind)
        if kind not in MAKERS:
            raise UserError(f"{name}: is HDF5 that aptdet did not write, or did not finish; make it again")
        if version != VERSION:
            raise UserError(f"{name}: has format version {version}, not {VERSION}; upgrade aptdet")
        if kind not in kinds:
            raise UserError(f"{name}: holds {kind}, not {wanted}; make {wanted} with {MAKERS[wanted]}")
        with hdf5.explain_damage(name):
            (header,) = hdf5.unpack_json(reader.header())
        yield Table(kind, header, reader)
