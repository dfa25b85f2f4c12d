import json
import shutil
from dataclasses import asdict, replace

import h5py
import pytest
from generated_tables import as_stream, save_features, save_proposals
from program import aptdet

from aptdet_cli.boxes import ONE_CLASS
from aptdet_cli.files.provenance import made_by
from aptdet_cli.formats import runs
from aptdet_cli.recipes import load_recipe


def lines_of(*arguments):
    return [" ".join(line.split()) for line in aptdet("info", *arguments).stdout.splitlines()]


def test_files_and_streams_say_what_they_hold(tmp_path):
    for path in (save_features(tmp_path / "a.h5"), as_stream(save_features, tmp_path / "a.tar")):
        assert {"images 70 in /photos", "channels 8, 3", "made by aptdet featurize encoder=tiny"} < {
            *lines_of(path)
        }
    shard = lines_of(save_proposals(tmp_path / "shard.h5", shard=(1, 3)))
    assert {"descriptors 16 wide", "skipped 2: 0034.jpg, 0051.jpg"} < {*shard}
    assert any(line.startswith("shard 1/3 of a list of 80 images") for line in shard)
    assert "images 0 in /photos" in lines_of(save_proposals(tmp_path / "empty.h5", count=0))


@pytest.mark.parametrize("name", ["boxes.json", "boxes.h5"])
def test_boxes_show_their_history(tmp_path, name):
    aptdet("cluster", save_proposals(tmp_path / "in.h5"), "-o", tmp_path / name)
    assert lines_of(tmp_path / name, "--check")[-4:] == [
        "made by aptdet cluster classes=4 rescored=False seed=0",
        "after aptdet propose max_boxes=100",
        "after aptdet featurize encoder=tiny",
        "check passed",
    ]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    assert "cut short" in aptdet("info", "--check", tmp_path / name, status=1).stderr


def test_json_has_a_line_for_each_file(tmp_path):
    files = save_features(tmp_path / "a.h5"), save_proposals(tmp_path / "b.h5")
    features, proposals = map(json.loads, aptdet("info", "--json", *files).stdout.splitlines())
    assert (features["kind"], features["images"], features["channels"]) == ("features", 70, [8, 3])
    with h5py.File(files[1]) as file:
        assert (proposals["boxes"], proposals["descriptors"]) == file["descriptors"].shape


def test_check_names_each_damaged_file_and_goes_on(tmp_path):
    good, bad = save_features(tmp_path / "good.h5"), tmp_path / "bad.h5"
    with h5py.File(shutil.copy(good, bad)) as file:
        position = file["map0"].id.get_chunk_info(1).byte_offset
    with bad.open("r+b") as file:
        file.seek(position)
        file.write(b"rot")
    done = aptdet("info", "--check", bad, good, status=1)
    assert done.stdout.startswith(str(good)) and f"{bad}: is cut short or damaged" in done.stderr
    assert aptdet("info", "--check", "--quiet", good).stdout == ""


def test_a_run_is_described_and_checked(tmp_path):
    recipe = asdict(load_recipe("quick"))
    run = runs.Run(
        tmp_path,
        recipe,
        ONE_CLASS,
        {"recipe": runs.digest_of(recipe)},
        made_by("train", seed=3) | {"steps": 20},
    )
    runs.write_card(run)
    runs.write_metrics(run, [{"step": 5, "loss": 2.0}, {"step": 9, "loss": 1.5}])
    assert {"last loss 1.5", "made by aptdet train seed=3"} < {*lines_of(tmp_path)}
    facts = json.loads(aptdet("info", "--json", tmp_path).stdout)
    assert (facts["kind"], facts["finished"], facts["steps"], facts["steps_done"]) == ("run", False, 20, 9)
    assert aptdet("info", "--field", "steps", tmp_path).stdout == "20\n"
    assert "has no field boxes" in aptdet("info", "--field", "boxes", tmp_path, status=1).stderr
    assert "unfinished" in lines_of(tmp_path, "--check")[1]
    (tmp_path / runs.MODEL).write_bytes(b"weights")
    runs.write_card(replace(run, digest=runs.file_digest(tmp_path / runs.MODEL)))
    assert "kind run, finished" in lines_of(tmp_path, "--check")
    (tmp_path / runs.MODEL).write_bytes(b"weight")
    assert runs.MODEL in aptdet("info", "--check", tmp_path, status=1).stderr
