import json
from dataclasses import replace

import numpy as np
import pytest
import yaml
from labelled import coco, distinct_photos, photos, save
from program import aptdet

from aptdet_cli.formats.box_files import read_boxes, write_boxes

VOC = """<annotation><filename>old name.jpg</filename><size><width>{}</width><height>48</height></size>
<object><name> cat </name><difficult>1</difficult>
<part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>
<bndbox><xmin>11</xmin><ymin>9.0</ymin><xmax>30</xmax><ymax>24</ymax></bndbox></object>
<object><name>dog</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object>
</annotation>"""


def convert(*arguments):
    return json.loads(aptdet("convert", *arguments).stdout)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    return folder


@pytest.mark.parametrize(("labels", "pictures"), [("Annotations", "JPEGImages"), (".", ".")])
def test_voc(tmp_path, labels, pictures):
    photos(tmp_path / pictures, "a.JPG", "b.png")
    write(
        tmp_path,
        {
            f"{labels}/a.xml": VOC.format(0),
            f"{labels}/b.xml": VOC.format(64),
            "ImageSets/Main/val.txt": "b\n",
        },
    )
    data = convert(tmp_path)
    assert [(image["file_name"], image["width"]) for image in data["images"]] == [
        ("a.JPG", 64),
        ("b.png", 64),
    ]
    assert [(box["bbox"], box["iscrowd"]) for box in data["annotations"]] == [([10, 8, 20, 16], 1)] * 2
    assert [category["name"] for category in data["categories"]] == ["cat", "dog"]
    assert [image["file_name"] for image in convert(tmp_path, "--split", "val")["images"]] == ["b.png"]
    write(tmp_path, {f"{labels}/a.xml": VOC.format(0)[:99]})
    assert "a.xml" in aptdet("convert", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("pictures", "labels", "names"),
    [
        ("images/train", "labels/train", {"data.yaml": "names:\n  0: cat\n  1: no\n"}),
        ("valid/images", "valid/labels", {"data.yaml": "nc: 2\nnames: ['cat', 'no']\n"}),
        (".", ".", {"classes.txt": "cat\nno\n"}),
    ],
)
def test_yolo(tmp_path, pictures, labels, names):
    photos(tmp_path / pictures)
    write(tmp_path, names | {f"{labels}/a.txt": "1 0.5 0.5 0.25 0.5\n\n0 0 0 0.5 0 0.5 0.25\n"})
    data = convert(tmp_path)
    assert len(data["images"]) == 2
    assert data["categories"] == [{"id": 0, "name": "cat"}, {"id": 1, "name": "no"}]
    boxes = [(box["category_id"], box["bbox"], "segmentation" in box) for box in data["annotations"]]
    assert boxes == [(1, [24, 12, 16, 24], False), (0, [0, 0, 32, 12], True)]
    for line in ("2 0.5 0.5 0.2 0.2", "0 30 20 10 10", "0 0,5 0,5 0,2 0,2", "0 0.5"):
        write(tmp_path, {f"{labels}/b.txt": line})
        assert "b.txt: line 1" in aptdet("convert", tmp_path, status=1).stderr


def test_yolo_out_and_back(tmp_path):
    names = ["images/a.jpg", "images/sub/a.jpg"]
    source = save(photos(tmp_path / "in", *names) / "x.json", coco(names, classes=["no", "a: 猫"]))
    val = save(distinct_photos(tmp_path / "val", *names) / "x.json", coco(names, classes=["no", "a: 猫"]))
    to_yolo = ("--to", "yolo", "-o", tmp_path / "out")
    assert "every training image" in aptdet("convert", source, "--val", source, *to_yolo, status=1).stderr
    aptdet("convert", source, "--val", val, *to_yolo)
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())["names"] == {0: "no", 1: "a: 猫"}
    assert (tmp_path / "out/labels/train/a.txt").read_text() == "0 0.312500 0.333333 0.312500 0.333333\n"
    back = convert(tmp_path / "out/data.yaml", "--split", "val")
    assert [box["bbox"] for box in back["annotations"]] == [box["bbox"] for box in coco()["annotations"]]
    assert (
        "already there" in aptdet("convert", source, "--to", "yolo", "-o", tmp_path / "in", status=1).stderr
    )


def test_a_name_that_roboflow_lists_twice_joins_as_one_class(tmp_path):
    rows = [(0, 1, [1, 1, 9, 9])]
    first = save(photos(tmp_path) / "a.json", coco(["a.jpg"], rows, ["fish", "fish"]))
    second = save(tmp_path / "b.json", coco(["b.jpg"], rows, ["fish", "fish", "ray"]))
    assert [box["category_id"] for box in convert(first, second)["annotations"]] == [2, 2]


def test_drawings_among_the_photos_are_not_listed(tmp_path):
    aptdet("show", save(photos(tmp_path) / "x.json", coco()), "-o", tmp_path / "drawings")
    assert (tmp_path / "drawings/a.jpg.png").exists()
    assert len(aptdet("list", tmp_path).stdout.splitlines()) == 2


def test_real_voc(real_data):
    result = aptdet("convert", real_data / "bccd-sample")
    assert len(json.loads(result.stdout)["annotations"]) == 167
    assert "dropped 2" in result.stderr


@pytest.fixture
def subset(tmp_path):
    random = np.random.default_rng(0)
    boxes = [(int(random.integers(40)), int(random.integers(3)), [1, 1, 9, 9]) for _ in range(150)]
    data = coco([f"{n}.jpg" for n in range(40)], [*boxes, (0, 3, [1, 1, 9, 9])], ["a", "b", "c", "rare"])
    path = save(tmp_path / "all.json", data)
    return lambda *options: json.loads(aptdet("subset", path, *options).stdout)


def ids(data):
    return {image["id"] for image in data["images"]}


def test_fractions_are_nested_and_split_cleanly(subset):
    one, small, large = (subset("--fraction", fraction) for fraction in (0.001, 0.1, 0.5))
    rest = subset("--fraction", 0.5, "--rest")
    assert [len(ids(data)) for data in (one, small, large)] == [1, 4, 20]
    assert ids(one) < ids(small) < ids(large) != ids(subset("--fraction", 0.5, "--seed", 1))
    assert ids(large) ^ ids(rest) == set(range(1, 41))
    assert len(large["annotations"] + rest["annotations"]) == 151


@pytest.mark.parametrize("shots", [1, 3, 10])
def test_shots_are_exact(subset, shots):
    data = subset("--shots", shots)
    assert np.bincount([box["category_id"] for box in data["annotations"]]).tolist() == [
        0,
        shots,
        shots,
        shots,
        1,
    ]
    assert ids(data) == {box["image_id"] for box in data["annotations"]}


def test_chosen_classes_keep_their_ids(subset):
    chosen, others = subset("--classes", "rare, 2"), subset("--classes", "rare, 2", "--rest")
    assert [{box["category_id"] for box in data["annotations"]} for data in (chosen, others)] == [
        {2, 4},
        {1, 3},
    ]
    assert chosen["categories"] == [{"id": 2, "name": "b"}, {"id": 4, "name": "rare"}]


def test_suggestions_cover_the_pseudo_classes(tmp_path):
    held = [[0, 0, 0], [0, 0, 1], [0, 0], [2, 2], []]  # each image's classes
    rows = [(image, label, [1, 1, 9, 9]) for image, labels in enumerate(held) for label in labels]
    real = save(tmp_path / "real.json", coco([f"{n}.jpg" for n in range(5)], rows, "abc"))
    assert "no pseudo-classes" in aptdet("subset", real, "--suggest", 2, status=1).stderr
    boxes = read_boxes(real)
    write_boxes(replace(boxes, classes=replace(boxes.classes, clustering="one")), tmp_path / "pseudo.h5")
    chosen = json.loads(aptdet("subset", tmp_path / "pseudo.h5", "--suggest", 9).stdout)["images"]
    assert [image["file_name"] for image in chosen] == ["1.jpg", "0.jpg", "3.jpg", "2.jpg", "4.jpg"]


def test_later_suggestions_keep_their_boxes_and_repeat_no_labelled_photo(tmp_path):
    names, box = [f"{n}.png" for n in range(5)], [1, 1, 9, 9]
    distinct_photos(tmp_path, *names)
    labels = save(tmp_path / "labels.json", coco(names[:1], [(0, 0, box)] * 9 + [(0, 1, box)], "ab"))
    rows = [(0, 1, box), (1, 0, box), (2, 1, box), (3, 1, box), (4, 1, box)]
    found = read_boxes(save(tmp_path / "found.json", coco(names, rows, "ab")))
    write_boxes(replace(found, scores=np.array([0.5, 0.5, 0.99, 0.5, 0.1])), tmp_path / "found.h5")
    words = "subset", tmp_path / "found.h5", "--suggest"
    chosen = json.loads(aptdet(*words, 9, "--labels", labels).stdout)
    assert sorted(image["file_name"] for image in chosen["images"]) == names[1:]
    assert sorted(box["score"] for box in chosen["annotations"]) == [0.1, 0.5, 0.5, 0.99]
    assert len(json.loads(aptdet(*words, 2, "--labels", labels).stdout)["images"]) == 2
    assert "predictions and --labels" in aptdet(*words, 2, status=1).stderr
