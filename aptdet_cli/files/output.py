"""Where results go: a file that appears only when complete, or standard output."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from aptdet_cli.errors import UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_stdout(output: Path | None) -> bool:
    return output is None or str(output) in ("-", "/dev/stdout")


def is_plain_file(output: Path | None) -> bool:
    """Whether `output` will be a file of its own, and not standard output, a device or a named pipe."""
    return output is not None and not is_stdout(output) and (output.is_file() or not output.exists())


@contextmanager
def explain_full_disk(name: object, remedy: str = "free some space, or write elsewhere") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise UserError(f"{name}: {os.strerror(error.errno).lower()}; {remedy}") from error
        raise


@contextmanager
def atomic_path(final: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, and rename it to `final` if the block succeeds.

    The path lies in `.NAME.partial/`, which each attempt empties, so killed jobs leave one leftover at
    most. Its own name is unique, so two jobs at once never write into one file: the later one wins.
    """
    target = final.resolve()  # write through a link, as `>` does
    workshop = target.with_name(f".{target.name}.partial")
    partial = workshop / f"{uuid.uuid4().hex}{final.suffix}"
    shutil.rmtree(workshop, ignore_errors=True)
    try:
        with explain_full_disk(final):
            workshop.mkdir(exist_ok=True)
            yield partial
            if not partial.exists():
                raise UserError(f"{final}: another job began to write it; give each job its own output")
            with _descriptor(partial) as descriptor:
                os.fsync(descriptor)  # or a crash of the node could leave an empty file under the final name
            _keep_permissions(target, partial)
            partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):
            partial.unlink(missing_ok=True)
            workshop.rmdir()


def _keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old file, we are not in its group, or the disk has no owners
        os.chown(new, -1, old.stat().st_gid)
    with suppress(OSError):
        shutil.copymode(old, new)


@contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def check_output(output: Path | None, binary_data: bool) -> None:
    """Refuse an output that cannot be written. Commands call this before any long work."""
    if output is None or is_stdout(output):
        if binary_data and sys.stdout.isatty():
            raise UserError("standard output: a terminal cannot show HDF5; give -o FILE, or a pipe")
    elif output.is_dir():
        raise UserError(f"{output}: is a folder; give -o the name of a file")
    elif is_plain_file(output):
        folder = output.resolve().parent
        if not folder.is_dir():
            raise UserError(f"{output}: the folder {folder} does not exist; make it first")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise UserError(f"{output}: the folder {folder} cannot be written to; choose another")


@contextmanager
def open_output(output: Path | None, binary_data: bool) -> Iterator[IO[bytes]]:
    """A stream that takes bytes. `binary_data` says that they are not text, and so not for a terminal."""
    check_output(output, binary_data)
    if output is None or is_stdout(output):
        with explain_full_disk("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
    elif is_plain_file(output):
        with atomic_path(output) as partial, partial.open("wb") as file:
            yield file
    else:
        with explain_full_disk(output), output.open("wb") as file:
            yield file
