"""Where a run has got to, and saving that so that it resumes exactly."""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from aptdet_cli.detectors.factory import weights_of
from aptdet_cli.formats.runs import RESUME, Run, write_atomically, write_metrics, write_model
from aptdet_cli.training.stepping import Stepper


@dataclass
class Position:
    step: int = 0  # steps done
    records: list[dict[str, Any]] = field(default_factory=list)  # the metrics log
    best: dict[str, Tensor] = field(default_factory=dict)  # with --keep-best, the weights of the best AP


def save_checkpoint(run: Run, stepper: Stepper, position: Position) -> None:
    parts = {"model": weights_of(stepper.detector), "best": position.best}
    parts |= {str(number): moments for number, moments in stepper.optimizer.state_dict()["state"].items()}
    tensors = {
        f"{part}/{name}": value.cpu().contiguous() for part in parts for name, value in parts[part].items()
    }
    notes = {"step": position.step, "records": position.records, "scaler": stepper.scaler.state_dict()}
    write_atomically(run.folder / RESUME, save(tensors, {"notes": json.dumps(notes)}))
    write_metrics(run, position.records)


def load_checkpoint(run: Run, stepper: Stepper) -> Position:
    path = run.folder / RESUME
    if not path.exists():
        return Position()
    parts: dict[str, dict[str, Tensor]] = {}
    for key, value in load_file(path).items():
        part, name = key.split("/", 1)
        parts.setdefault(part, {})[name] = value
    stepper.detector.load_state_dict(parts.pop("model"))
    best = parts.pop("best", {})
    state = {int(number): moments for number, moments in parts.items()}
    stepper.optimizer.load_state_dict(stepper.optimizer.state_dict() | {"state": state})
    # Fused AdamW goes by memory order, so a channels-last weight needs its moments laid out alike.
    for weight, moments in stepper.optimizer.state.items():
        moments |= {
            name: torch.empty_like(weight).copy_(value) for name, value in moments.items() if value.ndim
        }
    with safe_open(path, "pt") as file:
        notes = json.loads(file.metadata()["notes"])
    if notes["scaler"]:
        stepper.scaler.load_state_dict(notes["scaler"])
    return Position(notes["step"], notes["records"], best)


def save_finished(run: Run, stepper: Stepper, position: Position) -> None:
    write_metrics(run, position.records)
    write_model(run, save(position.best or weights_of(stepper.detector)))
