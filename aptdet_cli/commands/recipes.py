import click

from aptdet_cli.commands import options


@click.command()
@click.argument("recipe", metavar="[NAME_OR_FILE]", required=False)
@options.overrides
@options.quiet
def recipes(recipe: str | None, overrides: tuple[str, ...]) -> None:
    """List the training recipes and the detectors, or print one recipe in full.

    The printed recipe is a TOML file that `train --recipe` takes, with each key's meaning beside its
    value. A file of your own may instead start with extends = "NAME" and give only the values that
    differ.

    \b
    Examples:
      aptdet recipes
      aptdet recipes quick --set schedule.epochs=40 > longer.toml
    """
    from dataclasses import replace
    from typing import Any

    from aptdet_cli.detectors import DETECTORS, options_of
    from aptdet_cli.recipes import as_toml, load_recipe, recipe_names

    if recipe:
        loaded = load_recipe(recipe, overrides)
        own: Any = options_of(loaded.model)
        click.echo(as_toml(replace(loaded, model=replace(loaded.model, options=own))).as_string(), nl=False)
        return
    width = max(map(len, recipe_names()))
    for name in recipe_names():
        click.echo(f"{name:{width}}  {load_recipe(name).about}")
    click.echo(f"\nDetectors: {', '.join(DETECTORS)}")
