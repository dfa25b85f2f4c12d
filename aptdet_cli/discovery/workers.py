"""Spreading a stream of images over the cores, in order and in constant memory.

Each worker computes on one thread. So the programs of a pipe share the cores without waiting on each
other's threads, and a result does not depend on how many cores there are.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch

from aptdet_cli.errors import UserError
from aptdet_cli.formats.hdf5.records import Skipped

Item = TypeVar("Item")
Result = TypeVar("Result")

GPU_BATCH_SIZE = 32
GPU_THREADS = 2  # one prepares a batch while the other waits for the device
BATCHES_IN_WINDOW = 8  # photos come in many shapes, so a window of several batches fills them better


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
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Or the workers of a killed program would live on, and hold its pipe open."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def choose_batch_size(wanted: int | None, device: torch.device) -> int:
    return wanted or (1 if device.type == "cpu" else GPU_BATCH_SIZE)


def windows(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Runs of consecutive items, within which `in_batches` looks for equal shapes."""
    stream = iter(items)
    while window := list(islice(stream, 1 if batch_size == 1 else BATCHES_IN_WINDOW * batch_size)):
        yield window


def in_batches(
    function: Callable[[list[Item]], list[Result]],
    shape_of: Callable[[Item], Hashable],
    batch_size: int,
    window: list[Item | Skipped],
) -> list[Result | Skipped]:
    """The result of each item, in order. Batches hold one shape, since padding would change results."""
    groups: dict[Hashable, list[tuple[int, Item]]] = defaultdict(list)
    for position, item in enumerate(window):
        if not isinstance(item, Skipped):
            groups[shape_of(item)].append((position, item))
    results: list[Any] = list(window)
    for group in groups.values():
        for start in range(0, len(group), batch_size):
            positions, batch = zip(*group[start : start + batch_size], strict=True)
            try:
                with torch.inference_mode():
                    found = function(list(batch))
            except torch.OutOfMemoryError as error:
                raise UserError(f"the GPU is out of memory; lower --batch-size from {batch_size}") from error
            for position, result in zip(positions, found, strict=True):
                results[position] = result
    return results
