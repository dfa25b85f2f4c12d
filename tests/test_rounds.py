import json
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from label_cases import BOX, labels, write
from labelled import coco, distinct_photos, save
from program import aptdet

OLD = [10, 8, 20, 16]


@pytest.fixture
def first(tmp_path):
    folder = distinct_photos(tmp_path / "photos", "a.jpg", "b.jpg", "c & d.tif")
    return save(folder / "first.json", coco(boxes=[(0, 0, OLD), (1, 0, OLD)]))


@pytest.fixture
def found(first):
    data = coco(["b.jpg", "c & d.tif"], [(0, 1, BOX), (1, 1, BOX), (1, 0, OLD)], ["cat", "<dog>"])
    for box, score in zip(data["annotations"], (0.9, 0.5, 0.01), strict=True):
        box["score"] = score
    return save(first.with_name("found.json"), data)


def test_the_later_round_wins_where_it_has_boxes(first):
    second = save(first.with_name("second.json"), coco(boxes=[(1, 0, BOX)], classes=["Dog "]))
    assert labels(first, second) == {"a.jpg": [("cat", OLD)], "b.jpg": [("dog", BOX)]}
    assert labels(second, first) == {"a.jpg": [("cat", OLD)], "b.jpg": [("cat", OLD)]}


def test_classes_that_differ_in_case_on_purpose_stay_apart(first):
    one = save(first, coco(["a.jpg"], [(0, 0, BOX), (0, 1, BOX)], ["a", "ks"]))
    two = save(
        first.with_name("two.json"), coco(["b.jpg"], [(0, n, BOX) for n in range(3)], ["A", "ks", "Ks"])
    )
    assert [name for name, _ in labels(one, two)["b.jpg"]] == ["A", "ks", "Ks"]


def test_a_tools_copy_is_the_photo_but_a_namesake_is_not(first, tmp_path):
    export = distinct_photos(tmp_path / "export", "b.jpg")
    shutil.copy(first.with_name("a.jpg"), export / "1f3a9c07-a.jpg")
    second = save(export / "x.json", coco(["1f3a9c07-a.jpg", "b.jpg"]))
    assert list(labels(first, second)) == ["photos/b.jpg", "export/1f3a9c07-a.jpg", "export/b.jpg"]


def test_through_label_studio(first, found, tmp_path):
    folder = first.with_name("round 2")
    aptdet("convert", found, "--to", "label-studio", "-o", folder)
    assert [label.get("value") for label in ElementTree.parse(folder / "config.xml").iter("Label")] == [
        "cat",
        "<dog>",
    ]
    assert len(aptdet("list", first.parent).stdout.splitlines()) == 3
    tasks = json.loads((folder / "tasks.json").read_text())
    for task in tasks:
        assert (folder.parent / unquote(task["data"]["image"].partition("?d=")[2])).is_file()
        task["annotations"] = task.pop("predictions")
    tasks[0]["annotations"][0]["result"] = []  # all of b.jpg's boxes were wrong
    export = save(tmp_path / "downloads/export.json", tasks)
    assert labels(first, export) == {"a.jpg": [("cat", OLD)], "b.jpg": [], "c & d.tif": [("<dog>", BOX)]}
    assert "score" not in aptdet("convert", export).stdout


def test_through_cvat(first, found, tmp_path):
    aptdet("convert", found, "--to", "cvat", "-o", tmp_path / "round2")
    tree = ElementTree.parse(tmp_path / "round2/annotations.xml")
    assert [(tmp_path / "round2/images" / image.get("name")).is_file() for image in tree.iter("image")] == [
        1,
        1,
    ]
    assert tree.find("image/box").attrib == {
        "label": "<dog>",
        "occluded": "0",
        "xtl": "16.00",
        "ytl": "12.00",
        "xbr": "48.00",
        "ybr": "36.00",
    }
    export = write(
        tmp_path / "downloads", {"annotations.xml": ElementTree.tostring(tree.getroot(), "unicode")}
    )
    assert labels(first, export) == {
        "a.jpg": [("cat", OLD)],
        "b.jpg": [("<dog>", BOX)],
        "c & d.tif": [("<dog>", BOX)],
    }
