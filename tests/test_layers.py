"""The package's imports point one way."""

import ast
from pathlib import Path

import pytest

import aptdet_cli

PACKAGE = Path(aptdet_cli.__file__).parent
# From the bottom up. Each may import only those before it.
LAYERS = [
    *("errors", "hardware", "progress", "amp", "files", "boxes", "formats", "recipes", "backbones"),
    *(
        "detectors",
        "discovery",
        "naming",
        "data",
        "inference",
        "evaluation",
        "training",
        "exporting",
        "pictures",
    ),
    *("commands", "cli", "__main__", "__init__"),
]


def imports_of(layer):
    for file in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{name.name}" for name in node.names)
            elif isinstance(node, ast.Import):
                yield from (name.name for name in node.names)


def test_every_module_has_a_layer():
    assert {file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")} == set(
        LAYERS
    )


@pytest.mark.parametrize("layer", LAYERS)
def test_no_import_points_up(layer):
    used = {name.split(".")[1] for name in imports_of(layer) if name.startswith("aptdet_cli.")}
    assert not used & set(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize("layer", ["files", "boxes", "formats", "recipes"])
def test_reading_and_writing_needs_no_torch(layer):
    assert not {name.split(".")[0] for name in imports_of(layer)} & {"torch", "torchvision", "timm"}
