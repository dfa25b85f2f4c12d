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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from aptdet_cli.boxes import Classes
from aptdet_cli.errors import UserError
from aptdet_cli.files.output import atomic_path
from aptdet_cli.formats.run_migration import CHANGED_DEFAULTS, FORMER_IDENTITY, migrate_recipe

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
    migrated_keys: frozenset[str] = (
        frozenset()
    )  # of the recipe: those that its release lacked or set otherwise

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
        classes = Classes.from_stored(card["classes"])
        stored = tomllib.loads((folder / RECIPE).read_text(encoding="utf-8"))
        recipe, identity = migrate_recipe(stored), card["identity"]
        if identity["recipe"] == digest_of(stored):  # or `check_run` finds that it was changed
            identity["recipe"] = digest_of(recipe)
        migrated_keys = frozenset(dotted(recipe).keys() - dotted(stored).keys())
        if migrated_keys:
            migrated_keys |= CHANGED_DEFAULTS
            identity = FORMER_IDENTITY | identity
        return Run(folder, recipe, classes, identity, card["origin"], card["digest"], migrated_keys)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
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


def stored_or_new(wanted: Run, stated_keys: set[str]) -> Run:
    """The run in `wanted`'s folder if that is the same run, and otherwise `wanted`.

    An older run is the same if it agrees in all that its release knew, and in the keys that the user states.
    """
    if not (wanted.folder / CARD).exists():
        return wanted
    stored = open_run(wanted.folder)
    ours, theirs = dotted(wanted.recipe), dotted(stored.recipe)
    changed = {key for key in ours if ours[key] != theirs.get(key)} - {"about"}
    if changed <= stored.migrated_keys - stated_keys and _differences(stored, wanted) in ([], ["recipe"]):
        return replace(wanted, recipe=stored.recipe, identity=stored.identity)
    return wanted


def _differences(stored: Run, wanted: Run) -> list[str]:
    return [name for name, digest in stored.identity.items() if digest != wanted.identity.get(name)]


def dotted(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A recipe's values by names such as "schedule.lr" and "model.options.width", with lists for tuples."""
    values: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, dict) and prefix in ("", "model."):
            values |= dotted(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = list(value) if isinstance(value, tuple) else value
    return values


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def write_card(run: Run) -> None:
    card = {"kind": KIND, "version": VERSION, "identity": run.identity, "digest": run.digest}
    card |= {"origin": run.origin, "classes": asdict(run.classes)}
    write_atomically(run.folder / RECIPE, tomlkit.dumps(run.recipe).encode())
    write_atomically(run.folder / CARD, json.dumps(card, indent=1).encode())


def write_model(run: Run, model: bytes) -> None:
    """Finish the run. The rest of its card stays as its own release wrote it."""
    card = json.loads((run.folder / CARD).read_bytes()) | {"digest": hashlib.sha256(model).hexdigest()}
    write_atomically(run.folder / CARD, json.dumps(card, indent=1).encode())
    write_atomically(run.folder / MODEL, model)
    (run.folder / RESUME).unlink(missing_ok=True)


def write_metrics(run: Run, records: list[dict[str, Any]]) -> None:
    write_atomically(run.folder / METRICS, "".join(json.dumps(record) + "\n" for record in records).encode())


@contextmanager
def claim_run(run: Run, move_outdated: bool) -> Iterator[None]:
    """Hold the run's folder for this process alone. It may be new, or hold this same run."""
    folder = run.folder
    ours = (folder / CARD).exists() or (folder / LOCK).exists()
    if not ours and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder}: it holds something that is not a run; choose another -o")
    with _locked(folder):
        if not (folder / CARD).exists():
            write_card(run)
        if not (changed := " and ".join(_differences(open_run(folder), run))):
            yield
            return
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
