"""The metrics log of a run."""

import logging
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import fmean

from aptdet_cli.errors import UserError
from aptdet_cli.formats.runs import Run, write_metrics
from aptdet_cli.training.checkpoints import Position
from aptdet_cli.training.trackers import TRACKERS, Track

MOST_LOSS_RECORDS = 200

log = logging.getLogger(__name__)


class Journal(ExitStack):
    def __init__(self, run: Run, position: Position, steps: int, writes: bool) -> None:
        super().__init__()
        self.run, self.position, self.steps, self.writes = run, position, steps, writes
        self.window: list[dict[str, float]] = []
        self.trackers: dict[str, Track] = {}

    def copy_to(self, names: tuple[str, ...]) -> None:
        for name in dict.fromkeys([*names, *["tensorboard"] * bool(find_spec("tensorboard"))]):
            try:
                self.trackers[name] = self.enter_context(TRACKERS[name](self.run, self.position.step + 1))
            except Exception as error:  # logins, servers and stores fail in each library's own way
                raise UserError(f"{name}: cannot log there ({' '.join(str(error).split())})") from error

    def add_losses(self, losses: dict[str, float], rate: float) -> None:
        """Every so many steps, record the mean since the last record."""
        self.window.append(losses)
        if (self.steps - self.position.step) % (self.steps // MOST_LOSS_RECORDS + 1) == 0:
            parts = {f"loss/{name}": fmean(step.get(name, 0) for step in self.window) for name in losses}
            self.note(loss=sum(parts.values()), lr=rate, **parts)
            self.window.clear()

    def note(self, **values: float | str) -> None:
        self.position.records.append({"step": self.position.step, **values})
        if self.writes:
            write_metrics(self.run, self.position.records)
        numbers = {name: value for name, value in values.items() if not isinstance(value, str)}
        for name, track in list(self.trackers.items()):
            try:
                track(numbers, self.position.step)
            except Exception as error:
                log.warning("%s: training goes on without it (%s)", name, " ".join(str(error).split()))
                del self.trackers[name]
