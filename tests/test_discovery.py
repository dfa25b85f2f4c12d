"""`featurize`, `propose` and `cluster`, as a user joins them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from program import aptdet, shell
from shapes import write_shapes

from aptdet_cli.boxes.rle import decode_mask
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.features import read_features

ENCODER = ("--encoder", "test_vit", "--weights", "none", "--size", "128")
METHODS = ["trees", "spectral", "selective-search"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write_shapes(tmp_path)
    monkeypatch.chdir(tmp_path)


def proposals(*options, images="images", encoder=ENCODER):
    aptdet("featurize", images, *encoder, "-o", "features.h5")
    aptdet("propose", "features.h5", *options, "-o", "proposals.h5")
    return read_boxes(Path("proposals.h5"))


def recall(truth):
    return json.loads(
        aptdet("evaluate", "proposals.h5", "--truth", truth, "--class-agnostic", "--json").stdout
    )


def annotations(name):
    return json.loads(Path(name).read_text())["annotations"]


def test_a_pipe_a_redirect_and_a_file_give_one_result():
    proposals()
    aptdet("cluster", "proposals.h5", "-o", "files.json")
    featurize = f"aptdet featurize images {' '.join(ENCODER)}"
    done = shell(
        f"{featurize} | tee stream | aptdet propose > p.h5 && cat p.h5 | aptdet cluster > piped.json", "."
    )
    assert done.returncode == 0, done.stderr
    assert annotations("piped.json") == annotations("files.json")

    Path("cut").write_bytes(Path("stream").read_bytes()[:-20_000])
    for wrong in ("cut", "labels.json", "proposals.h5"):
        assert len(aptdet("propose", wrong, "-o", "none.h5", status=1).stderr.splitlines()) == 1
    assert not list(Path().glob("*none.h5*"))


def test_cluster_and_evaluate_do_not_import_torch():
    proposals()
    done = shell(
        "export PYTHONPROFILEIMPORTTIME=1; aptdet cluster proposals.h5 |"
        " aptdet evaluate --truth labels.json --class-agnostic",
        ".",
    )
    assert done.returncode == 0 and "faiss" in done.stderr and " torch\n" not in done.stderr


def test_shards_give_the_unsharded_result():
    proposals()
    aptdet("cluster", "proposals.h5", "-o", "whole.json")
    for index in (0, 1):
        aptdet("featurize", "images", *ENCODER, "--shard", f"{index}/2", "-o", "part.h5")
        aptdet("propose", "part.h5", "-o", f"{index}.h5")
    aptdet("cluster", "1.h5", "0.h5", "-o", "joined.json")
    assert annotations("joined.json") == annotations("whole.json")


@pytest.mark.parametrize("method", METHODS[:2])
def test_batch_size_does_not_change_the_result(method):
    single = proposals("--method", method)
    batched = proposals("--method", method, "--batch-size", 4, encoder=(*ENCODER, "--batch-size", 4))
    assert np.array_equal(single.xywh, batched.xywh)
    assert single.scores == pytest.approx(batched.scores, abs=1e-3)


@pytest.mark.parametrize("encoder", ["test_vit", "test_resnet"])
def test_plain_shapes_are_found_and_masks_fill_their_boxes(encoder):
    found = proposals(encoder=("--encoder", encoder, *ENCODER[2:]))
    assert recall("labels.json")["AR100"] > 0.8
    for row in np.flatnonzero(found.xywh[:, 2:].min(axis=1) > 20):
        mask = decode_mask(found.masks, row)
        left, top, right, bottom = Image.fromarray(mask).resize((192, 128)).getbbox()
        assert [left, top, right - left, bottom - top] == pytest.approx(found.xywh[row], abs=6)


def test_fewer_boxes_are_the_start_of_the_same_list():
    many, few = proposals(), proposals("--max-boxes", 2)
    assert np.array_equal(few.xywh[few.rows(0)], many.xywh[many.rows(0)][:2])


@pytest.mark.parametrize("method", METHODS)
def test_odd_images_give_boxes_inside_them_or_none(method):
    if method == "selective-search":
        pytest.importorskip("cv2")
    Path("odd").mkdir()
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8))
    for width, height in ((1, 1), (3, 5), (4000, 10), (5000, 4000)):
        noise.resize((width, height)).save(f"odd/{width}.jpg")
    Image.new("RGB", (300, 200), "teal").save("odd/flat.png")
    found = proposals("--method", method, images="odd")
    assert len(found.images) == 5 and len(found.xywh[found.rows(4)]) == 0 < len(found)
    assert (found.xywh[:, :2] >= 0).all() and (found.xywh[:, 2:] > 0).all()
    assert (found.xywh[:, :2] + found.xywh[:, 2:] <= found.images.sizes[found.image_of_rows()] + 0.01).all()


def test_a_broken_image_is_named_and_the_rest_keep_their_shape():
    Path("images/broken.jpg").write_text("not a photo")
    assert "broken.jpg" in aptdet("featurize", "images", *ENCODER, "-o", "features.h5").stderr
    with read_features(Path("features.h5")) as (_, records):
        shapes = [record.maps[-1].shape[:2] for record in records if record.name != "broken.jpg"]
    assert shapes == [(8, 12)] * 6


def test_an_empty_folder_or_no_download_is_one_line_and_no_file():
    Path("empty").mkdir()
    assert len(aptdet("featurize", "empty", "-o", "f.h5", status=1).stderr.splitlines()) == 1
    done = shell("HF_HUB_OFFLINE=1 HF_HUB_CACHE=empty aptdet featurize images -o f.h5", ".")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "cannot download" in done.stderr
    assert not list(Path().glob("*f.h5*"))


def test_real_photos_give_useful_recall(real_data):
    aptdet("subset", real_data / "coco-train/instances.json", "--fraction", 0.05, "-o", "few.json")
    proposals(images="few.json", encoder=())
    assert recall("few.json")["AR100"] > 0.17


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_gpu_finds_plain_shapes():
    proposals("--device", "cuda", encoder=(*ENCODER, "--device", "cuda"))
    assert recall("labels.json")["AR100"] > 0.8
