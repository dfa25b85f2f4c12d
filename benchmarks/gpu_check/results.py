"""What a check finds, and how it is printed."""

from dataclasses import dataclass

from torch import Tensor

from benchmarks.loading import Cost


@dataclass(frozen=True)
class Agreement:
    subject: str
    error: float  # against the CPU, as a share
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.limit  # false for NaN

    def __str__(self) -> str:
        return (
            f"{'ok' if self.holds else 'FAILED':8}{self.subject}: {self.error:.2%}, at most {self.limit:.0%}"
        )


@dataclass(frozen=True)
class Speed:
    work: str
    images: int
    cost: Cost
    bare: Cost  # of the model alone, for as many images


def relative_error(found: Tensor, wanted: Tensor) -> float:
    found, wanted = found.detach().cpu().double(), wanted.detach().double()
    return float((found - wanted).norm() / wanted.norm())


def total(costs: list[Cost]) -> Cost:
    return Cost(sum(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs))


def speed_table(machine: str, speeds: list[Speed]) -> str:
    rows = [[machine, "images/s", "bare", "time/bare", "peak GB", "bare"]]
    for speed in speeds:
        costs = speed.cost, speed.bare
        rates = [f"{speed.images / cost.seconds:.1f}" for cost in costs]
        peaks = [f"{cost.peak_bytes / 1e9:.1f}" if cost.peak_bytes else "-" for cost in costs]
        rows.append([speed.work, *rates, f"{speed.cost.seconds / speed.bare.seconds:.2f}", *peaks])
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{work:{width}}" + "".join(f"{cell:>11}" for cell in cells) for work, *cells in rows)
