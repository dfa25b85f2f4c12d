"""Do loading and augmentation keep up? A step in the loop, against a bare step on the same batch.

    python benchmarks/loading.py instances.json [RECIPE...]

The loop's step reads and augments its images, then runs the training loop's `Stepper`. The bare step is
the model's forward and backward pass and the optimiser's update, on that batch, ready on the device.
The two alternate, so that a busy machine slows both. Weights are random; nothing is downloaded.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import click
import torch

from aptdet_cli.amp import mixed_precision
from aptdet_cli.boxes import Boxes
from aptdet_cli.data.dataset import TrainDataset
from aptdet_cli.data.images import LabelledImages
from aptdet_cli.data.labels import read_labels
from aptdet_cli.data.loading import data_loader, to_device
from aptdet_cli.data.scale import Scale
from aptdet_cli.detectors.factory import build_detector
from aptdet_cli.detectors.interface import Batch, Detector
from aptdet_cli.hardware import choose_device, usable_cores
from aptdet_cli.recipes import load_recipe
from aptdet_cli.recipes.schema import Recipe
from aptdet_cli.training.distributed import Ranks
from aptdet_cli.training.stepping import Stepper

RECIPES = ("deformable-detr-pretrain", "vidt-pretrain", "mask-rcnn-pretrain", "cascade-mask-rcnn-pretrain")
MOST_RATIO = 1.15
RATE = 1e-6  # random weights and no warm-up would diverge at a recipe's own


@dataclass
class Cost:
    seconds: float = 0.0
    peak_bytes: int = 0  # of tensors on a GPU; 0 on a CPU


@dataclass(frozen=True)
class Meter:
    device: torch.device
    clock: Callable[[], float] = time.perf_counter

    @contextmanager
    def measure(self) -> Iterator[Cost]:
        cost, on_gpu = Cost(), self.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        start = self.clock()
        yield cost
        if on_gpu:
            torch.cuda.synchronize(self.device)
        cost.seconds = self.clock() - start
        cost.peak_bytes = torch.cuda.max_memory_allocated(self.device) if on_gpu else 0


def dataset_for(detector: Detector, recipe: Recipe, labels: Boxes) -> TrainDataset:
    images = LabelledImages(labels, Scale(recipe.input), detector.pad_multiple, detector.learns_masks)
    return TrainDataset(images, recipe.augment, detector.pad_multiple, seed=0)


def bare_step(stepper: Stepper, batch: Batch) -> None:
    stepper.optimizer.zero_grad(set_to_none=False)
    with mixed_precision(stepper.ranks.device, stepper.schedule.cpu_bfloat16):
        losses = stepper.detector.losses(batch)
    torch.stack(list(losses.values())).sum().backward()
    stepper.optimizer.step()


def time_steps(recipe: Recipe, labels: Boxes, steps: int, meter: Meter) -> list[tuple[Cost, Cost, Cost]]:
    """For each step, the cost of waiting for its batch, of the loop's step, and of the bare step."""
    gc.collect()  # an earlier model would count as memory
    size, device = recipe.schedule.device_batch, meter.device
    detector = build_detector(replace(recipe.model, weights="none"), len(labels.classes)).to(device)
    stepper = Stepper(detector, replace(recipe.schedule, batch=size), Ranks(device))
    numbers = ([list(range(step * size, (step + 1) * size))] for step in range(steps + 1))
    costs = []
    with closing(data_loader(dataset_for(detector, recipe, labels), numbers, device)) as loads:
        for _ in range(steps + 1):
            with meter.measure() as loading:
                [batch] = next(loads).batches
            with meter.measure() as loop:
                stepper.step([batch], RATE)
            batch = to_device(batch, device)
            with meter.measure() as bare:
                bare_step(stepper, batch)
            costs.append((loading, loop, bare))
    return costs[1:]  # the first step allocates the optimiser's state


@click.command(help=__doc__)
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.argument("recipes", nargs=-1)
@click.option("--steps", type=click.IntRange(1), default=10)
@click.option("--device")
@click.option("--cpu-time", is_flag=True, help="Count CPU time, for one thread on a shared machine.")
@click.option("--set", "overrides", multiple=True, metavar="TABLE.KEY=VALUE", help="Change a recipe value.")
def main(
    labels: Path,
    recipes: tuple[str, ...],
    steps: int,
    device: str | None,
    cpu_time: bool,
    overrides: tuple[str, ...],
) -> None:
    torch.set_num_threads(usable_cores())
    torch.manual_seed(0)
    boxes, slow = read_labels(labels, None, class_agnostic=False), []
    meter = Meter(choose_device(device), time.process_time if cpu_time else time.perf_counter)
    print(f"{'recipe':30}{'loading s':>10}{'loop s':>10}{'bare s':>10}{'ratio':>8}")
    for name in recipes or RECIPES:
        costs = time_steps(load_recipe(name, overrides), boxes, steps, meter)
        loading, step, bare = (statistics.fmean(c.seconds for c in part) for part in zip(*costs, strict=True))
        loop = loading + step
        print(f"{name:30}{loading:10.3f}{loop:10.3f}{bare:10.3f}{loop / bare:8.2f}", flush=True)
        if loop / bare > MOST_RATIO:
            slow.append(name)
    if slow:
        raise click.ClickException(f"the loop is over {MOST_RATIO} times the bare step: {', '.join(slow)}")


if __name__ == "__main__":
    main()
