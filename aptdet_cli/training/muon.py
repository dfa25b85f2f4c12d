"""Muon (Jordan and others, 2024) for hidden matrices and kernels, with AdamW for all other weights.

A small head fits its labels in about a third of AdamW's steps. torch's own Muon takes no kernels.
"""

from typing import Any

import torch
from torch import Tensor

from aptdet_cli.amp import frozen_precision

MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS, QUINTIC = 5, (3.4445, -4.775, 2.0315)
ADAM_RMS = 0.4  # of an update, so that one rate serves both optimisers
LEAST_OUTPUTS = 8  # narrower layers predict something, and are left to AdamW


def suits_muon(weight: Tensor) -> bool:
    return weight.ndim > 1 and len(weight) >= LEAST_OUTPUTS


class Muon(torch.optim.AdamW):
    """Groups with a true "muon" take orthogonalised momentum, and the rest AdamW's step."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        super().step()
        self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group["muon"] else ():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                update = orthogonalise(weight.grad.lerp(momentum, MOMENTUM).flatten(1))  # Nesterov's
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(
                    update.reshape(weight.shape), alpha=group["lr"] * ADAM_RMS * max(update.shape) ** 0.5
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # AdamW's wants a step count for every weight


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near 1, by Newton-Schulz iteration."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    with frozen_precision(matrix.device):
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = wide @ wide.T
            wide = wide.addmm(
                gram.addmm(gram, gram, beta=QUINTIC[1], alpha=QUINTIC[2]), wide, beta=QUINTIC[0]
            )
    return wide.T if tall else wide
