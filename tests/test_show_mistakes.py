"""What `show` draws and counts, and its report on a detector's mistakes."""

import html
import re

import numpy as np
import pytest
from labelled import coco, photos, save
from PIL import Image
from program import aptdet
from test_show import MARKUP, make_run

from aptdet_cli.evaluation.diagnosis import diagnose
from aptdet_cli.evaluation.scorecard import prepare_scoring
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.pictures.colours import class_palette

CELLS = [[3 * (n % 20), 16 + 2 * (n // 20), 2, 1] for n in range(320)]


def scored(*boxes, **settings):
    """Each box is an image, a label, a bbox and a score."""
    found = coco(boxes=[box[:3] for box in boxes], **settings)
    for entry, box in zip(found["annotations"], boxes, strict=True):
        entry["score"] = box[3]
    return found


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


@pytest.mark.parametrize(("options", "expected"), [([], 310), (["--max-boxes", 60], 60)])
def test_min_score_draws_every_box_over_it(tmp_path, options, expected):
    found = scored(*((0, 0, cell, 0.9 if n < 310 else 0.1) for n, cell in enumerate(CELLS)))
    path = save(photos(tmp_path) / "found.json", found)
    aptdet("show", path, "--min-score", 0.5, *options, "-o", tmp_path / "out")
    drawn = (np.array(Image.open(tmp_path / "out/a.jpg.png")) != 128).any(axis=2)
    assert sum(drawn[y, x] for x, y, _, _ in CELLS) == expected


def test_the_reports_counts_follow_min_score(tmp_path):
    found = scored(*((0, n // 30, cell, 0.9 if n < 30 else 0.1) for n, cell in enumerate(CELLS[:50])))
    path = save(photos(tmp_path) / "found.json", found)
    run = make_run(tmp_path / "run", path, steps=2)
    for arguments in (["--min-score", 0.5], [run]):
        page = aptdet("show", path, *arguments).stdout
        assert page.count("<rect") == 30
        assert "found.json 2 0 30 15.0 1 " in text_of(page)
        assert "dog" not in text_of(page)


def test_classes_keep_their_colours_and_share_none(tmp_path):
    names = [f"class {n}" for n in range(3000)]
    ours, theirs = (read_boxes(save(tmp_path / "x.json", coco(classes=c))) for c in (names, names[::-1]))
    palette = class_palette([ours])
    assert palette == class_palette([theirs, ours])
    assert len(set(palette.values())) == 3000
    few = np.array(list(palette.values())[:20])
    assert np.linalg.norm(few[:, None] - few, axis=2)[np.triu_indices(20, 1)].min() > 50


def test_drawings_among_the_photos_are_not_listed(tmp_path):
    folder = photos(tmp_path / "photos", "a.jpg", "sub/b.jpg")
    aptdet("show", save(folder / "x.json", coco(["a.jpg", "sub/b.jpg"])), "-o", folder)
    photos(folder, "c.jpg.png")
    assert (folder / "sub/b.jpg.png").exists()
    listed = aptdet("list", folder).stdout.split()
    assert [name.rpartition("/")[2] for name in listed] == ["a.jpg", "c.jpg.png", "b.jpg"]


def test_no_photo_is_drawn_over(tmp_path):
    names = ["a.jpg", "a.jpg.png"]
    labels = save(photos(tmp_path, *names) / "x.json", coco(names))
    assert "drawn over" in aptdet("show", labels, "-o", tmp_path, status=1).stderr
    assert Image.open(tmp_path / "a.jpg.png").getcolors() == [(64 * 48, (128, 128, 128))]


def test_an_annotated_video_keeps_the_pace_of_its_frames(tmp_path):
    av = pytest.importorskip("av")
    from aptdet_cli.files.videos import write_video

    write_video([Image.new("RGB", (64, 48), "gray")] * 10, tmp_path / "clip.mp4", 10)
    names = [f"clip.mp4#t={n / 5:09.3f}" for n in range(4)]
    labels = save(tmp_path / "x.json", coco(names, [(2, 0, [8, 20, 40, 20])]))
    aptdet("show", labels, "-o", tmp_path / "drawn.mp4")
    with av.open(tmp_path / "drawn.mp4") as video:
        frames = [
            (frame.time, np.ptp(frame.to_ndarray(format="rgb24")) > 60) for frame in video.decode(video=0)
        ]
    assert frames == [(0, False), (0.2, False), (0.4, True), (0.6, False)]
    assert "drawn.mp4" not in aptdet("list", tmp_path).stdout
    before = (tmp_path / "clip.mp4").read_bytes()
    aptdet("show", labels, "-o", tmp_path / "clip.mp4", status=1)
    assert (tmp_path / "clip.mp4").read_bytes() == before


@pytest.fixture
def planted(tmp_path):
    """Three hits, and a label that is absent, one of the wrong class, one given twice and one not found."""
    places, classes = [[10 * n, 5, 8, 8] for n in range(6)], ["cat", MARKUP]
    truth = coco(
        boxes=[(0, n == 3, places[n]) for n in (0, 1, 2, 3, 2)] + [(1, 1, places[5])], classes=classes
    )
    scores = 0.5, 0.6, 0.7, 0.8, 0.9, 0.1
    found = scored(*((0, 0, *pair) for pair in zip(places, scores, strict=True)), classes=classes)
    return save(photos(tmp_path) / "found.json", found), save(tmp_path / "elsewhere/truth.json", truth)


def test_planted_mistakes_are_found(planted):
    diagnosis = diagnose(prepare_scoring(*map(read_boxes, planted)), 0.3)
    assert diagnosis.suspects == [("labelled twice", -1, 4), ("no label", 4, -1), ("wrong class", 3, 3)]
    assert sorted(diagnosis.confusions.tolist()) == [[0, 0]] * 3 + [[0, 2], [1, 0], [1, 2], [2, 0]]
    assert [flags.sum() for flags in (diagnosis.hit, diagnosis.false, diagnosis.missed)] == [3, 2, 3]


def test_the_report_shows_the_mistakes_and_ends_with_a_step(planted):
    page = aptdet("show", planted[0], "--truth", planted[1], "--min-score", 0.3).stdout
    text = text_of(page)
    assert "<b id=intruder>" not in page
    assert "60.0 precision 50.0 recall" in text
    assert re.findall(r"(\d) hit, (\d) missed, (\d) false (\w)", text) == [tuple("322a"), tuple("010b")]
    assert [page.count(f'class="is-{outcome}"') for outcome in ("hit", "false", "missed")] == [3, 2, 3]
    assert re.findall(r"<h4>([\w ]*)\?", page) == ["Labelled twice", "No label", "Wrong class"]
    assert f"Label more photos that show {MARKUP}" in text.partition("The step that would help most")[2]


@pytest.mark.parametrize("boxes", [[], [(0, 0, [50, 40, 0, 0], 0.9)]])
def test_a_detector_without_a_hit_gets_a_report(tmp_path, boxes):
    found, truth = save(photos(tmp_path) / "found.json", scored(*boxes)), save(tmp_path / "t.json", coco())
    assert "by class, 2 images 0.0 0.0 0.0" in text_of(aptdet("show", found, "--truth", truth).stdout)
