"""Recipes: TOML files that say how to build and train a detector."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aptdet_cli.errors import UserError
from aptdet_cli.recipes.checking import check_ranges, fill
from aptdet_cli.recipes.schema import Recipe

FOLDER = Path(__file__).parent


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load_recipe(name_or_file: str, overrides: Iterable[str] = ()) -> Recipe:
    """A built-in recipe or a file, with `table.key=value` overrides on top."""
    return override(_read_tables(name_or_file, Path(), ()), overrides, name_or_file)


def override(tables: dict[str, Any], overrides: Iterable[str], source: str) -> Recipe:
    for text in overrides:
        tables = _merge(tables, _parse_override(text))
    recipe = fill(Recipe, tables, source)
    check_ranges(recipe, source)
    return recipe


def _read_tables(name_or_file: str, beside: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    path = FOLDER / f"{name_or_file}.toml" if name_or_file in recipe_names() else beside / name_or_file
    if not path.is_file():
        raise UserError(f"{name_or_file}: no such recipe or file; `aptdet recipes` lists the built-in ones")
    if path.resolve() in children:
        raise UserError(f"{path}: the recipe extends itself; remove its `extends`")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: not TOML ({error}); `aptdet recipes quick` prints a model") from error
    if "extends" not in tables:
        return tables
    return _merge(_read_tables(str(tables.pop("extends")), path.parent, (*children, path.resolve())), tables)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if changes.get("detector", base.get("detector")) != base.get("detector"):
        merged.pop("options", None)  # they were another detector's
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both_tables else value
    return merged


def _parse_override(text: str) -> dict[str, Any]:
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
