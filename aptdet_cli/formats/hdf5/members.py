"""A stream's members: small complete HDF5 files, which must cost little more than their bytes.

Their datasets are contiguous, so files of the same columns and shapes differ only in the values. HDF5 writes
or parses the first of each layout. The rest are its other bytes, the gaps, with new values between them.
"""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from zlib_ng.zlib_ng import crc32  # many times as fast as zlib's

from aptdet_cli.formats.hdf5.file import LIBVER, Columns

CHECKSUM = "crc32"  # a dataset. HDF5's own Fletcher-32 takes ten times as long.
KNOWN_LAYOUTS = 1024  # there is one for each shape of image and length of name


@dataclass(frozen=True)
class _Layout:
    attributes: dict[str, Any]
    datasets: list[tuple[str, np.dtype, tuple[int, ...], slice]]  # in the file's order, with their bytes
    gaps: list[tuple[int, bytes]]  # where each starts: before each dataset, and after the last

    def fits(self, data: bytes) -> bool:
        return all(data.startswith(gap, start) for start, gap in self.gaps)


def pack_member(columns: Columns, attributes: dict[str, Any]) -> list[bytes | memoryview]:
    """The file, in pieces that share the columns' memory."""
    raw = {name: np.ascontiguousarray(values).reshape(-1).view(np.uint8) for name, values in columns.items()}
    checksum = _checksum(raw)
    raw[CHECKSUM] = checksum.view(np.uint8)
    shapes = [(name, values.dtype, values.shape) for name, values in (columns | {CHECKSUM: checksum}).items()]
    layout = _new_layout(tuple(shapes), tuple(attributes.items()))
    pieces: list[bytes | memoryview] = [layout.gaps[0][1]]
    for (name, *_), (_, gap) in zip(layout.datasets, layout.gaps[1:], strict=True):
        pieces += [raw[name].data, gap]
    return pieces


class MemberReader:
    """Remembers the layouts of a stream, by their sizes."""

    def __init__(self) -> None:
        self.layouts: dict[int, _Layout] = {}

    def unpack(self, data: bytes, without: tuple[str, ...] = ()) -> tuple[Columns, dict[str, Any]]:
        layout = self.layouts.get(len(data))
        if layout is None or not layout.fits(data):
            with h5py.File(io.BytesIO(data), "r") as file:
                if CHECKSUM not in file:  # earlier releases wrote chunks, which HDF5 checks
                    return {name: file[name][()] for name in file if name not in without}, dict(file.attrs)
                if len(self.layouts) == KNOWN_LAYOUTS:
                    self.layouts.clear()
                layout = self.layouts[len(data)] = _layout_of(file, data)
        whole = np.frombuffer(data, np.uint8)
        raw = {name: whole[span] for name, *_, span in layout.datasets}
        if raw.pop(CHECKSUM).tobytes() != _checksum(raw).tobytes():
            raise ValueError("the checksum differs")
        return {
            name: raw[name].copy().view(dtype).reshape(shape)
            for name, dtype, shape, _ in layout.datasets
            if name not in (CHECKSUM, *without)
        }, layout.attributes


@lru_cache(KNOWN_LAYOUTS)
def _new_layout(
    shapes: tuple[tuple[str, np.dtype, tuple[int, ...]], ...], attributes: tuple[tuple[str, Any], ...]
) -> _Layout:
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBVER) as file:
        file.attrs.update(attributes)
        for name, dtype, shape in shapes:
            file[name] = np.zeros(shape, dtype)
    with h5py.File(buffer, "r") as file:
        return _layout_of(file, buffer.getvalue())


def _layout_of(file: h5py.File, data: bytes) -> _Layout:
    datasets, gaps, end = [], [], 0
    for name in sorted(file, key=lambda name: file[name].id.get_offset() or 0):
        dataset = file[name]
        start = dataset.id.get_offset() or end  # an empty one has no place
        gaps.append((end, data[end:start]))
        end = start + dataset.nbytes
        datasets.append((name, dataset.dtype, dataset.shape, slice(start, end)))
    return _Layout(dict(file.attrs), datasets, [*gaps, (end, data[end:])])


def _checksum(raw: Columns) -> np.ndarray:
    checksum = 0
    for name in sorted(raw):
        checksum = crc32(raw[name].data, checksum)
    return np.array([checksum], "<u4")
