"""Pretrain object detectors on unlabelled images. The Python API loads when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aptdet_cli.boxes import Boxes
    from aptdet_cli.errors import UserError
    from aptdet_cli.evaluation.scorecard import evaluate
    from aptdet_cli.formats.box_files import read_boxes, write_boxes
    from aptdet_cli.inference.api import load_detector
    from aptdet_cli.inference.found import Found

__version__ = "0.3.0"
__all__ = ["Boxes", "Found", "UserError", "evaluate", "load_detector", "read_boxes", "write_boxes"]

_MODULES = {
    "Boxes": "boxes",
    "Found": "inference.found",
    "UserError": "errors",
    "evaluate": "evaluation.scorecard",
    "load_detector": "inference.api",
    "read_boxes": "formats.box_files",
    "write_boxes": "formats.box_files",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
