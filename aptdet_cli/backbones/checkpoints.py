"""Backbone weight files: SwAV's, DINO's and MoBY's as published, plain state dicts, and our own export."""

import json
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from timm.models import vision_transformer
from torch import Tensor, nn

from aptdet_cli.errors import UserError

DESCRIPTION_KEY = "aptdet_backbone"  # in the metadata of an exported backbone

CONTAINERS = ("teacher", "model", "state_dict")  # DINO's published backbones are its teachers
WRAPPERS = ("module.", "backbone.", "encoder.", "encoder_q.")  # outermost first
HEADS = ("fc.", "head.", "head_dist.", "classifier.", "projection_head.", "prototypes.")


class _Inert:
    """Stands in for a pickled object, and keeps nothing of it."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# What training scripts save beside their weights. None of these names is imported or called.
STAND_INS: list[Any] = [
    (OrderedDict, "yacs.config.CfgNode"),  # torch's loader fills only real dictionaries
    (_Inert, "argparse.Namespace"),
    (_Inert, "pathlib.PosixPath"),
    (_Inert, "numpy.dtype"),
    (_Inert, "numpy.core.multiarray.scalar"),
    (_Inert, "numpy._core.multiarray.scalar"),
]


def load_backbone_weights(net: nn.Module, name: str, file: Path) -> None:
    """Fill every weight of the timm network from the file, or refuse."""
    weights = _with_timm_names(_backbone_part(_read(file)), net)
    wanted = net.state_dict()
    faults = {
        "missing": [key for key in wanted if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in wanted and not key.startswith(HEADS)],
        "of another shape": [
            f"{key} {list(weights[key].shape)} for {list(value.shape)}"
            for key, value in wanted.items()
            if key in weights and weights[key].shape != value.shape
        ],
    }
    found = [
        f"{len(keys)} {fault} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
        for fault, keys in faults.items()
        if keys
    ]
    if found:
        raise UserError(
            f"{file}: its keys do not fit {name}: {', '.join(found)}; name the timm model it was made for"
        )
    net.load_state_dict(weights, strict=False)


def exported_description(file: Path) -> dict[str, Any]:
    """The name, mean and std that `aptdet export --to timm` wrote; empty for any other file."""
    if not _is_safetensors(file):
        return {}
    try:
        with safetensors.safe_open(file, "pt") as opened:
            return json.loads((opened.metadata() or {}).get(DESCRIPTION_KEY, "{}"))
    except safetensors.SafetensorError as error:
        raise _unreadable(file) from error


def _is_safetensors(file: Path) -> bool:
    if not file.is_file():
        raise UserError(f"{file}: no such weights file; check the path")
    with file.open("rb") as stream:
        return stream.read(9)[8:] == b"{"  # a length, then JSON


def _unreadable(file: Path) -> UserError:
    return UserError(f"{file}: not a whole safetensors or PyTorch weights file; fetch or export it again")


def _read(file: Path) -> dict[str, Any]:
    try:
        if _is_safetensors(file):
            return safetensors.torch.load_file(file)
        with (
            torch.serialization.safe_globals(STAND_INS),
            warnings.catch_warnings(action="ignore"),
            file.open("rb") as stream,  # given a path, torch goes by its suffix
        ):
            saved = torch.load(stream, map_location="cpu", weights_only=True)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle raises almost anything
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{file}: holds {code[1]}, which would have to be run; save the model's state_dict() alone"
            ) from error
        raise _unreadable(file) from error
    if not isinstance(saved, dict):
        raise _unreadable(file)
    return saved


def _backbone_part(saved: dict[str, Any]) -> dict[str, Tensor]:
    saved = next((saved[key] for key in CONTAINERS if isinstance(saved.get(key), dict)), saved)
    weights = {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}
    for wrapper in WRAPPERS:
        inside = {
            key.removeprefix(wrapper): value for key, value in weights.items() if key.startswith(wrapper)
        }
        weights = inside or weights
    return weights


def _with_timm_names(weights: dict[str, Tensor], net: nn.Module) -> dict[str, Tensor]:
    if "mask_token" in weights and isinstance(net, vision_transformer.VisionTransformer):
        return vision_transformer._convert_dinov2(weights, net)
    if "layers.0.downsample.reduction.weight" in weights:
        # The original Swin merges patches at the end of a stage, and timm's at the start of the next.
        return {
            re.sub(r"^layers\.(\d)(?=\.downsample)", lambda stage: f"layers.{int(stage[1]) + 1}", key): value
            for key, value in weights.items()
            if not key.endswith(("relative_position_index", "attn_mask"))
        }
    return weights
