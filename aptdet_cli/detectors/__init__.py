"""Detectors by name. `some-name` is the class `SomeName`, whatever its case, in `some_name.py`."""

import importlib
from typing import TYPE_CHECKING

from aptdet_cli.formats.errors import UserError

if TYPE_CHECKING:
    from aptdet_cli.detectors.interface import Detector


def detector_class(name: str) -> type["Detector"]:
    from aptdet_cli.recipes import detector_names

    if name not in detector_names():
        raise UserError(f"{name}: no such detector; choose from {', '.join(detector_names())}")
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return next(value for key, value in vars(module).items() if key.lower() == name.replace("-", ""))
