"""scikit-learn's StandardScaler and LogisticRegression, for features that do not fit in memory.

The objective and the solver (L-BFGS) are the same, but each gradient is summed over chunks of the rows.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from aptdet_cli.progress import progress

CHUNK = 8192  # rows
MAX_ITERATIONS = 1000
HISTORY = 10
TOLERANCE = 1e-4  # of the gradient


class LogisticRegression:
    def __init__(
        self, features: np.ndarray, labels: np.ndarray, rows: np.ndarray, device: torch.device
    ) -> None:
        """Fit on these `rows` of [N, C] `features`, which may be a memory map, and of [N] `labels`."""
        self.device = device
        self.mean = sum(x.sum(dim=0) for x, _ in self._chunks(features, labels, rows)) / len(rows)
        squares = sum((x - self.mean).square().sum(dim=0) for x, _ in self._chunks(features, labels, rows))
        self.std = torch.as_tensor(squares / len(rows)).sqrt().clamp(min=1e-4)
        self.linear = nn.Linear(features.shape[1], int(labels.max()) + 1, device=device)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        optimizer = torch.optim.LBFGS(
            self.linear.parameters(),
            max_iter=MAX_ITERATIONS,
            tolerance_grad=TOLERANCE,
            history_size=HISTORY,
            line_search_fn="strong_wolfe",
        )
        passes = iter(progress(range(2 * MAX_ITERATIONS), None, "passes"))

        def objective() -> Tensor:
            next(passes, None)
            optimizer.zero_grad()
            penalty = self.linear.weight.square().sum() / (2 * len(rows))
            penalty.backward()
            total = penalty.detach()
            for x, y in self._chunks(features, labels, rows):
                loss = cross_entropy(self.logits(x), y, reduction="sum") / len(rows)
                loss.backward()
                total = total + loss.detach()
            return total

        optimizer.step(objective)

    def logits(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) / self.std)

    @torch.no_grad()
    def accuracy(self, features: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> float:
        chunks = self._chunks(features, labels, rows)
        return sum(int((self.logits(x).argmax(dim=1) == y).sum()) for x, y in chunks) / len(rows)

    def _chunks(self, features: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> Iterator[list[Tensor]]:
        for start in range(0, len(rows), CHUNK):
            part = rows[start : start + CHUNK]
            yield [torch.from_numpy(column[part]).to(self.device) for column in (features, labels)]
