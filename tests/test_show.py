import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from labelled import coco, photos, save
from PIL import Image
from program import aptdet

from aptdet_cli.boxes import ONE_CLASS
from aptdet_cli.formats.runs import Run, write_card, write_metrics

MARKUP = '"><b id=intruder>$x^{$ & 猫</b>'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def make_run(folder, labels, steps=300):
    folder.mkdir()
    recipe = {"model": {"detector": "fcos", "options": {}}, "schedule": {"decay": "cosine"}}
    run = Run(folder, recipe, ONE_CLASS, {"recipe": ""}, {"labels": str(labels)})
    write_card(run)
    losses = [{"step": step, "loss": 9 / step, "loss/box": 3 / step} for step in range(1, steps)]
    write_metrics(run, [*losses, {"step": steps, "AP": 0.2, "AP50": 0.4}])
    return folder


def test_drawings_put_boxes_and_masks_in_place_with_the_truth_beside(tmp_path):
    found = coco(["a.png", "sub/a.png"], [(0, 0, [10, 20, 20, 20])])
    found["annotations"][0]["segmentation"] = [[10, 20, 20, 20, 20, 40, 10, 40]]
    truth = save(tmp_path / "truth.json", coco(["a.png", "sub/a.png"], [(0, 0, [40, 20, 20, 20])]))
    boxes = save(photos(tmp_path, "a.png", "sub/a.png") / "found.json", found)
    aptdet("show", boxes, "--truth", truth, "-o", tmp_path / "out")
    drawn = (np.array(Image.open(tmp_path / "out/a.png.png")) != 128).any(axis=2)
    assert np.flatnonzero(drawn[30, :64]).tolist() == [*range(10, 20), 29]
    assert np.flatnonzero(drawn[30, -64:]).tolist() == [40, 59]
    assert (tmp_path / "out/sub/a.png.png").exists()


def test_drawings_stay_in_their_folder(tmp_path):
    photos(tmp_path / "in")
    aptdet(
        "show",
        save(tmp_path / "in/x/b.json", coco(["../a.jpg", f"{tmp_path}/in/b.jpg"])),
        "-o",
        tmp_path / "out",
    )
    assert len(list(tmp_path.rglob("*.png"))) == len(list(tmp_path.glob("out/**/*.png"))) == 2


def test_the_report_does_not_grow_with_the_data(tmp_path):
    photos(tmp_path)
    sizes = []
    for scale in (1, 4):
        boxes = [(n % 2, n % (100 * scale), [5, 5, 30, 30]) for n in range(800 * scale**2)]
        labels = save(tmp_path / f"{scale}.json", coco(boxes=boxes, classes=map(str, range(100 * scale))))
        sizes.append(len(aptdet("show", make_run(tmp_path / f"run{scale}", labels, 300 * scale)).stdout))
    assert 100_000 < sizes[1] < 1.1 * sizes[0]


def test_a_run_whose_labels_are_gone_shows_its_curves(tmp_path):
    page = aptdet("show", make_run(tmp_path / "run", tmp_path / "gone.h5")).stdout
    assert re.findall("<h4>(.*)</h4>", page) == ["Loss", "Validation"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_report_in_a_browser(tmp_path):
    names = ["<i id=intruder>.jpg", "b.jpg"]
    boxes = [(0, 0, [1, 1, 9, 9]), (0, 1, [9, 9, 20, 20]), (1, 1, [4, 4, 30, 20])]
    labels = save(photos(tmp_path, *names) / "<u id=intruder>.json", coco(names, boxes, ["rare", MARKUP]))
    report = tmp_path / "report.html"
    aptdet("show", labels, make_run(tmp_path / "run", labels), labels, "--truth", labels, "-o", report)
    page = report.read_text("utf-8")
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    # The page allows no script, so the probe replaces its policy with one that differs only in that.
    probe = """<script>onload = () => document.title = JSON.stringify([
        [...document.images].filter(image => image.naturalWidth).length, document.images.length,
        document.querySelectorAll('#intruder').length, document.querySelectorAll('rect').length,
        document.querySelector('.shelf h4').firstChild.data.trim()])</script>"""
    report.write_text(page.replace("img-src", "script-src 'unsafe-inline'; img-src", 1) + probe, "utf-8")
    root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [
        "chromium",
        *FLAGS.split(),
        *root,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        report.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    title = html.unescape(re.search("<title>(.*?)</title>", dom)[1])
    assert json.loads(title) == [10, 10, 0, 9, MARKUP]  # six crops and four charts; three boxes, thrice
