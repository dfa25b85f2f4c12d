"""Runs in other tools' formats. `to_NAME.py` has the `export(run, output)` of each target."""

from typing import Any

from aptdet_cli.data.scale import scale_of
from aptdet_cli.formats.runs import Run


def describe(run: Run, pad_multiple: int) -> dict[str, Any]:
    """What a user of an exported detector needs beside its weights, as plain JSON values."""
    scale = scale_of(run)
    return {
        "class_names": list(run.classes.names),
        "class_ids": list(run.classes.ids),
        "clustering": run.classes.clustering,
        "short_side": round(scale.magnification * scale.settings.short_side),
        "long_side": round(scale.magnification * scale.settings.long_side),
        "multiple": pad_multiple,
    }
