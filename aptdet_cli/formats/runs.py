"""A run: the folder that `train` writes. It is finished once `model.safetensors` is there."""

import errno
import fcntl
import hashlib
import itertools
import json
import logging
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tomli_w

from aptdet_cli.boxes import Classes
from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path

KIND, VERSION = "aptdet run", 1
CARD, RECIPE, METRICS, LOCK = "run.json", "recipe.toml", "metrics.jsonl", "lock"
MODEL, RESUME = "model.safetensors", "resume.safetensors"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: Path
    recipe: dict[str, Any]  # every value, defaults too, so that no later release changes the model
    classes: Classes
    identity: dict[str, str]  # a digest of each thing that decides the weights
    origin: dict[str, Any]
    digest: str | None = None  # SHA-256 of the finished model

    @property
    def finished(self) -> bool:
        return (self.folder / MODEL).exists()

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / METRICS
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
        except ValueError as error:
            raise UserError(f"{path}: the log is damaged; restore it or delete it") from error


def open_run(folder: Path) -> Run:
    if not (folder / CARD).is_file():
        raise UserError(f"{folder}: not a run, as it has no {CARD}; give a folder that `aptdet train` wrote")
    try:
        card = json.loads((folder / CARD).read_bytes())
        if (card["kind"], card["version"]) != (KIND, VERSION):
            raise UserError(
                f"{folder}: {card['kind']} of format {card['version']}; upgrade aptdet to read it"
            )
        listed = card["classes"]
        classes = Classes(tuple(listed["ids"]), tuple(listed["names"]), listed["clustering"])
        recipe = tomllib.loads((folder / RECIPE).read_text(encoding="utf-8"))
        return Run(folder, recipe, classes, card["identity"], card["origin"], card["digest"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}: {CARD} or {RECIPE} is damaged; restore it, or train again") from error


def open_finished_run(folder: Path) -> Run:
    run = open_run(folder)
    if not run.finished:
        raise UserError(f"{folder}: training has not finished; repeat its `aptdet train` command to resume")
    check_run(run)
    return run


def check_run(run: Run) -> None:
    """Refuse a run whose files were cut or changed."""
    from safetensors import SafetensorError, safe_open

    run.metrics()
    if digest_of(run.recipe) != run.identity["recipe"]:
        raise UserError(f"{run.folder / RECIPE}: changed since training began; restore it, or train again")
    if run.finished and file_digest(run.folder / MODEL) != run.digest:
        raise UserError(f"{run.folder / MODEL}: cut or damaged; restore it, or delete it and train again")
    if (run.folder / RESUME).exists():
        try:
            safe_open(run.folder / RESUME, "numpy")
        except SafetensorError as error:
            raise UserError(f"{run.folder / RESUME}: cut or damaged; delete it to start afresh") from error


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_file(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_card(run: Run) -> None:
    card = {"kind": KIND, "version": VERSION, "identity": run.identity, "digest": run.digest}
    card |= {"origin": run.origin, "classes": asdict(run.classes)}
    write_file(run.folder / RECIPE, tomli_w.dumps(run.recipe).encode())
    write_file(run.folder / CARD, json.dumps(card, indent=1).encode())


def write_metrics(run: Run, records: list[dict[str, Any]]) -> None:
    write_file(run.folder / METRICS, "".join(json.dumps(record) + "\n" for record in records).encode())


@contextmanager
def claim_run(run: Run, move_outdated: bool) -> Iterator[None]:
    """Hold the run's folder for this process alone. It may be new, or hold this same run."""
    folder = run.folder
    ours = (folder / CARD).exists() or (folder / LOCK).exists()
    if not ours and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder}: it holds something that is not a run; choose another -o")
    with _locked(folder):
        there = open_run(folder).identity if (folder / CARD).exists() else None
        if there is None:
            write_card(run)
        if there in (None, run.identity):
            yield
            return
        changed = " and ".join(name for name in run.identity if there.get(name) != run.identity[name])
        if not move_outdated:
            keep = f", or go on with --recipe {folder / RECIPE}" if changed == "recipe" else ""
            raise UserError(
                f"{folder}: this run differs in its {changed}; use another -o or --move-outdated{keep}"
            )
        names = (folder.with_name(f"{folder.name}.old{number}") for number in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        log.warning("%s differs in its %s, and is now %s", folder, changed, aside)
    with claim_run(run, move_outdated=False):
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel frees it however the job ends
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"{folder}: another job is training here; wait, or use another -o") from error
            # Lustre is often mounted without locks. Every write is a rename, so files stay whole.
            log.warning("%s: this file system has no locks, so start only one job on this run", folder)
        yield
