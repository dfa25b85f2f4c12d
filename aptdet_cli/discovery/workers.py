"""Spreading a stream of images over the cores, in order and in constant memory.

Each worker computes on one thread. So the programs of a pipe share the cores without waiting on each
other's threads, and a result does not depend on how many cores there are.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from aptdet_cli.errors import UserError
from aptdet_cli.formats.hdf5.records import Skipped

Item = TypeVar("Item")
Result = TypeVar("Result")

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
GPU_BATCH_SIZE = 32
GPU_THREADS = 2  # one prepares a batch while the other waits for the device
LONGEST_WAIT = 10  # batches' worth of images may pass one that waits for others of its shape


class Workers:
    def __init__(self, pool: Executor, count: int) -> None:
        self.pool, self.count = pool, count

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, but working a few items ahead."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.pool.submit(function, item))
            while pending and (len(pending) > 2 * self.count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def map_batches(
        self,
        function: Callable[[list[Item]], list[Result]],
        items: Iterable[Item | Skipped],
        shape_of: Callable[[Item], Hashable],
        batch_size: int,
    ) -> Iterator[Result | Skipped]:
        """The result of each item, in order. Batches hold one shape, since padding would change results."""
        early: dict[int, Result | Skipped] = {}
        position = 0
        for results in self.map(
            partial(_run_batch, function), batches_of_one_shape(items, shape_of, batch_size)
        ):
            early |= results
            while position in early:
                yield early.pop(position)
                position += 1


@contextmanager
def threads(count: int) -> Iterator[Workers]:
    """For work that leaves Python's lock free: large tensor operations, and waiting for a GPU."""
    pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield Workers(pool, count)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def processes(count: int) -> Iterator[Workers]:
    # Forking saves each worker the seconds that importing torch takes, but only Linux does it safely.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    _keep_freed_memory()  # here too, where every image passes
    pool = ProcessPoolExecutor(count, context, initializer=_start_process)
    try:
        pool.submit(int).result()  # fork now, before other threads start
        yield Workers(pool, count)
    except BrokenExecutor as error:
        raise UserError(
            "a worker was killed, most likely for memory; ask for more, or set OMP_NUM_THREADS for fewer"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_process() -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which then stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    _keep_freed_memory()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _keep_freed_memory() -> None:
    """glibc hands large tensors back to the system at once, and each image would fault them in again."""
    with suppress(AttributeError):  # other C libraries have no mallopt
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)


def _exit_with_parent() -> None:
    """Or the workers of a killed program would live on, and hold its pipe open."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def choose_batch_size(wanted: int | None, device: torch.device) -> int:
    return wanted or (1 if device.type == "cpu" else GPU_BATCH_SIZE)


def batches_of_one_shape(
    items: Iterable[Item | Skipped], shape_of: Callable[[Item], Hashable], batch_size: int
) -> Iterator[dict[int, Any]]:
    """Items by position. A batch leaves when it is full, or when its first item has waited too long."""
    filling: dict[Hashable, dict[int, Item]] = {}  # oldest first
    for position, item in enumerate(items):
        if isinstance(item, Skipped):
            yield {position: item}
        else:
            batch = filling.setdefault(shape := shape_of(item), {})
            batch[position] = item
            if len(batch) == batch_size:
                yield filling.pop(shape)
        oldest = next(iter(filling), None)
        if filling and position - min(filling[oldest]) >= LONGEST_WAIT * batch_size:
            yield filling.pop(oldest)
    yield from filling.values()


def _run_batch(function: Callable[[list[Item]], list[Result]], batch: dict[int, Item]) -> dict[int, Any]:
    items = list(batch.values())
    if isinstance(items[0], Skipped):
        return batch
    try:
        with torch.inference_mode():
            return dict(zip(batch, function(items), strict=True))
    except torch.OutOfMemoryError as error:
        raise UserError(f"the GPU is out of memory; lower --batch-size below {len(items)}") from error
