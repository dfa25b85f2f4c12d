"""The gallery's page, and the whole round in Chromium."""

import base64
import io
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from program import aptdet
from pseudo_labelled import pseudo_labels, saved, tile_of, tiles_in

from aptdet_cli.formats.box_files import read_boxes

MARKUP = '</script><b id=intruder>"猫", & $x'


def page_data(path):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gallery")
    boxes = pseudo_labels(folder)
    names = boxes.images.names.copy()
    names[0] = "<!--<script><i id=intruder>.png"
    boxes.images.path(0).rename(boxes.images.root / names[0])
    stage = saved(replace(boxes, images=replace(boxes.images, names=names)), folder / "stage.h5")
    aptdet("gallery", stage, "-o", folder / "gallery.html")
    return folder / "gallery.html"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, gallery):
    with browser.new_context(offline=True) as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))  # a refused request is logged
        page.goto(gallery.as_uri())
        yield page
        assert not errors
        assert not page.locator("#intruder").count()


def typed(page):
    return [field.input_value() for field in page.locator("li input").all()]


def save(page, path):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == "names.csv"
    download.value.save_as(path)
    return path


def load(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "text/csv", "buffer": content})
    return page.locator("#message", has_text=name).inner_text()


def test_the_page_has_the_jsons_tiles_and_frames_their_things(gallery):
    tiles = page_data(gallery)["tiles"]
    assert [tile["id"] for tile in tiles] == [tile["id"] for tile in tiles_in(gallery.with_name("stage.h5"))]
    for crop in tiles[1]["crops"]:  # the dog, which is red
        picture = Image.open(io.BytesIO(base64.b64decode(crop["uri"].partition(",")[2])))
        left, top, width, height = np.array(crop["inCrop"]) * picture.width / 100
        inner = np.array(picture.crop((left + 4, top + 4, left + width - 4, top + height - 4)))
        assert np.abs(inner - np.array([255, 0, 0])).mean() < 5


def test_a_broken_photo_costs_its_crops_but_a_lost_folder_fails(tmp_path):
    stage, page = saved(pseudo_labels(tmp_path, 8), tmp_path / "stage.h5"), tmp_path / "gallery.html"
    (tmp_path / "photos/00.png").write_text("no picture")
    assert "00.png" in aptdet("gallery", stage, "-o", page).stderr
    assert len(page_data(page)["tiles"][1]["crops"]) == 7
    (tmp_path / "photos").rename(tmp_path / "moved")
    assert "--images" in aptdet("gallery", stage, "-o", page, status=1).stderr
    aptdet("gallery", stage, "--images", tmp_path / "moved", "-o", page)


def test_the_whole_round_by_keyboard(page, gallery, tmp_path):
    keys = page.keyboard
    keys.type("Cat\n007\n")
    keys.insert_text(MARKUP)
    keys.type("\nc")
    keys.press("Tab")
    keys.type("=cat ")  # and the page is reloaded in the middle of a name
    names = ["Cat", "007", MARKUP, "Cat", "Cat", "Cat"]
    page.reload()
    assert typed(page) == names
    keys.press("Backspace")
    keys.press("ArrowUp")
    keys.type("Ca\n")  # Enter takes no completion
    names[4:] = ["Ca", ""]
    assert typed(page) == names

    file = save(page, tmp_path / "names.csv")
    assert file.read_text("utf-8").startswith("\ufeffid,name\n") and ",'007\n" in file.read_text("utf-8")
    aptdet("name", gallery.with_name("stage.h5"), "--names", file, "-o", tmp_path / "named.json")
    labels = read_boxes(tmp_path / "named.json")
    assert set(labels.classes.names) == {"Cat", "Ca", "007", MARKUP}
    assert labels.xywh[labels.labels == labels.classes.names.index("007")][0].tolist() == [10, 90, 60, 60]

    page.evaluate("localStorage.clear()")
    page.reload()
    assert not any(typed(page))
    assert "Loaded 5 names" in load(page, "names.csv", file.read_bytes())
    assert typed(page) == names


def test_a_crop_in_its_photo(page):
    page.keyboard.type("\n ")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("dialog b").startswith("2 of 8")
    page.evaluate("document.querySelector('dialog img').decode()")
    photo, frame = (page.locator(f"dialog {part}").bounding_box() for part in ("img", ".frame"))
    box = np.array([frame["x"] - photo["x"], frame["y"] - photo["y"], frame["width"], frame["height"]])
    assert box * 320 / photo["width"] == pytest.approx([10, 90, 60, 60], abs=1)
    page.keyboard.press("Escape")
    page.keyboard.type("sea lion")
    assert typed(page)[:2] == ["", "sea lion"]


def test_loading_loses_no_name_and_refuses_foreign_ones(page, tmp_path):
    page.keyboard.type("\ndog\n")
    assert "another clustering" in load(page, "foreign.csv", b"id,name\ncffffffff_4,cat\n")
    assert "UTF-8" in load(page, "old.csv", f"id,name\n{tile_of('dog')},café\n".encode("cp1252"))
    rows = [
        f"lynx;{tile_of('cat')}",
        f"cat;{tile_of('same cat')}",
        f"fly;{tile_of('smudge')}",
        f";{tile_of('dog')}",
    ]
    load(page, "regrouped.csv", "\r\n".join(["sep=;", "Name;ID", *rows]).encode())
    assert save(page, tmp_path / "names.csv").read_text().splitlines()[1:] == [
        f"{tile_of(thing)},{name}"
        for thing, name in {"cat": "lynx", "same cat": "cat", "dog": "dog", "smudge": "fly"}.items()
    ]
