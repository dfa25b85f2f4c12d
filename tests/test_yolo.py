import json
import shutil

import numpy as np
import pytest
from label_cases import BOX, YOLO_LINE, converted, labels, refusal, write
from labelled import coco, distinct_photos, photos, save
from PIL import Image
from program import aptdet

CAT = [("cat", BOX)]


@pytest.mark.parametrize(
    ("home", "settings"),
    [
        (".", "train: one/images\nval: two/images"),
        (".", "train: ../one/images\nval: ../two/images\ntest: ../test/images"),
        (".", "train: [one/images]\nvalidation: two\ntest:"),
        (".", "path: /content/gone\ntrain: /content/gone/one/images\nval: C:\\gone\\two\\images"),
        (".", "train: lists/one.txt\nval: lists/two.txt"),
        ("cfg", "path: ..\ntrain: one/images\nval: two/images"),
        ("../apart", "train: {0}/one/images\nval: {0}/two/images"),
    ],
)
def test_the_paths_of_data_yaml_are_followed(tmp_path, home, settings):
    top = photos(tmp_path / "set", "one/images/a.jpg", "two/images/b.jpg", "runs/detect/train/results.png")
    lists = {"lists/one.txt": "./../one/images/a.jpg\n", "lists/two.txt": "data/two/images/b.jpg\r\n"}
    write(top, lists | {"one/labels/a.txt": YOLO_LINE, "two/labels/b.txt": YOLO_LINE})
    path = write(top / home, {"x.yaml": f"{settings.format(top)}\nnames: [cat]"}) / "x.yaml"
    for split, name in (("train", "a.jpg"), ("valid", "b.jpg")):
        found, messages = converted(path, "--split", split)
        assert ([key.rpartition("/")[2] for key in found], list(found.values()), messages) == (
            [name],
            [CAT],
            "",
        )
    found, messages = converted(path)
    assert len(found) == 2 and "train and val together" in messages
    assert "check --split" in refusal(path, "--split", "test")


@pytest.mark.parametrize(
    ("shape", "points"), [("[2, 2]", "0.1 0.1 0.2 0.2"), ("[2, 3]", "0.1 0.1 2 0.2 0.2 1")]
)
def test_keypoints_are_no_polygon(tmp_path, shape, points):
    files = {"data.yaml": f"kpt_shape: {shape}\nnc: 1", "a.txt": f"{YOLO_LINE.strip()} {points}"}
    assert labels(write(photos(tmp_path, "a.jpg"), files)) == {"a.jpg": [("class_0", BOX)]}


def test_each_file_has_the_nearest_class_list(tmp_path):
    photos(tmp_path / "set", "train/images/a.jpg", "val/images/b.jpg")
    files = {
        "train/labels/a.txt": YOLO_LINE,
        "val/labels/b.txt": YOLO_LINE,
        "val/labels/classes.txt": "dog\ncat",
    }
    write(tmp_path / "set", files | {"../data.yaml": "names: [cat, dog]"})
    assert labels(tmp_path / "set") == {"train/images/a.jpg": CAT, "val/images/b.jpg": [("dog", BOX)]}


def test_every_label_file_is_accounted_for(tmp_path):
    photos(tmp_path / "images", "train/shelf 2.jpg", "train/c.jpg", "train/plain.jpg", "val/gone.jpg")
    names = ["shelf%202", "1f3a9c07-c", "gone"]
    write(
        tmp_path,
        {f"labels/train/{name}.txt": YOLO_LINE for name in names}
        | {"classes.txt": "cat", "README.txt": "1 of 2"},
    )
    found, messages = converted(tmp_path)
    assert [name for name, boxes in found.items() if boxes] == [
        "images/train/c.jpg",
        "images/train/shelf 2.jpg",
    ]
    assert "1 label files that have no image of their own, such as labels/train/gone.txt" in messages


def test_photos_elsewhere_are_no_background(tmp_path):
    files = {"labels/train/a.txt": YOLO_LINE, "labels/train/empty.txt": "", "labels/val/b.txt": YOLO_LINE}
    export = write(tmp_path / "export", files | {"data.yaml": "train: images/train\nnames: [cat]"})
    elsewhere = ("--images", photos(tmp_path / "photos", "a.jpg", "b.jpg", "empty.jpg", "unlabelled.jpg"))
    assert labels(export, *elsewhere) == {"a.jpg": CAT, "b.jpg": CAT, "empty.jpg": []}
    assert labels(export, *elsewhere, "--split", "val") == {"b.jpg": CAT}


def test_a_trainer_gets_copies_that_it_can_read_and_only_likely_boxes(tmp_path):
    source = photos(tmp_path / "in", "a.jpg", "b.jfif", "phone.jpg")
    Image.fromarray(np.arange(64 * 48, dtype=np.uint16).reshape(48, 64)).save(source / "c.tif")
    (source / "phone.jpg").write_bytes((source / "a.jpg").read_bytes() + b"a clip")
    data = coco(["a.jpg", "b.jfif", "c.tif", "phone.jpg"], [(0, 0, BOX), (0, 1, BOX)])
    data["annotations"][1]["score"] = 0.001
    aptdet("convert", save(source / "x.json", data), "--to", "yolo", "-o", tmp_path / "out")
    copies = sorted((tmp_path / "out/images/train").iterdir())
    assert [path.name for path in copies] == ["a.jpg", "b.jpg", "c.png", "phone.jpg"]
    assert not copies[0].samefile(source / "a.jpg") and Image.open(copies[2]).mode == "RGB"
    assert labels(tmp_path / "out")["images/train/a.jpg"] == CAT
    aptdet(
        "convert", source / "x.json", "--to", "yolo", "--link", "--min-score", 0, "-o", tmp_path / "linked"
    )
    assert [(tmp_path / "linked/images/train" / path.name).is_symlink() for path in copies] == [1, 1, 0, 0]
    assert len(labels(tmp_path / "linked")["images/train/a.jpg"]) == 2


def test_validation_photos_are_not_trained_on(tmp_path):
    train = save(distinct_photos(tmp_path / "in", "a.jpg", "b.jpg") / "x.json", coco())
    val = save(tmp_path / "val/x.json", coco(["saved again.png"], [(0, 0, BOX)]))
    Image.open(tmp_path / "in/a.jpg").save(tmp_path / "val/saved again.png")
    aptdet("convert", train, "--val", val, "--to", "yolo", "-o", tmp_path / "out")
    assert list(labels(tmp_path / "out", "--split", "train")) == ["images/train/b.jpg"]
    for held_out in (val, val.parent):
        kept = json.loads(aptdet("subset", train, "--without", held_out).stdout)
        assert [(image["id"], image["file_name"]) for image in kept["images"]] == [(2, "b.jpg")]
    shutil.copy(tmp_path / "in/b.jpg", tmp_path / "val")
    assert "nothing is left" in aptdet("subset", train, "--without", val.parent, status=1).stderr
