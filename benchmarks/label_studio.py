"""A round of labelling through a real Label Studio, on this machine alone.

\b
    python -m venv /tmp/label-studio && /tmp/label-studio/bin/pip install label-studio
    python benchmarks/label_studio.py /tmp/label-studio/bin/label-studio labels.json

LABELS gives the photos, and boxes that stand in for predictions. The first of them go to a new Label Studio
as `convert --to label-studio` says. Through its API, a script accepts the boxes, moves one on each photo,
and skips the last photo. Each of its exports must then join the earlier labels to give exactly that.
"""

import contextlib
import io
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import click
import numpy as np
from running import aptdet

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.sources import locate_images

OFFLINE = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "FEATURE_FLAGS_OFFLINE": "true",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
}
CORRECTION = (10, 20, 30, 40)  # x, y, width and height in percent
START_SECONDS = 600
Call = Callable[..., bytes]


@contextlib.contextmanager
def label_studio(program: Path, folder: Path) -> Iterator[Call]:
    """A server that serves the files in `folder`, as a function of a path and what to post to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, opener = secrets.token_hex(20), build_opener(ProxyHandler({}))

    def call(path: str, data: object = None) -> bytes:
        headers = {"Authorization": f"Token {token}", "Content-Type": "application/json"}
        body = None if data is None else json.dumps(data).encode()
        with opener.open(Request(f"http://127.0.0.1:{port}{path}", body, headers)) as response:
            return response.read()

    settings = OFFLINE | {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(folder)}
    settings |= {
        name: str(folder / "server") for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    }
    command = [
        *(program, "start", "--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)),
        *(
            "--data-dir",
            folder / "server",
            "--username",
            "user@example.com",
            "--password",
            secrets.token_hex(),
        ),
        *("--user-token", token, "--enable-legacy-api-token"),
    ]
    log = folder / "server.log"
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=os.environ | settings, stdout=file, stderr=file) as server,
    ):
        try:
            for _ in range(START_SECONDS):
                with contextlib.suppress(URLError):
                    call("/health")
                    break
                if server.poll() is not None:
                    raise click.ClickException(f"Label Studio stopped:\n{log.read_text()}")
                time.sleep(1)
            yield call
        finally:
            server.terminate()


def label(call: Call, folder: Path) -> int:
    """Set a project up from our folder, and do its tasks. Returns the project's id."""
    project = json.loads(call("/api/projects", {"label_config": (folder / "config.xml").read_text()}))["id"]
    call("/api/storages/localfiles", {"project": project, "path": str(folder / "images")})
    call(f"/api/projects/{project}/import", json.loads((folder / "tasks.json").read_text()))
    tasks = json.loads(call(f"/api/tasks?project={project}&fields=all"))["tasks"]
    for task in sorted(tasks, key=lambda task: task["id"])[:-1]:
        original = Path(task["data"]["image_folder"], task["data"]["file_name"])
        if call(task["data"]["image"]) != original.read_bytes():
            raise click.ClickException(f"{original}: Label Studio serves another picture")
        results = task["predictions"][0]["result"]
        results[0]["value"] |= dict(zip(("x", "y", "width", "height"), CORRECTION, strict=True))
        call(f"/api/tasks/{task['id']}/annotations", {"result": results})
    return project


def exports(call: Call, project: int, folder: Path) -> Iterator[tuple[str, Path]]:
    for kind in ("JSON", "JSON_MIN", "COCO", "YOLO"):
        data = call(f"/api/projects/{project}/export?exportType={kind}&download_all_tasks=true")
        (place := folder / kind).mkdir()
        if kind.startswith("JSON"):
            (place / "export.json").write_bytes(data)
        else:
            zipfile.ZipFile(io.BytesIO(data)).extractall(place)
        yield kind, place


def largest_error(found: Boxes, wanted: Boxes) -> float:
    """In pixels. Infinite if an image, a box or a class is amiss."""
    partners = pair_images(wanted.images, found.images)
    if len(found.images) != len(wanted.images) or (partners < 0).any():
        return np.inf
    found = found.take_images(partners)
    classes = [[boxes.classes.names[label] for label in boxes.labels] for boxes in (found, wanted)]
    return float(np.abs(found.xywh - wanted.xywh).max()) if classes[0] == classes[1] else np.inf


@click.command(help=__doc__)
@click.argument("program", type=click.Path(exists=True, path_type=Path))
@click.argument("labels", type=click.Path(exists=True, path_type=Path))
@click.option("--photos", default=8, help="How many go to Label Studio.")
def main(program: Path, labels: Path, photos: int) -> None:
    boxes = locate_images(read_boxes(labels))
    boxes = boxes if boxes.crowd is None else boxes.keep(~boxes.crowd)
    earlier = boxes.take_images(np.flatnonzero(np.diff(boxes.offsets))[: photos + 2])
    sent = earlier.take_images(np.arange(photos))
    wanted = replace(earlier, xywh=earlier.xywh.copy())
    wanted.xywh[wanted.offsets[: photos - 1]] = np.tile(sent.images.sizes[:-1], 2) * CORRECTION / 100
    with tempfile.TemporaryDirectory() as name, label_studio(program, folder := Path(name).resolve()) as call:
        write_boxes(earlier, folder / "earlier.json")
        write_boxes(replace(sent, scores=np.full(len(sent), 0.9)), folder / "found.json")
        aptdet("convert", folder / "found.json", "--to", "label-studio", "-o", folder / "round 2")
        click.echo(
            f"Label Studio {json.loads(call('/api/version'))['release']}: {photos} photos, {len(sent)} boxes"
        )
        errors = []
        for kind, export in exports(call, label(call, folder / "round 2"), folder):
            places = ("--images", earlier.images.root) if kind == "YOLO" else ()
            aptdet("convert", folder / "earlier.json", export, *places, "-o", folder / "joined.json")
            errors.append(largest_error(read_boxes(folder / "joined.json"), wanted))
            click.echo(f"{kind}: the largest error is {errors[-1]:.4f} pixels")
    if max(errors) > 0.01:
        raise click.ClickException("the labels did not come back as they were submitted")


if __name__ == "__main__":
    main()
