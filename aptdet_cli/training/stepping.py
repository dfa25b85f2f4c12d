"""One optimiser step: accumulation, DDP's sum over ranks, and clipping. It waits for the device once."""

import logging
import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from aptdet_cli.amp import mixed_precision
from aptdet_cli.data.loading import rows_of, to_device
from aptdet_cli.detectors.factory import is_within
from aptdet_cli.detectors.interface import Batch, Detector
from aptdet_cli.errors import UserError
from aptdet_cli.recipes.schema import Schedule
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.muon import Muon, suits_muon

log = logging.getLogger(__name__)


class Stepper:
    def __init__(self, detector: Detector, schedule: Schedule, ranks: Ranks) -> None:
        self.detector, self.schedule, self.ranks = detector, schedule, ranks
        self.fitting: int | None = None  # images at once, after the device has run out of memory
        if schedule.freeze_backbone:
            detector.backbone.requires_grad_(False)
        self.optimizer = _build_optimizer(detector, schedule)
        float16 = ranks.device.type == "cuda" and mixed_precision(ranks.device).fast_dtype == torch.float16
        self.scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=float16)
        # Every gradient is a view of one buffer, so one call clears, checks or scales them all.
        weights = [weight for weight in detector.parameters() if weight.requires_grad]
        sizes = [weight.numel() for weight in weights]
        self.gradient = torch.zeros(sum(sizes), device=ranks.device)
        self.parts = list(self.gradient.split(sizes))
        for weight, part in zip(weights, self.parts, strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())
        self.ddp = None
        if ranks.world_size > 1:
            # Mask heads and last layers may be unused. Looking for them also keeps DDP from regrouping
            # its buckets after the first step, which would make a resumed run add in another order.
            self.ddp = DistributedDataParallel(detector, find_unused_parameters=True)

    def step(self, batches: list[Batch], rate: float) -> dict[str, float] | None:
        """Learn from this rank's batches. Returns the losses, or None, with no change, if not finite."""
        self.detector.train()
        self.detector.backbone.train(not self.schedule.freeze_backbone)
        statistics = [(buffer, buffer.clone()) for buffer in self.detector.buffers()]
        sums = self._accumulate_in_memory(batches)
        self.scaler.unscale_(self.optimizer)
        losses = self.ranks.all_reduce(torch.stack(list(sums.values())))
        *values, norm = torch.cat([losses, self.gradient.norm()[None]]).tolist()
        finite = math.isfinite(norm + sum(values))
        if finite:
            if 0 < self.schedule.clip < norm:
                self._clip(norm)
            for group in self.optimizer.param_groups:
                group["lr"] = rate * group["factor"]
            self.scaler.step(self.optimizer)
        else:
            for buffer, before in statistics:
                buffer.copy_(before)
        self.scaler.update()
        return dict(zip(sums, values, strict=True)) if finite else None

    def _accumulate_in_memory(self, batches: list[Batch]) -> dict[str, Tensor]:
        """Out of memory, start again on halves. Accumulation gives the same gradient."""
        while True:
            if size := self.fitting:
                batches = [
                    rows_of(batch, slice(start, start + size))
                    for batch in batches
                    for start in range(0, len(batch.sizes), size)
                ]
            try:
                return self._accumulate(batches)
            except torch.OutOfMemoryError as error:
                size = max(len(batch.sizes) for batch in batches)
                # Other ranks would be left inside their collectives, and norms would learn other statistics.
                norms = any(
                    isinstance(part, _BatchNorm) and part.training for part in self.detector.modules()
                )
                if size == 1 or self.ddp or norms:
                    remedy = f"schedule.device_batch below {size}" if size > 1 else "the size of the images"
                    raise UserError(f"the GPU is out of memory; lower {remedy}") from error
                self.fitting = math.ceil(size / 2)
                log.warning("%d images do not fit the GPU, so steps accumulate from %d", size, self.fitting)

    def _accumulate(self, batches: list[Batch]) -> dict[str, Tensor]:
        self.gradient.zero_()
        boxes = self.ranks.total(sum(len(target.boxes) for batch in batches for target in batch.targets))
        sums: dict[str, Tensor] = {}
        for batch in batches:
            share = len(batch.sizes) / self.schedule.batch
            batch.box_count = max(boxes, 1) * share
            with self.ddp.no_sync() if self.ddp and batch is not batches[-1] else nullcontext():
                with mixed_precision(self.ranks.device, self.schedule.cpu_bfloat16):
                    losses = (self.ddp or self.detector)(to_device(batch, self.ranks.device))
                weight = share * self.ranks.world_size  # DDP takes the mean over ranks
                self.scaler.scale(weight * torch.stack(list(losses.values())).sum()).backward()
            for name, loss in losses.items():
                sums[name] = sums.get(name, 0) + share * loss.detach().float()
        return sums

    def _clip(self, norm: float) -> None:
        if self.schedule.clip_each:
            factors = (self.schedule.clip / torch.stack(torch._foreach_norm(self.parts))).clamp(max=1)
            torch._foreach_mul_(self.parts, factors.unbind())
        else:
            self.gradient.mul_(self.schedule.clip / norm)


def _build_optimizer(detector: Detector, schedule: Schedule) -> torch.optim.Optimizer:
    in_backbone = {id(weight) for weight in detector.backbone.parameters()}
    class_layers, unused = detector.class_layers(), set(schedule.lr_factors)
    grouped: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, weight in detector.named_parameters():
        named = [module for module in schedule.lr_factors if f".{module}." in f".{name}."]
        unused -= set(named)
        if weight.requires_grad:
            factor = schedule.backbone_lr_factor if id(weight) in in_backbone else 1.0
            factor *= schedule.class_lr_factor if is_within(name, class_layers) else 1.0
            factor *= math.prod(schedule.lr_factors[module] for module in named)
            # Biases, norms, learned tokens and position tables do not decay.
            decay = schedule.weight_decay if weight.ndim > 1 and name.endswith("weight") else 0.0
            hidden = (
                id(weight) not in in_backbone
                and not is_within(name, class_layers)
                and name.endswith("weight")
            )
            muon = schedule.optimizer == "muon" and hidden and suits_muon(weight)
            grouped.setdefault((factor, decay, muon), []).append(weight)
    if unused:  # no error, as a recipe may serve another detector than its own
        log.warning("schedule.lr_factors: this detector has no module named %s", " or ".join(sorted(unused)))
    groups = [
        {"params": weights, "factor": f, "weight_decay": d, "muon": m}
        for (f, d, m), weights in grouped.items()
    ]
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, schedule.lr, momentum=0.9)
    return (Muon if schedule.optimizer == "muon" else torch.optim.AdamW)(groups, schedule.lr, fused=True)
