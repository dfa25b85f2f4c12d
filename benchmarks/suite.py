"""The few-label suite: AP from ten labelled photos on four domains, with its baselines.

DATA holds a folder for each set, with train/ and valid/, each with _annotations.coco.json, and train/ with
the draws _ten-0.json and _ten-1.json. Everything is kept in OUT, so a second call goes on where the first
stopped, and all rows share one pretraining. Several calls can share OUT if their sets differ.
"""

import json
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import click

SETS = ("aquarium", "thermal", "nuclei", "cards")
ROWS = {
    "default": "pretraining, ten photos, self-training: what `make finetune` does",
    "pretrained": "the same without self-training",
    "self-trained": "the same without pretraining",
    "none": "ten photos alone",
    "long": "ten photos alone, for as many steps as `default` takes in all",
    "stage2": "as `default`, from stage 2",
    "all": "pretraining, and every label",
    "names": "a simulated user's names, and no box",
    "names-and-ten": "those names, and ten photos",
    "wrong-names": "those names, with one in ten changed to another class",
    "fast": "the student of `default`: what `make fast` does",
}
WITHOUT_DRAWS = ("all", "names", "wrong-names")
STAGE2 = "--set augment.stitch=0.5 --set input.score_power=3 --set schedule.epochs=6"  # the Makefile's
QUICK_IMAGES, QUICK_STEPS = 60, 300
ALL = "_annotations.coco.json"


@dataclass
class Trial:
    """One set."""

    data: Path
    out: Path
    recipe: str
    quick: bool

    def shell(self, line: str, **paths: object) -> None:
        line = line.format(**{name: shlex.quote(str(path)) for name, path in paths.items()})
        script = f'aptdet() {{ {shlex.quote(sys.executable)} -m aptdet_cli "$@"; }}; {line}'
        subprocess.run(["bash", "-o", "pipefail", "-c", script], check=True)

    def file(self, name: str, line: str, **paths: object) -> Path:
        if not (self.out / name).exists():
            self.shell(line + " -o {result}", result=self.out / name, **paths)
        return self.out / name

    def train(self, name: str, labels: Path, *options: object) -> Path:
        if not (self.out / name / "model.safetensors").exists():
            words = shlex.join(
                map(str, (labels, *options, "--cache", self.out / "cache", "-o", self.out / name))
            )
            self.shell("aptdet train " + words.replace("{", "{{").replace("}", "}}"))
        return self.out / name

    def stage(self, number: int) -> Path:
        length = ("--steps", QUICK_STEPS) if self.quick else ()
        if number == 2:
            options = "--init", self.stage(1), "--recipe", self.recipe, *STAGE2.split(), *length
            return self.train("stage2", self.stage0(), *options)
        return self.train("stage1", self.stage0(), "--recipe", self.recipe, *length)

    def stage0(self) -> Path:
        line = "aptdet featurize {images} | aptdet propose"
        found = self.file("proposals.h5", line, images=self.data / "train")
        return self.file("stage0.h5", "aptdet cluster {found}", found=found)

    def relabelled(self, run: Path, *options: str) -> Path:
        line = " ".join(["aptdet relabel {run} {images} --cache {cache}", *options])
        return self.file(
            f"{run.name}.h5", line, run=run, images=self.data / "train", cache=self.out / "cache"
        )

    def named(self, name: str, labels: Path | None, wrong: float) -> Path:
        boxes, user = self.relabelled(self.stage(1)), Path(__file__).with_name("naming.py")
        tiles = self.file("gallery.json", "aptdet gallery {boxes} --json", boxes=boxes)
        line = f"{{python}} {{user}} {{tiles}} {{truth}} --wrong {wrong}"
        paths = {"python": sys.executable, "user": user, "tiles": tiles, "truth": self.data / "train" / ALL}
        names = self.file("wrong-names.csv" if wrong else "names.csv", line, **paths)
        line = "aptdet name {boxes} --names {names}" + (" --labels {labels}" if labels else "")
        return self.file(f"{name}.h5", line, boxes=boxes, names=names, labels=labels)

    def run(self, row: str, draw: int) -> Path:
        name, labels = (
            name_of(row, draw),
            self.data / "train" / (ALL if row == "all" else f"_ten-{draw}.json"),
        )
        if row == "fast":
            found = self.relabelled(self.run("default", draw), "--min-score 0.25")
            return self.train(name, found, "--recipe", "fast")
        options: list[object] = ["--recipe", f"{self.recipe}-finetune"]
        if row in ("self-trained", "none", "long"):
            options += ["--model-of", self.recipe]
        else:
            options += ["--init", self.stage(2 if row == "stage2" else 1)]
        if row in ("default", "self-trained", "stage2") or "names" in row:
            options += ["--unlabelled", self.data / "train", *(("--set", "schedule.rounds=1") * self.quick)]
        if row == "long":
            runs = self.stage(1), self.run("default", draw)
            options += [
                "--steps",
                sum(json.loads((run / "run.json").read_text())["origin"]["steps"] for run in runs),
            ]
        if "names" in row:
            labels = self.named(
                name, labels if row == "names-and-ten" else None, 0.1 * (row == "wrong-names")
            )
        return self.train(name, labels, *options)

    def score(self, row: str, draw: int) -> None:
        truth = self.data / "valid" / ALL
        if self.quick:  # ideas are tried on other photos of the training set, which keeps valid/ unseen
            source, ten = self.data / "train" / ALL, self.data / "train" / f"_ten-{draw}.json"
            share = QUICK_IMAGES / len(json.loads(source.read_text())["images"])
            line = f"aptdet subset {{source}} --without {{ten}} --fraction {share}"
            truth = self.file(f"held-out-{draw}.json", line, source=source, ten=ten)
        self.evaluate(self.run(row, draw), truth)

    def evaluate(self, run: Path, truth: Path) -> Path:
        line = "aptdet predict {run} {truth} --cache {cache}"
        found = self.file(f"{run.name}-found.h5", line, run=run, truth=truth, cache=self.out / "cache")
        line = "aptdet evaluate {found} --truth {truth} --json"
        return self.file(f"{run.name}.json", line, found=found, truth=truth)


def name_of(row: str, draw: int) -> str:
    return row if row in WITHOUT_DRAWS else f"{row}-{draw}"


def table(out: Path) -> str:
    """Every figure that OUT holds."""
    lines = [f"| | {' | '.join(SETS)} | Mean |", "|---" * (len(SETS) + 2) + "|"]
    for row in ROWS:
        files = [sorted({out / name / f"{name_of(row, draw)}.json" for draw in (0, 1)}) for name in SETS]
        cells = [
            [100 * json.loads(file.read_text())["AP"] for file in some if file.exists()] for some in files
        ]
        if any(cells):
            mean = f"{statistics.mean(map(statistics.mean, cells)):.1f}" if all(cells) else ""
            shown = (", ".join(f"{value:.1f}" for value in cell) for cell in cells)
            lines.append(f"| {row} | {' | '.join(shown)} | {mean} |")
    return "\n".join(lines)


@click.command(
    help=__doc__, epilog="\b\nRows:\n" + "\n".join(f"  {row:14} {what}" for row, what in ROWS.items())
)
@click.argument("data", type=click.Path(path_type=Path, exists=True))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--set", "sets", type=click.Choice(SETS), multiple=True, default=SETS)
@click.option(
    "--row", "rows", type=click.Choice(list(ROWS)), multiple=True, default=["default", "none", "long"]
)
@click.option(
    "--draw", "draws", type=click.IntRange(0, 1), multiple=True, help="Default: both, or 0 if --quick."
)
@click.option("--recipe", default="quick", help="Pretrain with RECIPE, and fine-tune with RECIPE-finetune.")
@click.option("--quick", is_flag=True, help="Train briefly, and score on training photos, in OUT/quick.")
def main(
    data: Path, out: Path, sets: tuple[str], rows: tuple[str], draws: tuple[int], recipe: str, quick: bool
) -> None:
    out = out / "quick" if quick else out
    for row in rows:
        for draw in draws or ((0,) if quick else (0, 1)):
            for name in sets:
                (out / name).mkdir(parents=True, exist_ok=True)
                Trial(data / name, out / name, recipe, quick).score(row, draw)
    click.echo(table(out))


if __name__ == "__main__":
    main()
