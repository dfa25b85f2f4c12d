"""HDF5 in a pipe: a tar stream of small complete HDF5 files, from `header.h5` to `end.h5`.

tarfile only spells the members' headers here. Its own stream reader accepts a cut stream, waits for
more than a member before it returns one, and remembers every member that it has seen.
"""

import fcntl
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

from aptdet_cli.errors import UserError
from aptdet_cli.formats.hdf5.file import Columns, explain_damage, join_blocks, pack_json, unpack_json
from aptdet_cli.formats.hdf5.members import MemberReader, pack_member

BLOCK = tarfile.BLOCKSIZE
TRAILER = bytes(2 * BLOCK)
PIPE_BYTES = 1 << 20


def write_stream(
    pipe: IO[bytes], attributes: dict[str, Any], header: np.ndarray, blocks: Iterable[Columns]
) -> None:
    def send(name: str, columns: Columns) -> None:
        pieces = pack_member(columns, attributes)
        member = tarfile.TarInfo(name)
        member.size = sum(map(len, pieces))
        pipe.writelines([member.tobuf(tarfile.USTAR_FORMAT), *pieces, bytes(-member.size % BLOCK)])
        pipe.flush()

    with suppress(AttributeError, OSError):  # Linux only: a larger pipe wakes both programs less often
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    send("header.h5", {"header": header})
    counts: Counter[str] = Counter()
    for number, block in enumerate(blocks):
        send(f"{number:09}.h5", block)
        counts.update({name: len(values) for name, values in block.items()}, blocks=1)
    send("end.h5", {"counts": pack_json([counts])})
    pipe.write(TRAILER)


class StreamReader:
    """The header and the blocks of a stream, which can be read once."""

    def __init__(self, pipe: IO[bytes], name: str) -> None:
        self.pipe, self.name, self._unpack = pipe, name, MemberReader().unpack
        member = self._next_member()
        if member.name != "header.h5":
            raise UserError(f"{name}: is a tar archive, not an aptdet stream; unpack it first")
        with explain_damage(name):
            self._first, self.attributes = self._unpack(self._contents(member))

    def header(self) -> np.ndarray:
        return self._first["header"]

    def columns(self, without: tuple[str, ...] = ()) -> Columns:
        return join_blocks(list(self.blocks(without)))

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        return (block[name] for block in self.blocks() if name in block)

    def blocks(self, without: tuple[str, ...] = ()) -> Iterator[Columns]:
        counts: Counter[str] = Counter()
        with explain_damage(self.name):
            while (member := self._next_member()).name != "end.h5":
                if member.name != f"{counts['blocks']:09}.h5":
                    raise ValueError(f"{member.name} is out of order")
                block, _ = self._unpack(self._contents(member), without)
                counts.update({name: len(values) for name, values in block.items()}, blocks=1)
                yield block
            (stated,) = unpack_json(self._unpack(self._contents(member))[0]["counts"])
            if any(counts[name] != count for name, count in stated.items() if name not in without):
                raise ValueError("the counts differ")
            padding = self._read(len(TRAILER)) + self.pipe.read(tarfile.RECORDSIZE + 1)
        if any(padding):
            raise UserError(f"{self.name}: goes on after the end of its stream; name each as an argument")

    def _read(self, size: int) -> bytes:
        data = self.pipe.read(size)
        if len(data) < size:
            raise UserError(
                f"{self.name}: the stream is cut short; see whether the command that wrote it failed"
            )
        return data

    def _next_member(self) -> tarfile.TarInfo:
        try:
            return tarfile.TarInfo.frombuf(self._read(BLOCK), "utf-8", "replace")
        except tarfile.HeaderError as error:
            raise UserError(f"{self.name}: the stream is cut short or damaged; make it again") from error

    def _contents(self, member: tarfile.TarInfo) -> bytes:
        data = self._read(member.size)
        if any(self._read(-member.size % BLOCK)):
            raise ValueError("the padding is not blank")
        return data
