"""A video as a source of images."""

import json
import sys

import numpy as np
import pytest
from labelled import coco, photos, save
from PIL import Image
from program import aptdet

from aptdet_cli.files import videos
from aptdet_cli.files.frames import split_frame
from aptdet_cli.files.images import BrokenImage, image_size, open_image
from aptdet_cli.formats.sources import find_images

av = pytest.importorskip("av")
RATE = 10


def scene(step):
    """A bright square whose place tells the frame's number."""
    pixels = np.full((48, 96, 3), 40, np.uint8)
    pixels[4:16, step : step + 12] = 220
    return pixels


def step_of(image):
    return int(np.argmax(np.asarray(image)[10, :, 0] > 130))


def film(path, steps=range(60), codec="h264", rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=RATE, width=96, height=48, options={"g": "12", "bf": "2"})
        if rotation:
            stream.set_display_rotation(rotation)
        for step in steps:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene(step))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "h264") for suffix in ("mp4", "MOV", "mkv", "m2ts", "flv", "avi")),
        *(("a.avi", "mpeg4"), ("a.webm", "vp8"), ("a.mpg", "mpeg2video")),
    ],
)
def test_frames_open_by_name_in_any_order(tmp_path, name, codec):
    images = find_images(film(tmp_path / name, codec=codec), every=0.5)
    assert images.names.tolist() == [f"{name}#t={step / 2:09.3f}" for step in range(12)]
    for row in [*range(12), *np.random.default_rng(0).permutation(12), 11, 0]:
        assert step_of(open_image(images.path(row))) == row * 5
    assert len(find_images(tmp_path / name, every=0)) == 60


def test_sound_that_outlasts_the_pictures_is_no_cut(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        sound = container.add_stream("aac", rate=8000, layout="mono")
        pictures = container.add_stream("h264", rate=RATE, width=96, height=48)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux([*sound.encode(silence), *sound.encode()])
        for step in range(15):
            container.mux(pictures.encode(av.VideoFrame.from_ndarray(scene(step))))
        container.mux(pictures.encode())
    assert videos.frame_times(tmp_path / "a.mp4", 1) == [0, 1000]


def test_frames_in_order_need_no_seeking(tmp_path, monkeypatch):
    images = find_images(film(tmp_path / "a.mp4"))
    monkeypatch.setattr(videos._Video, "_seek", None)
    assert [step_of(open_image(images.path(row))) for row in range(len(images))] == list(range(0, 60, RATE))


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phone_video_comes_out_upright(tmp_path, rotation):
    frame = find_images(film(tmp_path / "a.mp4", range(3), rotation=rotation)).path(0)
    wanted = np.rot90(scene(0), rotation // 90)  # both count anticlockwise
    assert image_size(frame) == wanted.shape[1::-1]
    assert np.abs(np.asarray(open_image(frame), int) - wanted).mean() < 3


def test_list_drops_frames_that_hardly_differ_and_its_list_is_an_input(tmp_path):
    video = film(tmp_path / "a.mp4", [0] * 30 + [40] * 20 + [70] * 10)
    aptdet("list", video, "-o", tmp_path / "frames.txt")
    lines = (tmp_path / "frames.txt").read_text()
    assert [split_frame(line) for line in lines.splitlines()] == [(video, time) for time in (0, 3000, 5000)]
    assert aptdet("list", tmp_path / "frames.txt").stdout == lines
    assert len(aptdet("list", video, "--all-frames").stdout.splitlines()) == 6


def test_labels_from_label_studio_name_the_frames_and_not_their_copies(tmp_path):
    film(tmp_path / "a.mp4")
    found = coco(names := ["a.mp4#t=00001.000", "a.mp4#t=00002.500"])
    for image in found["images"]:
        image["width"] = 96
    aptdet("convert", save(tmp_path / "found.json", found), "--to", "label-studio", "-o", tmp_path / "round1")
    tasks = json.loads((tmp_path / "round1/tasks.json").read_text())
    done = [task | {"annotations": task["predictions"]} for task in tasks]
    aptdet("convert", save(tmp_path / "downloads/export.json", done), "-o", tmp_path / "labels.json")
    images = find_images(tmp_path / "labels.json")
    assert [images.path(row) for row in range(2)] == [tmp_path / name for name in names]


def test_a_boxes_file_can_name_frames(tmp_path):
    film(tmp_path / "a.mp4")
    labels = coco(["a.mp4#t=00001.000", "a.mp4#t=2.5"])
    for image in labels["images"]:
        image["width"] = 96
    images = find_images(save(tmp_path / "labels.json", labels))
    assert [step_of(open_image(images.path(row))) for row in range(2)] == [10, 25]
    assert len(json.loads(aptdet("convert", tmp_path / "labels.json").stdout)["images"]) == 2
    with pytest.raises(BrokenImage, match="ends before 9 s"):
        open_image(tmp_path / "a.mp4#t=9")
    assert step_of(open_image(images.path(0))) == 10


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_cut_video_is_one_line(tmp_path, capfd, name, options):
    video = film(tmp_path / name, [*range(80)] * 4, "mpeg4", **options)
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    (line,) = aptdet("list", video, status=1).stderr.splitlines()
    assert name in line and "cut short" in line
    assert capfd.readouterr().err == ""


def test_a_playlist_under_a_videos_name_is_not_followed(tmp_path):
    film(tmp_path / "other.mp4", range(3))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "not a video" in aptdet("list", tmp_path / "a.mp4", status=1).stderr


def test_a_folder_gives_its_photos_and_frames_with_or_without_the_extra(tmp_path, monkeypatch):
    film(photos(tmp_path, "a.jpg", "z.jpg") / "b.mp4", range(15))
    assert find_images(tmp_path).names.tolist() == [
        "a.jpg",
        "b.mp4#t=00000.000",
        "b.mp4#t=00001.000",
        "z.jpg",
    ]
    monkeypatch.setitem(sys.modules, "av", None)
    assert find_images(tmp_path).names.tolist() == ["a.jpg", "z.jpg"]
    assert "aptdet[video]" in aptdet("list", tmp_path / "b.mp4", status=1).stderr


def test_written_frames_read_back(tmp_path):
    videos.write_video((Image.fromarray(scene(step)[:47]) for step in (0, 20, 40)), tmp_path / "a.mp4", 2)
    assert videos.frame_times(tmp_path / "a.mp4", 0) == [0, 500, 1000]
    assert [step_of(videos.read_frame(tmp_path / "a.mp4", time)) for time in (0, 500, 1000)] == [0, 20, 40]


def test_the_real_video_equals_a_plain_decoding(real_data):
    images = find_images(real_data / "video", every=4)
    with av.open(str(split_frame(images.path(0))[0])) as container:
        wanted = [
            f.to_ndarray(format="rgb24") for n, f in enumerate(container.decode(video=0)) if n % 50 == 0
        ]
    assert len(images) == len(wanted) == 8
    for row in reversed(range(8)):
        assert np.array_equal(open_image(images.path(row)), wanted[row])
