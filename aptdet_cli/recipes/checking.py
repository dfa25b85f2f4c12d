"""From TOML tables to typed settings. A misspelt key or a senseless value is an error."""

import dataclasses
import math
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from aptdet_cli.errors import UserError
from aptdet_cli.recipes.schema import Recipe

Settings = TypeVar("Settings")


def fill(kind: type[Settings], table: dict[str, Any], source: str, prefix: str = "") -> Settings:
    """The dataclass `kind` with the table's values in place of its defaults."""
    hints = get_type_hints(kind)
    for key in table.keys() - hints.keys():
        raise UserError(
            f"{source}: unknown key {prefix}{key}; the keys there are {', '.join(hints) or 'none'}"
        )
    return kind(**{key: _convert(value, hints[key], source, prefix + key) for key, value in table.items()})


def _convert(value: Any, hint: Any, source: str, key: str) -> Any:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return fill(kind, value, source, f"{key}.")
    if kind in (tuple, list) and isinstance(value, tuple | list):
        if kind is list or parts[-1] is ... or len(parts) == len(value):
            return kind(_convert(item, parts[0], source, key) for item in value)
    elif kind is float and type(value) in (int, float):
        return float(value)
    elif type(value) is kind or (kind is Literal and value in parts):
        return value
    if kind is Literal:
        wanted = " or ".join(map(str, parts))
    else:
        words = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
        wanted = words.get(kind, "a list like its default" if kind in (tuple, list) else "a table")
    raise UserError(f"{source}: {key} cannot be {value!r}; give {wanted}")


def check_ranges(recipe: Recipe, source: str) -> None:
    sizes, augment, schedule = recipe.input, recipe.augment, recipe.schedule
    rules = {
        "input.short_side from 16 to input.long_side": 16 <= sizes.short_side <= sizes.long_side,
        "augment.scale as [low, high], over 0": 0 < augment.scale[0] <= augment.scale[1],
        "schedule.batch and schedule.device_batch of 1 or more": min(schedule.batch, schedule.device_batch)
        > 0,
        "schedule.drops from 0 to 1": all(0 <= share <= 1 for share in schedule.drops),
    }
    for name in ("flip", "mosaic", "copy_paste", "colour"):
        rules[f"augment.{name} from 0 to 1"] = 0 <= getattr(augment, name) <= 1
    for table in ("input", "augment", "schedule"):
        for key, value in vars(getattr(recipe, table)).items():
            if isinstance(value, int | float):
                rules[f"a finite {table}.{key} of 0 or more"] = 0 <= value < math.inf
    for rule, holds in rules.items():
        if not holds:
            raise UserError(f"{source}: a value is out of range; give {rule}")
