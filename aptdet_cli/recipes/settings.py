"""Tables of settings, which pydantic checks and which say what each key means."""

import json
from dataclasses import dataclass, field, fields
from functools import cache, reduce
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from aptdet_cli.errors import UserError


@dataclass(frozen=True)
class Settings:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


Kind = TypeVar("Kind", bound=Settings)
_adapter: Any = cache(TypeAdapter)


def key(default: Any, meaning: str, **limits: float) -> Any:
    """A field of a `Settings` class. `limits` are pydantic's: ge, gt, le, lt, multiple_of, min_length."""
    metadata = {"description": meaning, **limits}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def validate(kind: type[Kind], table: dict[str, Any], source: str, prefix: str = "") -> Kind:
    """`kind` with the table's values in place of its defaults."""
    try:
        # As JSON, where strict pydantic takes a list for a tuple, but not "4" or true for a number.
        return _adapter(kind).validate_json(json.dumps(table, default=str), strict=True)
    except ValidationError as errors:
        error = errors.errors()[0]
    path = [part for part in error["loc"] if isinstance(part, str)]
    name = prefix + ".".join(path)
    if error["type"] == "unexpected_keyword_argument":
        known = ", ".join(one.name for one in fields(reduce(getattr, path[:-1], kind())))
        raise UserError(f"{source}: unknown key {name}; the keys there are {known}")
    if error["type"] == "value_error":
        raise UserError(f"{source}: {error['ctx']['error']}")
    reason = "it has too few items" if error["type"] == "missing" else error["msg"].replace("Input", "it")
    raise UserError(f"{source}: {name} cannot be {json.dumps(error['input'])}; {reason}")
