"""A run's backbone alone, as a safetensors file with timm's keys."""

import json
from pathlib import Path

from safetensors.torch import save

from aptdet_cli.backbones.checkpoints import DESCRIPTION_KEY
from aptdet_cli.detectors.factory import load_model, weights_of
from aptdet_cli.formats.runs import Run, write_atomically


def export(run: Run, output: Path) -> None:
    backbone = load_model(run).backbone
    description = {
        "name": backbone.name,
        "mean": backbone.mean.flatten().tolist(),
        "std": backbone.std.flatten().tolist(),
    }
    write_atomically(output, save(weights_of(backbone.net), {DESCRIPTION_KEY: json.dumps(description)}))
