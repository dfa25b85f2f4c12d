import json
import shutil

import numpy as np
import pytest
from labelled import coco, photos, save
from program import aptdet, shell
from pycocotools.coco import COCO

from aptdet_cli.boxes.builder import MAX_BOXES_PER_IMAGE
from aptdet_cli.errors import UserError
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.sources import find_images, locate_images


def contents(boxes):
    images, classes = (
        boxes.images.names[boxes.image_of_rows()],
        [boxes.classes.names[n] for n in boxes.labels],
    )
    return list(zip(images, classes, boxes.xywh.tolist(), strict=True))


CLEAN = [("a.jpg", "cat", [10, 8, 20, 16]), ("b.jpg", "dog", [4, 4, 30, 20])]


@pytest.mark.parametrize(
    "spell", [lambda n: n - 1, lambda n: 7 * n, str, float, lambda n: f"id-{n}", lambda n: n << 40]
)
def test_ids_in_any_spelling(tmp_path, spell):
    data = coco()
    data["annotations"].reverse()
    for entry in (entry for entries in data.values() for entry in entries):
        entry.update({key: spell(value) for key, value in entry.items() if key.endswith("id")})
    (tmp_path / "x.json").write_text(json.dumps(data, indent=2), "utf-8-sig", newline="\r\n")
    aptdet("convert", tmp_path / "x.json", "-o", tmp_path / "y.json")
    boxes = read_boxes(tmp_path / "y.json")
    assert contents(boxes) == CLEAN
    assert boxes.images.ids.tolist() == list(boxes.classes.ids) == [spell(1), spell(2)]
    assert sorted(COCO(tmp_path / "y.json").anns) == [1, 2]


@pytest.mark.parametrize(
    ("labels", "folder", "prefix"),
    [
        ("x.json", ".", ""),
        ("x.json", "images", ""),
        ("x.json", "JPEGImages", "JPEGImages\\"),
        ("x.json", "deep/er", "C:\\Users\\me\\"),
        ("x.json", "images", "/home/other/upload/"),
        ("annotations/instances_val.json", "images/val", ""),
        ("annotations/instances_val2017.json", "val2017", ""),
    ],
)
def test_images_are_found(tmp_path, labels, folder, prefix):
    photos(tmp_path / folder)
    images = find_images(save(tmp_path / labels, coco([f"{prefix}a.jpg", f"{prefix}b.jpg"])))
    assert [images.path(n) for n in range(2)] == [tmp_path / folder / name for name in ("a.jpg", "b.jpg")]


def test_namesakes_are_never_guessed(tmp_path):
    photos(tmp_path, "one/a.jpg", "one/b.jpg", "two/a.jpg", "two/c.jpg")
    with pytest.raises(UserError, match="ambiguous"):
        find_images(save(tmp_path / "x.json", coco(["D:/a.jpg", "D:/b.jpg"])))
    assert find_images(tmp_path / "x.json", tmp_path / "one").names.tolist() == ["a.jpg", "b.jpg"]
    gone = find_images(save(tmp_path / "x.json", coco(["one/a.jpg", "one/c.jpg"])))
    assert gone.names[1] == "one/c.jpg"


def test_a_moved_project_and_a_moved_file_find_their_images(tmp_path):
    aptdet("convert", save(photos(tmp_path / "old/in") / "x.json", coco()), "-o", tmp_path / "old/y.json")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.copy(tmp_path / "old/y.json", tmp_path)
    assert read_boxes(tmp_path / "new/y.json").images.root == tmp_path / "new/in"
    assert read_boxes(tmp_path / "y.json").images.root == tmp_path / "old/in"


def test_sizes_are_filled_in_or_refused(tmp_path):
    data = coco()
    del data["images"][0]["width"], data["images"][0]["height"]
    assert find_images(save(photos(tmp_path) / "x.json", data)).sizes.tolist() == [[64, 48]] * 2
    photos(tmp_path, "b.jpg", size=(48, 64))
    assert "48 x 64" in aptdet("convert", tmp_path / "x.json", status=1).stderr
    with pytest.raises(UserError, match=r"b\.jpg.*EXIF"):
        locate_images(read_boxes(tmp_path / "x.json"))


def test_odd_boxes_are_counted_in_one_line(tmp_path):
    odd = [(0, 0, bbox) for bbox in ([5, 5, 0, 9], [-4, 40, 10, 20], [70, 5, 9, 9], [1, 2, 3, 4])]
    result = aptdet("convert", save(tmp_path / "x.json", coco(boxes=odd)))
    assert [entry["bbox"] for entry in json.loads(result.stdout)["annotations"]] == [
        [0, 40, 6, 8],
        [1, 2, 3, 4],
    ]
    assert result.stderr.endswith("dropped 2 of zero size and clipped 1 over the edge\n")


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("images", {"id": 2}, "used twice"),
        ("images", {"width": 10**9}, "limit"),
        ("annotations", {"image_id": 9}, "image_id 9"),
        ("annotations", {"category_id": None}, "category_id None"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox"),
        ("annotations", {"bbox": [1, 2, 3, "nan"]}, "finite"),
        ("annotations", {"score": float("nan")}, "not valid JSON"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 9, 9]]}, "polygon"),
        ("annotations", {"segmentation": {"size": [48, 64], "counts": "52203"}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [64, 48], "counts": [72, 3000]}}, "mask is 48 x 64"),
    ],
)
def test_faults_are_named(tmp_path, key, change, cause):
    data = coco()
    data[key][0].update(change)
    assert cause in aptdet("convert", save(tmp_path / "x.json", data), status=1).stderr


def test_a_file_cut_anywhere_is_refused(tmp_path):
    text = json.dumps(coco())
    for length in range(1, len(text), 7):
        (tmp_path / "x.json").write_text(text[:length])
        with pytest.raises(UserError, match="cut short"):
            read_boxes(tmp_path / "x.json")


def test_too_many_boxes_are_refused_from_a_pipe_under_a_memory_cap(tmp_path):
    save(tmp_path / "x.json", coco(boxes=[(0, 0, [1, 1, 2, 2])] * (MAX_BOXES_PER_IMAGE + 1)))
    result = shell("ulimit -v 1500000; cat x.json | OMP_NUM_THREADS=1 aptdet convert", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "a.jpg is over the limit of 50,000" in result.stderr


def test_real_exports(real_data):
    for path in [*real_data.glob("exports/**/*.json"), *real_data.glob("aquarium/*/*.json")]:
        boxes = read_boxes(path)
        stated = sorted(entry["bbox"] for entry in json.loads(path.read_bytes())["annotations"])
        assert sorted(boxes.xywh.tolist()) == stated
        if "json-only" not in str(path):
            assert np.array_equal(locate_images(boxes).images.sizes, boxes.images.sizes)
