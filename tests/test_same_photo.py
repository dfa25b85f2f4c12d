"""Knowing images by their content: digests, copies, and the lists that `aptdet list` writes."""

import os
import shutil

import numpy as np
import pytest
from labelled import photos
from PIL import Image
from program import aptdet
from skimage import data

from aptdet_cli.boxes.copies import is_copy
from aptdet_cli.files.identity import UNREADABLE, content_digests
from aptdet_cli.files.images import open_image
from aptdet_cli.formats.sources import find_images


@pytest.mark.parametrize("name", ["a.bmp", "a.tif", "a.png"])
def test_a_small_edit_is_noticed_at_equal_length_and_time(tmp_path, name):
    random, path, digests = np.random.default_rng(0), tmp_path / name, set()
    pixels = random.integers(0, 256, (300, 400, 3), np.uint8)
    for row in range(0, 300, 30):
        pixels[row, 7] += 1
        Image.fromarray(pixels).save(path, compress_level=0)
        os.utime(path, (0, 0))
        digests.add((path.stat().st_size, *content_digests([path])))
    assert len(digests) == 10 and len({length for length, _ in digests}) == 1


def test_digests_keep_their_order_among_many_files(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(600)]
    for path in paths[1:]:
        path.write_text(path.name)
    digests = content_digests(paths)
    assert digests == [content_digests([path])[0] for path in paths]
    assert digests[0] == UNREADABLE and len(set(digests)) == 600


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    def fingerprint(folder):
        return aptdet("list", tmp_path / folder, "--fingerprint").stdout

    photos(tmp_path / "one", "a.jpg", "sub/b.jpg")
    shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copy)
    assert fingerprint("one") == fingerprint("two")
    Image.new("RGB", (64, 48), "pink").save(tmp_path / "two/a.jpg")
    assert fingerprint("one") != fingerprint("two")


def save_copies(photo, folder, stem):
    """What labelling tools and people make of a photo."""
    folder.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[274] = 6
    on_its_side = photo.transpose(Image.Transpose.ROTATE_90)
    on_its_side.save(folder / f"{stem}-exif.jpg", exif=exif)
    on_its_side.save(folder / f"{stem}-exif-stripped.jpg")
    photo.save(folder / f"{stem}-recompressed.jpg", quality=50)
    photo.save(folder / f"{stem}.webp", quality=80, method=0)
    photo.resize((photo.width // 2, photo.height // 2)).save(folder / f"{stem}-half.jpg")
    photo.resize((640, 640)).save(folder / f"{stem}-square.jpg")


def test_copies_are_found_and_a_fixed_cameras_frames_are_not(tmp_path):
    for folder in ("val", "frames"):
        (tmp_path / folder).mkdir()
    random = np.random.default_rng(0)
    for number in range(12):  # one small object crosses a scene
        frame = data.coffee() + random.normal(0, 2, 3) / 4
        frame[20:30, 20 + 12 * number : 30 + 12 * number] = (220, 220, 255)
        photo = Image.fromarray(frame.clip(0, 255).astype(np.uint8))
        photo.save(tmp_path / ("val" if number % 2 else "frames") / f"{number}.jpg", quality=92)
    save_copies(open_image(tmp_path / "val/7.jpg"), tmp_path / "copies", "7")
    shutil.copy(tmp_path / "val/1.jpg", tmp_path / "copies/renamed.jpg")
    (tmp_path / "frames/broken.jpg").write_text("cut")
    val = find_images(tmp_path / "val")
    assert is_copy(find_images(tmp_path / "copies"), val).all()
    assert not is_copy(find_images(tmp_path / "frames"), val).any()
    kept = aptdet("list", tmp_path, "--without", tmp_path / "val").stdout
    assert kept == aptdet("list", tmp_path / "frames").stdout


@pytest.mark.parametrize("name", ["thermal", "nuclei"])
def test_real_copies_and_real_neighbours(real_data, tmp_path, name):
    images = find_images(real_data / name / "valid")
    val, others = images.take(np.arange(0, 100, 2)), images.take(np.arange(1, 100, 2))
    for row in range(0, 50, 10):
        save_copies(open_image(val.path(row)), tmp_path, str(row))
    assert is_copy(find_images(tmp_path), val).all()
    assert not is_copy(others, val).any()


def test_real_frames_of_an_empty_car_park_are_not_copies(real_data, tmp_path):
    pytest.importorskip("av")
    frames = find_images(real_data / "video")
    for row in range(len(frames)):
        (folder := tmp_path / str(row % 2)).mkdir(exist_ok=True)
        open_image(frames.path(row)).save(folder / f"{row}.jpg", quality=90)
    assert not is_copy(find_images(tmp_path / "0"), find_images(tmp_path / "1")).any()
    assert is_copy(frames, find_images(tmp_path / "1")).tolist() == [row % 2 == 1 for row in range(31)]


def test_several_paths_are_one_set(tmp_path):
    photos(tmp_path, "a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg", "c/1.jpg")
    images = find_images([tmp_path / "b/1.jpg", tmp_path / "a", tmp_path / "a/2.jpg"])
    assert (images.root, images.names.tolist()) == (tmp_path, ["a/1.jpg", "a/2.jpg", "b/1.jpg"])
    assert "absent.jpg" in aptdet("list", tmp_path / "a", tmp_path / "absent.jpg", status=1).stderr


@pytest.mark.parametrize("listed", ["old", "old/cam1"])
def test_a_saved_list_follows_images_to_another_folder(tmp_path, listed):
    photos(tmp_path / "old", "a.jpg", "cam1/a.jpg", "cam1/b.jpg")
    aptdet("list", tmp_path / listed, "-o", tmp_path / "list.txt")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    wanted = (tmp_path / "list.txt").read_text().replace("/old/", "/new/")
    assert aptdet("list", tmp_path / "list.txt", "--images", tmp_path / "new").stdout == wanted
    (tmp_path / "empty").mkdir()
    assert (
        "holds none" in aptdet("list", tmp_path / "list.txt", "--images", tmp_path / "empty", status=1).stderr
    )
