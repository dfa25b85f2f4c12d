"""The HDF5 files in a stream, against h5py and zlib."""

import io
import tarfile
import zlib

import h5py
import numpy as np
import pytest
from generated_tables import as_stream, save_proposals

from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.members import MemberReader, pack_member


def random_columns(random):
    """Many have one size and different layouts."""
    rows = random.integers(4)
    return {
        "maps": random.random((3, rows)).astype(np.float16).T,
        "flags": random.random(2 * random.integers(2)) < 0.5,
        "names": random.integers(256, size=6 * (3 - rows), dtype=np.uint8),
        "sizes": random.integers(9999, size=(1, 2), dtype=np.int32),
    }


def test_h5py_and_one_reader_get_back_every_member():
    random, reader = np.random.default_rng(0), MemberReader()
    for _ in range(40):
        columns = random_columns(random)
        data = b"".join(pack_member(columns, {"version": 1}))
        np.testing.assert_equal(reader.unpack(data), (columns, {"version": 1}))
        with h5py.File(io.BytesIO(data)) as file:
            np.testing.assert_equal({name: file[name][()] for name in columns}, columns)
            assert file["crc32"][0] == zlib.crc32(b"".join(columns[n].tobytes() for n in sorted(columns)))


def test_a_known_layout_hides_no_damage():
    columns = {"names": np.arange(20, dtype=np.uint8), "maps": np.ones((5, 3), np.float16)}
    data, reader = b"".join(pack_member(columns, {})), MemberReader()
    reader.unpack(data)
    for position in (data.index(b"OHDR") + 8, data.index(b"maps"), data.index(bytes(range(20))), -1):
        changed = bytearray(data)
        changed[position] ^= 1
        with pytest.raises((OSError, KeyError, RuntimeError, ValueError)):
            reader.unpack(bytes(changed))


def test_a_stream_of_chunked_members_as_earlier_releases_wrote_is_read(tmp_path):
    with (
        tarfile.open(as_stream(save_proposals, tmp_path / "new.tar")) as new,
        tarfile.open(tmp_path / "old.tar", "w", format=tarfile.USTAR_FORMAT) as old,
    ):
        for member in new:
            buffer = io.BytesIO()
            with h5py.File(new.extractfile(member)) as source, h5py.File(buffer, "w") as file:
                file.attrs.update(source.attrs)
                for name in set(source) - {"crc32"}:
                    file.create_dataset(name, data=source[name][()], fletcher32=True)
            member.size = len(buffer.getvalue())
            old.addfile(member, io.BytesIO(buffer.getvalue()))
    ours, theirs = read_boxes(tmp_path / "new.tar"), read_boxes(tmp_path / "old.tar")
    np.testing.assert_equal((theirs.xywh, theirs.masks.runs.data), (ours.xywh, ours.masks.runs.data))
