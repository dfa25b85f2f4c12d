"""Messages and progress, on standard error. Modules speak through `logging.getLogger(__name__)`."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 30

log = logging.getLogger("aptdet_cli")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def log_to_stderr(program: str, quiet: bool) -> None:
    handler = _AboveBars()
    # On a terminal, first wipe the bar that another program of the pipe may have left on the line.
    wipe = "\r\x1b[K" if sys.stderr.isatty() else ""
    handler.setFormatter(logging.Formatter(f"{wipe}{program}: %(message)s"))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


def progress(
    items: Iterable[Item], total: int | None, unit: str, *, done: int = 0, bar: bool = True
) -> Iterator[Item]:
    """Yield `items` with a bar on a terminal, or an occasional line in a log file.

    A program that is fed by another of ours passes `bar=False`: the first one's bar is the pipe's.
    """
    if not log.isEnabledFor(logging.INFO):
        yield from items
    elif sys.stderr.isatty():
        yield from tqdm(items, total=total, initial=done, unit=f" {unit}", leave=False, disable=not bar)
    else:
        start = last = time.monotonic()
        for count, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if now - last >= SECONDS_BETWEEN_LINES:
                last, rate = now, count / (now - start)
                if total is None:
                    log.info("%d %s, %.3g a second", done + count, unit, rate)
                else:
                    left = tqdm.format_interval((total - done - count) / rate)
                    log.info("%d of %d %s, %.3g a second, %s left", done + count, total, unit, rate, left)
