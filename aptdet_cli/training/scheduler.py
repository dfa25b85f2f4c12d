"""The length of a run, and its learning-rate scheduler: a function of the step, with no state to save."""

import math

from aptdet_cli.recipes.schema import Schedule


def count_steps(schedule: Schedule, images: int) -> int:
    steps = max(math.ceil(schedule.epochs * images / schedule.batch), schedule.min_steps)
    return schedule.steps or min(steps, schedule.max_steps or steps)


def phases_of(schedule: Schedule, images: int, self_training: bool) -> list[range]:
    """The steps on the labels alone, then those of each round of self-training. Each restarts the rate."""
    first = count_steps(schedule, images)
    length, rounds = min(schedule.round_steps, first), schedule.rounds * self_training
    return [
        range(first),
        *(range(first + done * length, first + (done + 1) * length) for done in range(rounds)),
    ]


def learning_rate(schedule: Schedule, step: int, steps: int) -> float:
    warmup = min(schedule.warmup_steps, steps // 3)  # a shortened run still reaches its rate
    rate = schedule.lr * min(1, (step + 1) / (warmup + 1))
    if schedule.decay == "cosine":
        return rate * (1 + math.cos(math.pi * step / steps)) / 2
    return rate * schedule.drop_factor ** sum(step >= round(share * steps) for share in schedule.drops)
