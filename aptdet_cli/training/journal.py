"""The metrics log of a run, mirrored to TensorBoard when that is installed."""

from importlib.util import find_spec
from statistics import fmean

from aptdet_cli.formats.runs import Run, write_metrics
from aptdet_cli.training.checkpoints import Position

MOST_LOSS_RECORDS = 200


class Journal:
    def __init__(self, run: Run, position: Position, steps: int, writes: bool) -> None:
        self.run, self.position, self.steps, self.writes = run, position, steps, writes
        self.window: list[dict[str, float]] = []
        self.board = None
        if writes and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(run.folder / "tensorboard", purge_step=position.step + 1)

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
        for name, value in values.items():
            if self.board and not isinstance(value, str):
                self.board.add_scalar(name, value, self.position.step)

    def close(self) -> None:
        if self.board:
            self.board.close()
