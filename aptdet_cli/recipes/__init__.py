"""Recipes: TOML files that say how to build and train a detector."""

import tomllib
from collections.abc import Iterable
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import Any

import tomlkit

from aptdet_cli.errors import UserError
from aptdet_cli.formats.runs import CARD, RECIPE, Run, open_run
from aptdet_cli.recipes.schema import Recipe
from aptdet_cli.recipes.settings import Settings, validate

FOLDER = Path(__file__).parent

Tables = dict[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load_recipe(name_or_file: str, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a file, with `table.key=value` overrides on top."""
    return override(reduce(merge, (tables for _, tables in _lineage(name_or_file))), overrides, name_or_file)


def recipe_of(run: Run) -> Recipe:
    return validate(Recipe, run.recipe, str(run.folder))


def override(tables: Tables, overrides: Iterable[str], source: str) -> Recipe:
    return validate(Recipe, reduce(merge, map(_parse_override, overrides), tables), source)


def users_values(name_or_file: str | None, overrides: Iterable[str]) -> Tables:
    """What the user's own files and overrides state, without what they inherit from built-in recipes."""
    files = [tables for path, tables in _lineage(name_or_file or "quick") if path.parent != FOLDER]
    return reduce(merge, [*files, *map(_parse_override, overrides)], {})


def as_toml(settings: Settings, table: Any = None) -> Any:
    """A TOML document with each key's meaning beside its value."""
    table = tomlkit.document() if table is None else table
    for one in fields(settings):
        value = getattr(settings, one.name)
        if isinstance(value, Settings):
            table[one.name] = as_toml(value, tomlkit.table())
            continue
        item: Any = tomlkit.item(value)
        if isinstance(value, dict):
            item = tomlkit.inline_table()
            item.update(value)
        item.comment(one.metadata["description"])
        table[one.name] = item
    return table


def _lineage(
    name_or_file: str, beside: Path = Path(), children: tuple[Path, ...] = ()
) -> list[tuple[Path, Tables]]:
    """The files that the recipe extends, and last its own."""
    path = FOLDER / f"{name_or_file}.toml" if name_or_file in recipe_names() else beside / name_or_file
    if not path.is_file():
        raise UserError(f"{name_or_file}: no such recipe or file; `aptdet recipes` lists the built-in ones")
    if path.resolve() in children:
        raise UserError(f"{path}: the recipe extends itself; remove its `extends`")
    if path.name == RECIPE and path.with_name(CARD).exists():
        return [(path, open_run(path.parent).recipe)]
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: not TOML ({error}); `aptdet recipes quick` prints a model") from error
    if "extends" not in tables:
        return [(path, tables)]
    return [*_lineage(str(tables.pop("extends")), path.parent, (*children, path.resolve())), (path, tables)]


def merge(base: Tables, changes: Tables) -> Tables:
    merged = dict(base)
    if changes.get("detector", base.get("detector")) != base.get("detector"):
        merged.pop("options", None)  # they were another detector's
    if changes.get("decay") == "cosine":
        merged.pop("drops", None)  # they were another decay's
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _parse_override(text: str) -> Tables:
    keys, equals, spelled = text.partition("=")
    if not equals:
        raise UserError(f"--set {text}: no value; write TABLE.KEY=VALUE, as in schedule.lr=1e-4")
    try:
        value: Any = tomllib.loads(f"value = {spelled}")["value"]
    except tomllib.TOMLDecodeError:
        value = spelled  # a name needs no quotes
    for key in reversed(keys.strip().split(".")):
        value = {key: value}
    return value
