"""The length of a run, and its learning-rate scheduler: a function of the step, with no state to save."""

import math

from aptdet_cli.recipes.schema import Schedule


def count_steps(schedule: Schedule, images: int) -> int:
    steps = max(math.ceil(schedule.epochs * images / schedule.batch), schedule.min_steps)
    return schedule.steps or min(steps, schedule.max_steps or steps)


def learning_rate(schedule: Schedule, step: int, steps: int) -> float:
    warmup = min(schedule.warmup_steps, steps // 3)  # a shortened run still reaches its rate
    rate = schedule.lr * min(1, (step + 1) / (warmup + 1))
    if schedule.decay == "cosine":
        return rate * (1 + math.cos(math.pi * step / steps)) / 2
    return rate * schedule.drop_factor ** sum(step >= round(share * steps) for share in schedule.drops)
