"""The [model.options] of `lite`. A new key needs a line in formats/run_migration.py."""

from dataclasses import dataclass

from aptdet_cli.recipes.settings import Settings, key


@dataclass(frozen=True)
class LiteOptions(Settings):
    width: int = key(96, "channels of the head", ge=8, multiple_of=8)
    layers: tuple[int, ...] = key((), "of the backbone, from 0 or from -1; [] for those of `featurize`")
    dropout: float = key(0.1, "of the backbone's channels", ge=0, lt=1)
    balanced: bool = key(True, "bring the backbone's channels to one scale, and compare centred cells")
    edge_width: int = key(16, "channels of the edge finder; with 0, near boxes vote on the edges", ge=0)
