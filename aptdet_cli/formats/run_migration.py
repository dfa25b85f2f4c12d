"""Bringing a stored run's recipe up to date as it is read. Defaults in the code are always today's."""

import copy
from typing import Any

# For each key that some release lacked, the value that does what that release did, as TABLE.KEY, or as
# DETECTOR.KEY for one of [model.options].
FORMER_VALUES: dict[str, Any] = {
    # Lacking in 0.1.0
    "lite.balanced": False,
    "lite.edge_width": 0,
    # Lacking in 0.2.0
    "fcos.mask_convs": 0,
    "lite.backbone_dropout": 0.0,
    "lite.fixed_statistics": False,
    "lite.mask_width": 0,
    "lite.pixel_width": 0,
    "lite.predict_iou": False,
    "augment.random_crop": 0.0,
    "augment.stitch": 0.0,
    "input.object_side": 0,
    "input.scale": 0.0,
    "input.sure_score": 0.0,
    "input.tile": 0,
    "input.views": 0,
    "schedule.cpu_bfloat16": False,
    "schedule.round_steps": 250,
    "schedule.rounds": 0,
    "input.tone": "high-byte",
    "schedule.clip_each": False,
    "schedule.lr_factors": {},
}
CHANGED_DEFAULTS = frozenset({"model.options.dropout"})
FORMER_IDENTITY = {"unlabelled images": "none"}


def migrate_recipe(stored: dict[str, Any]) -> dict[str, Any]:
    recipe = copy.deepcopy(stored)
    tables = recipe | {recipe["model"]["detector"]: recipe["model"]["options"]}
    for key, value in FORMER_VALUES.items():
        table, name = key.split(".")
        tables.get(table, {}).setdefault(name, copy.copy(value))
    if recipe["schedule"]["decay"] == "cosine":
        recipe["schedule"]["drops"] = []  # they were ignored
    return recipe
