import click

from aptdet_cli.commands import options


@click.command()
@click.argument("recipe", metavar="[NAME_OR_FILE]", required=False)
@options.overrides
@options.quiet
def recipes(recipe: str | None, overrides: tuple[str, ...]) -> None:
    """List the training recipes and the detectors, or print one recipe in full.

    The printed recipe is a TOML file that `train --recipe` takes. A file of your own may instead start
    with extends = "NAME" and give only the values that differ.

    \b
    Examples:
      aptdet recipes
      aptdet recipes quick --set schedule.epochs=40 > longer.toml
    """
    from dataclasses import asdict

    import tomli_w

    from aptdet_cli.detectors import DETECTORS
    from aptdet_cli.recipes import load_recipe, recipe_names

    if recipe:
        click.echo(tomli_w.dumps(asdict(load_recipe(recipe, overrides))), nl=False)
        return
    width = max(map(len, recipe_names()))
    for name in recipe_names():
        click.echo(f"{name:{width}}  {load_recipe(name).about}")
    click.echo(f"\nDetectors: {', '.join(DETECTORS)}")
