"""One optimiser step: accumulation, the sum over ranks, clipping, and the rate."""

import math

import torch
from torch import Tensor

from aptdet_cli.amp import mixed_precision
from aptdet_cli.data.dataset import to_device
from aptdet_cli.detectors.factory import is_within
from aptdet_cli.detectors.interface import Batch, Detector
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training.distributed import Ranks


def count_steps(schedule: Schedule, images: int) -> int:
    steps = max(math.ceil(schedule.epochs * images / schedule.batch), schedule.min_steps)
    return schedule.steps or min(steps, schedule.max_steps or steps)


def learning_rate(schedule: Schedule, step: int, steps: int) -> float:
    warmup = min(schedule.warmup_steps, steps // 3)  # a shortened run still reaches its rate
    rate = schedule.lr * min(1, (step + 1) / (warmup + 1))
    if schedule.decay == "cosine":
        return rate * (1 + math.cos(math.pi * step / steps)) / 2
    return rate * schedule.drop_factor ** sum(step >= round(share * steps) for share in schedule.drops)


class Stepper:
    def __init__(self, detector: Detector, schedule: Schedule, ranks: Ranks) -> None:
        self.detector, self.schedule, self.ranks = detector, schedule, ranks
        if schedule.freeze_backbone:
            detector.backbone.requires_grad_(False)
        self.optimizer = _build_optimizer(detector, schedule)
        float16 = ranks.device.type == "cuda" and mixed_precision(ranks.device).fast_dtype == torch.float16
        self.scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=float16)
        # Every gradient is a view of one buffer, so one call sums them over ranks and one checks them.
        weights = [weight for weight in detector.parameters() if weight.requires_grad]
        sizes = [weight.numel() for weight in weights]
        self.gradient = torch.zeros(sum(sizes), device=ranks.device)
        for weight, part in zip(weights, self.gradient.split(sizes), strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())

    def step(self, batches: list[Batch], rate: float) -> dict[str, float] | None:
        """Learn from this rank's batches. Returns the losses, or None, with no change, if not finite."""
        self.detector.train()
        self.detector.backbone.train(not self.schedule.freeze_backbone)
        statistics = [(buffer, buffer.clone()) for buffer in self.detector.buffers()]
        losses = self._accumulate(batches)
        self.ranks.all_reduce(self.gradient)
        self.scaler.unscale_(self.optimizer)
        norm = float(self.gradient.norm())
        finite = math.isfinite(norm + sum(losses.values()))
        if finite:
            if 0 < self.schedule.clip < norm:
                self.gradient.mul_(self.schedule.clip / norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["factor"]
            self.scaler.step(self.optimizer)
        else:
            for buffer, before in statistics:
                buffer.copy_(before)
        self.scaler.update()
        return losses if finite else None

    def _accumulate(self, batches: list[Batch]) -> dict[str, float]:
        self.gradient.zero_()
        [boxes] = self.ranks.totals(sum(len(target.boxes) for batch in batches for target in batch.targets))
        sums: dict[str, Tensor] = {}
        for batch in batches:
            share = len(batch.sizes) / self.schedule.batch
            batch.box_count = max(boxes, 1) * share
            with mixed_precision(self.ranks.device):
                losses = self.detector.losses(to_device(batch, self.ranks.device))
            self.scaler.scale(share * torch.stack(list(losses.values())).sum()).backward()
            for name, loss in losses.items():
                sums[name] = sums.get(name, 0) + share * loss.detach().float()
        return dict(zip(sums, self.ranks.all_reduce(torch.stack(list(sums.values()))).tolist(), strict=True))


def _build_optimizer(detector: Detector, schedule: Schedule) -> torch.optim.Optimizer:
    in_backbone = {id(weight) for weight in detector.backbone.parameters()}
    class_layers = detector.class_layers()
    grouped: dict[tuple[float, float], list[Tensor]] = {}
    for name, weight in detector.named_parameters():
        if weight.requires_grad:
            factor = schedule.backbone_lr_factor if id(weight) in in_backbone else 1.0
            factor *= schedule.class_lr_factor if is_within(name, class_layers) else 1.0
            # Biases, norms, learned tokens and position tables do not decay.
            decay = schedule.weight_decay if weight.ndim > 1 and name.endswith("weight") else 0.0
            grouped.setdefault((factor, decay), []).append(weight)
    groups = [{"params": weights, "factor": f, "weight_decay": d} for (f, d), weights in grouped.items()]
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, schedule.lr, momentum=0.9)
    return torch.optim.AdamW(groups, schedule.lr, fused=True)
