"""Refusals of [model.options] values that would otherwise fail deep inside torch."""

from aptdet_cli.errors import UserError


def check_positive(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) <= 0:
            raise UserError(f"model.options.{name}: {value} is too small; give a value above 0")


def check_share(options: object, *names: str) -> None:
    for name in names:
        if not 0 <= (value := getattr(options, name)) < 1:
            raise UserError(f"model.options.{name}: {value} is not a share; give at least 0 and less than 1")


def check_group_width(width: int) -> None:
    """Group normalisation splits the width into 32 groups, of two channels or more."""
    if width < 64 or width % 32:
        raise UserError(f"model.options.width: {width} does not fit; give a multiple of 32, from 64")
