"""The templates of the HTML pages."""

from typing import Any

import jinja2

from aptdet_cli.pictures.drawing import shorten


def render(template: str, **values: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("aptdet_cli.pictures", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["short"] = shorten
    return pages.get_template(template).render(**values)
