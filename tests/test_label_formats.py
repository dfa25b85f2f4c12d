import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from label_cases import BOX, YOLO_LINE, converted, labels, refusal, voc, write
from labelled import coco, photos, save
from PIL import Image, ImageDraw
from program import aptdet

from aptdet_cli.boxes.builder import image_set
from aptdet_cli.boxes.pairing import pair_images
from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.boxes.shapes import box_around_ellipse, rotated_box
from aptdet_cli.formats.box_files import STREAMING_WRITERS, read_boxes, write_boxes
from aptdet_cli.formats.spreadsheets import as_text, from_text

CAT = {"a.jpg": [("cat", BOX)]}
CVAT = '<annotations><image id="0" name="a.jpg" width="64" height="48">{}</image></annotations>'
MIDDLE = {"x": 25, "y": 25, "width": 50, "height": 50}
SIZE = {"original_width": 64, "original_height": 48}


def task(*values, image="/data/upload/3/1f3a9c07-a.jpg", **answer):
    results = [SIZE | {"id": "one", "value": value} for value in values]
    return {"data": {"photo": image}, "annotations": [{"result": results} | answer]}


def labelme(*shapes):
    entries = [
        {"label": "cat", "shape_type": kind, "points": points, "group_id": 1} for kind, points in shapes
    ]
    return {"shapes": entries, "imagePath": "..\\old\\b.jpg", "imageWidth": 64, "imageHeight": 48}


SPELLINGS = [
    ("a.xml", voc(corners=(48, 36, 17, 13))),
    (
        "a.xml",
        voc(more="<robndbox><cx>32</cx><cy>24</cy><w>24</w><h>32</h><angle>1.5707963</angle></robndbox>"),
    ),
    (
        "x.xml",
        CVAT.format('<box label="cat" xtl="20" ytl="8" xbr="44" ybr="40" rotation="90"/><tag label="x"/>'),
    ),
    ("x.xml", CVAT.format('<ellipse label="cat" cx="32" cy="24" rx="12" ry="16" rotation="270"/>')),
    ("x.xml", CVAT.format('<polygon label="cat" points="16,12;48,20;30,36"/>')),
    ("a.json", labelme(("rectangle", [[48, 12], [16, 36]]))),
    (
        "a.json",
        labelme(("polygon", [[16, 12], [20, 12], [20, 20]]), ("polygon", [[48, 36], [40, 36], [40, 30]])),
    ),
    ("x.json", [task(MIDDLE | {"rectanglelabels": ["cat"]})]),
    ("x.json", [task(MIDDLE, MIDDLE | {"labels": ["cat"]}, image="/data/local-files/?d=in%20here/a.jpg")]),
    (
        "x.json",
        [task({"x": 75, "y": 25, "width": 37.5, "height": 200 / 3, "rotation": 90, "labels": ["cat"]})],
    ),
    (
        "x.json",
        [task({"points": [[25, 25], [75, 30], [50, 75]], "polygonlabels": ["cat"]}, image="s3://b/a.jpg")],
    ),
    (
        "x.json",
        [{"image": "a.jpg", "annotation_id": 1, "box": [MIDDLE | SIZE | {"rectanglelabels": ["cat"]}]}],
    ),
    ("x.json", coco(["a.jpg"], [(0, 0, [0.25, 0.25, 0.5, 0.5])])),
    ("x.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,cat,17,13,48,36\n"),
    ("x.csv", "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,16,12,32,24,a.jpg"),
    ("x.csv", "\ufeffMy boxes;;\r\n\r\nImage;Label;X;Y;Width;Height\r\n;;\r\na.jpg; cat ;16,0;12;32;24\r\n"),
    ("x.tsv", "image_id\tclass\tx_center\ty_center\tw\th\na\tcat\t0.5\t0.5\t0.5\t0.5\n"),
    ("x.csv", "a.jpg,16,12,48,36,cat\n"),
]


@pytest.mark.parametrize(("name", "content"), SPELLINGS)
def test_one_box_in_every_spelling(tmp_path, name, content):
    write(
        photos(tmp_path, "a.jpg"),
        {name: content, "a.jpg.aux.xml": "<PAMDataset/>", "notes.json": {"categories": [{"id": 0}]}},
    )
    assert labels(tmp_path / name) == labels(tmp_path) == CAT


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "UTF-16"])
def test_xml_in_its_declared_encoding(tmp_path, encoding):
    (tmp_path / "a.xml").write_text(f'<?xml version="1.0" encoding="{encoding}"?>{voc("猫")}', encoding)
    assert labels(tmp_path) == {"a.jpg": [("猫", BOX)]}


def test_rotated_shapes_against_pillow():
    for degrees in np.random.default_rng(0).uniform(-360, 360, 8):
        box, ellipse = Image.new("1", (400, 400)), Image.new("1", (400, 400))
        ImageDraw.Draw(box).rectangle([200, 200, 299, 239], fill=1)
        ImageDraw.Draw(ellipse).ellipse([100, 170, 299, 229], fill=1)
        ours = (
            rotated_box([200, 200, 100, 40], degrees, (0, 0)),
            box_around_ellipse([200, 200], [100, 30], degrees),
        )
        for picture, (x, y, width, height) in zip((box, ellipse), ours, strict=True):
            assert picture.rotate(-degrees).getbbox() == pytest.approx((x, y, x + width, y + height), abs=1.5)


def test_cvat_in_coco_and_its_masks(tmp_path):
    data = coco(["a.jpg"], [(0, 0, [20, 8, 24, 32])])
    data["annotations"][0]["attributes"] = {"rotation": 90.0}
    assert labels(save(tmp_path / "x.json", data)) == CAT
    shapes = '<mask label="cat" rle="1, 3, 2" left="5" top="7" width="3" height="2"/><points points="1,1"/>'
    write(tmp_path, {"x.xml": CVAT.format(shapes)})
    assert np.argwhere(decode_mask(read_boxes(tmp_path / "x.xml").masks, 0)).tolist() == [
        [7, 6],
        [7, 7],
        [8, 5],
    ]
    assert "1 points" in converted(tmp_path / "x.xml")[1]


def test_only_submitted_tasks_are_labels(tmp_path):
    cat = MIDDLE | {"rectanglelabels": ["cat"]}
    untouched = task(image="b.jpg") | {"annotations": [], "predictions": task(cat)["annotations"]}
    twice = task(cat, updated_at="2025-02")
    twice["annotations"] += task(MIDDLE, updated_at="2025-01")["annotations"]
    tasks = [twice, untouched, task(cat, image="c.jpg", was_cancelled=True), task(image="d.jpg")]
    found, messages = converted(save(photos(tmp_path, "a.jpg", "d.jpg") / "x.json", tasks))
    assert found == CAT | {"d.jpg": []}
    assert "2 of 4 tasks" in messages


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "x.csv",
            "file,class,x,y,w,h\na.jpg,cat,1,2,3,4\na.jpg,cat,1,two,3,4",
            "line 3: 'two' is not a number",
        ),
        ("x.csv", 'file,class,x,y,w,h\na.jpg,cat,"1,234",2,3,4', "thousands or decimals"),
        ("x.csv", "file,class,x,y,w,h\na.jpg,cat,1,2,3,4\nb.j", "line 3: it has 1 cells"),
        ("x.csv", "a.jpg,0,1,2,3,4", "with a header"),
        ("x.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("x.json", coco(["a.jpg"], [(0, 0, [0.9, 0.5, 0.2, 0.2])]), "under a pixel"),
        ("x.jsonl", '{"file_name":"a.jpg","boxes":[]}\n{"file', "line 2 is cut short"),
    ],
)
def test_faults_are_named(tmp_path, name, content, cause):
    assert cause in refusal(write(tmp_path, {name: content}) / name)


def test_a_swapped_size_is_settled_only_by_evidence(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
    path, either, upright, stored = tmp_path / "x.json", [5, 5, 20, 20], [5, 40, 20, 20], [40, 5, 20, 20]
    for boxes in ([either], [stored], [upright, stored]):
        message = refusal(save(path, coco(["a.jpg"], [(0, 0, box) for box in boxes])))
        assert "swap width and height" in message and "remove its EXIF" in message
    for box, more in ((upright, {}), (either, {"info": {"contributor": "Label Studio"}})):
        data = json.loads(aptdet("convert", save(path, coco(["a.jpg"], [(0, 0, box)]) | more)).stdout)
        assert (data["images"][0]["width"], data["annotations"][0]["bbox"]) == (48, box)


def test_names_that_tools_change_pair_with_their_originals():
    originals = [
        "a b (1).jpg",
        "c.tif",
        "shelf 2.jpg",
        "00000001-left.jpg",
        "cam.jpg",
        "clip.mp4#t=00001.000",
    ]
    changed = ["1f3a9c07-a_b_1.jpg", "c.tif.png", "shelf%202.jpg", "00000002-left.jpg", "20240131-cam.jpg"]
    a, b = image_set(None, [*changed, "0a1b2c3d__clip.mp4#t=00001.000.jpg"]), image_set(None, originals)
    assert pair_images(a, b).tolist() == pair_images(b, a).tolist() == [0, 1, 2, -1, -1, 5]


@pytest.mark.parametrize("kind", ["voc", "coco", "coco by name"])
def test_the_splits_of_a_folder(tmp_path, kind):
    for split, name in (("train", "cat"), ("valid", "dog")):
        photos(tmp_path / split, "a.jpg")
        data = coco(["a.jpg"], [(0, 0, BOX)], [name])
        files = {
            "voc": f"{split}/a.xml",
            "coco": f"{split}/x.json",
            "coco by name": f"annotations/instances_{split}.json",
        }
        write(tmp_path, {files[kind]: voc(name) if kind == "voc" else data})
    assert list(labels(tmp_path, "--split", "val").values()) == [[("dog", BOX)]]
    found, messages = converted(tmp_path)
    assert found == {"train/a.jpg": [("cat", BOX)], "valid/a.jpg": [("dog", BOX)]}
    assert "train and val together" in messages
    assert "check --split" in refusal(tmp_path, "--split", "test")


def test_a_folder_of_several_formats(tmp_path):
    files = {
        "a.xml": voc(),
        "a.txt": YOLO_LINE,
        "b.txt": YOLO_LINE,
        "classes.txt": "Cat",
        "c.json": labelme(("rectangle", [[16, 12], [48, 36]])),
    }
    write(photos(tmp_path, "a.jpg", "b.jpg", "c.jpg", "unlabelled.jpg"), files)
    whole = {name: [("cat", BOX)] for name in ("a.jpg", "b.jpg", "c.jpg")}
    assert converted(tmp_path) == (whole, "")
    aptdet("subset", tmp_path, "--classes", "cat", "--fraction", 0.3, "-o", tmp_path / "few.json")
    write(tmp_path, {"a.txt": YOLO_LINE * 2})
    found, messages = converted(tmp_path)
    assert found == whole
    assert "few.json" in messages and "labels differently, such as a.jpg" in messages


def test_two_files_that_disagree_are_not_chosen_between(tmp_path):
    write(photos(tmp_path), {"one.json": coco(), "part.json": coco(["a.jpg"], [(0, 0, [10, 8, 20, 16])])})
    assert labels(tmp_path) == labels(tmp_path / "one.json")
    save(tmp_path / "part.json", coco(["a.jpg"], [(0, 0, BOX)]))
    assert "one.json and part.json label a.jpg differently" in refusal(tmp_path)


def test_other_commands_read_the_formats(tmp_path):
    table = write(photos(tmp_path / "in"), {"x.csv": "a.jpg,16,12,48,36,cat"}) / "x.csv"
    truth = write(photos(tmp_path / "voc", "a.jpg"), {"a.xml": voc()})
    assert json.loads(aptdet("evaluate", table, "--truth", truth, "--json").stdout)["AP"] == pytest.approx(1)
    assert aptdet("list", table).stdout == f"{tmp_path}/in/a.jpg\n"


@pytest.mark.parametrize("suffix", [".json", ".h5", ".csv", ".jsonl"])
def test_difficult_stays_apart_from_crowd(tmp_path, suffix):
    write(photos(tmp_path / "voc", "a.jpg"), {"a.xml": voc(more="<difficult>1</difficult>")})
    data = coco(["b.jpg"], [(0, 0, BOX)] * 2)
    data["annotations"][0]["iscrowd"] = 1
    aptdet("convert", tmp_path / "voc", save(tmp_path / "x.json", data), "-o", tmp_path / f"y{suffix}")
    boxes = read_boxes(tmp_path / f"y{suffix}")
    assert (boxes.crowd.tolist(), boxes.difficult.tolist()) == ([True, True, False], [True, False, False])


AWKWARD = [
    "=1+1",
    "-x",
    "007",
    "1e5",
    "1-2",
    "TRUE",
    "sept2",
    "'quoted'",
    "@a",
    'a, "b"',
    "猫",
    "7",
    "two\nlines",
]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_tables_read_back(tmp_path, suffix):
    xywh = np.random.default_rng(0).integers(1, 40, (len(AWKWARD), 4)) / 2
    names = ["=a.jpg", "empty.jpg"]
    data = coco(names, [(0, label, box.tolist()) for label, box in enumerate(xywh)], AWKWARD)
    boxes = read_boxes(save(photos(tmp_path / "in", *names) / "x.json", data))
    write_boxes(replace(boxes, scores=xywh[:, 0] / 20), tmp_path / f"y{suffix}")
    back = read_boxes(tmp_path / f"y{suffix}")
    assert [back.classes.names[label] for label in back.labels] == AWKWARD
    assert (back.images.root, back.images.names.tolist()) == (tmp_path / "in", names)
    assert np.array_equal(back.xywh, xywh) and np.array_equal(back.scores, xywh[:, 0] / 20)
    if suffix == ".csv":
        with (tmp_path / "y.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = [row["class"] for row in csv.DictReader(file)]
        assert cells == [f"'{name}" for name in AWKWARD[:9]] + AWKWARD[9:] + [""]


def test_any_name_survives_being_kept_as_text():
    random = np.random.default_rng(0)
    for name in ("".join(random.choice(list("'=1 e-a\t"), 3)) for _ in range(300)):
        assert from_text(as_text(name)) == name
        assert as_text(name)[0] not in "=-\t"


@pytest.mark.parametrize(("kind", "header"), [("csv", 1), ("jsonl", 0)])
def test_each_image_is_written_before_the_next_is_asked_for(tmp_path, capfdbinary, kind, header):
    boxes, lines = read_boxes(save(tmp_path / "x.json", coco())), []

    def images():
        for image in range(2):
            yield boxes.take_images(np.array([image]))
            lines.append(capfdbinary.readouterr().out.count(b"\n"))

    STREAMING_WRITERS[kind](images(), None)
    assert lines == [header + 1, 1]
