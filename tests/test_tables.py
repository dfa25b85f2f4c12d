"""Feature maps, proposals and boxes in HDF5, in files and in pipes."""

import fcntl
import io
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace

import h5py
import numpy as np
import pytest
from generated_tables import as_stream, features_of, proposals_of, save_features, save_proposals, writer
from program import APTDET, aptdet, shell

from aptdet_cli.boxes import Classes, offsets_of
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import open_input
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.hdf5.box_columns import masks_in
from aptdet_cli.formats.hdf5.features import read_features, write_features
from aptdet_cli.formats.hdf5.proposals import ImageProposals
from aptdet_cli.formats.hdf5.records import BLOCK_IMAGES, Header, Skipped, images_in, read_records
from aptdet_cli.formats.hdf5.tables import open_table


@pytest.fixture(params=["file", "stream"])
def keep(request, tmp_path):
    """Calls a saving function, and returns the path of its result in one of the two forms."""
    if request.param == "file":
        return lambda save, **settings: save(tmp_path / "table.h5", **settings)
    return lambda save, **settings: as_stream(save, tmp_path / "table.tar", **settings)


def proposals_as_lists(path):
    with open_input(path) as opened, open_table(opened, "proposals") as table:
        header, records = read_records(opened, table, proposals_in, None)
        return [header, *map(as_lists, records)]


def proposals_in(block):
    offsets, masks = offsets_of(block["box_counts"]), masks_in(block)
    for index, image in enumerate(images_in(block)):
        rows = np.arange(offsets[index], offsets[index + 1])
        xywh, scores, descriptors = (block[name][rows] for name in ("xywh", "scores", "descriptors"))
        yield ImageProposals(*image, xywh, scores, masks.take(rows), descriptors)


def as_lists(record):
    if isinstance(record, Skipped):
        return record
    masks = [record.masks.runs[row] for row in range(len(record.xywh))], record.masks.grids.tolist()
    arrays = (record.xywh, record.scores, record.descriptors)
    return record.name, record.id, record.size, masks, [array.tolist() for array in arrays]


@pytest.mark.parametrize("count", [0, 1, BLOCK_IMAGES, 150])
def test_features_come_back_as_written(keep, count):
    with read_features(keep(save_features, count=count)) as (header, records):
        records = list(records)
    assert (header.count, len(records), str(header.root), header.live) == (count, count, "/photos", False)
    for number, record in enumerate(records):
        expected = features_of(number)
        assert (record.name, record.id, record.size) == (expected.name, expected.id, expected.size)
        np.testing.assert_equal(record.arrays, expected.arrays)


@pytest.mark.parametrize("count", [0, BLOCK_IMAGES])
def test_features_may_lack_pixels_and_end_with_a_skipped_image(keep, count):
    written = [replace(features_of(number), pixels=None, id=f"id{number}") for number in range(count)]

    def save(output):
        write_features([*written, Skipped("x.jpg", "cut")], Header(None, {}, count + 1), output)
        return output

    with read_features(keep(save)) as (_, records):
        *images, last = records
    assert last == Skipped("x.jpg", "cut")
    assert [(image.id, image.pixels) for image in images] == [(image.id, None) for image in written]


def test_proposals_come_back_as_written(keep):
    _, *records = proposals_as_lists(keep(save_proposals))
    expected = [as_lists(proposals_of(f"{number:04}.jpg", number)) for number in range(1, 81) if number % 17]
    assert [record for record in records if not isinstance(record, Skipped)] == expected
    assert sum(isinstance(record, Skipped) for record in records) == 4


def test_boxes_come_back_with_every_column(tmp_path):
    boxes = read_boxes(save_proposals(tmp_path / "proposals.h5"))
    rows = np.arange(len(boxes))
    boxes = replace(
        boxes,
        images=replace(boxes.images, ids=np.strings.add("é", boxes.images.names)),
        classes=Classes((0, "7"), ("猫", "dog"), "abc"),
        labels=rows % 2,
        crowd=rows % 3 == 0,
        areas=rows / 7,
    )
    write_boxes(boxes, tmp_path / "boxes.h5")
    again = read_boxes(tmp_path / "boxes.h5")
    assert (again.classes, again.origin) == (boxes.classes, boxes.origin)
    np.testing.assert_equal(vars(again.images), vars(boxes.images))
    np.testing.assert_equal(vars(again.masks.runs), vars(boxes.masks.runs))
    for column in ("offsets", "xywh", "labels", "scores", "crowd", "areas"):
        np.testing.assert_equal(getattr(again, column), getattr(boxes, column))


def test_a_pipe_a_redirect_and_a_named_output_agree(tmp_path):
    save_proposals(tmp_path / "named.h5")
    done = shell(
        f"""set -e
        {writer("save_proposals(None)")} > redirected.h5
        {writer("save_proposals(None)")} | tee piped.tar | aptdet cluster > from-pipe.json
        cat redirected.h5 | aptdet cluster > from-cat.json
        aptdet cluster < named.h5 > from-stdin.json""",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    expected = aptdet("cluster", tmp_path / "piped.tar").stdout
    assert [path.read_text() for path in tmp_path.glob("from-*.json")] == [expected] * 3
    with h5py.File(tmp_path / "redirected.h5") as redirected, h5py.File(tmp_path / "named.h5") as named:
        assert redirected.attrs["kind"] == b"proposals"
        np.testing.assert_equal(redirected["descriptors"][()], named["descriptors"][()])


def test_a_stream_is_an_ordinary_tar_of_ordinary_hdf5(tmp_path):
    with tarfile.open(as_stream(save_proposals, tmp_path / "stream.tar")) as tar:
        assert tar.getnames() == ["header.h5", "000000000.h5", "000000001.h5", "end.h5"]
        with h5py.File(io.BytesIO(tar.extractfile("000000000.h5").read())) as member:
            assert member["sizes"].shape == (BLOCK_IMAGES, 2)


@pytest.mark.skipif(not shutil.which("h5ls"), reason="needs hdf5-tools")
def test_h5ls_opens_a_file(tmp_path):
    assert "map0" in subprocess.check_output(["h5ls", save_features(tmp_path / "features.h5")], text=True)


def test_the_reader_works_while_the_writer_does(tmp_path):
    pipe, first_was_read, waited = tmp_path / "pipe", threading.Event(), []
    os.mkfifo(pipe)

    def records():
        yield from map(features_of, range(BLOCK_IMAGES))
        waited.append(first_was_read.wait(60))

    thread = threading.Thread(target=write_features, args=(records(), Header(None, {}, BLOCK_IMAGES), pipe))
    thread.start()
    with read_features(pipe) as (header, found):
        next(found)
        first_was_read.set()
        assert len(list(found)) == BLOCK_IMAGES - 1
    thread.join()
    assert header.live and waited == [True]


def test_memory_does_not_grow_with_the_stream():
    def peak(count):
        send = writer(f"save_features(None, {count}, 4000)")  # 0.2 MB an image
        # A child's peak starts from its parent's size, so a small parent measures it.
        report = "print(os.system(sys.argv[1]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", f"import os, resource, sys; {report}"]
        status, size = subprocess.check_output([*command, f"{send} | {APTDET} info --check -q"]).split()
        assert status == b"0"
        return int(size)

    assert peak(400) < 1.2 * peak(40)


def test_every_cut_is_refused(keep, tmp_path):
    data = keep(save_proposals).read_bytes()
    ends = {
        *range(0, len(data), 512),
        *np.random.default_rng(0).integers(len(data), size=20),
        9,
        len(data) - 1,
    }
    for end in ends:
        (tmp_path / "cut").write_bytes(data[:end])
        with pytest.raises(UserError, match=r"cut: .*(cut short|is empty)"):
            proposals_as_lists(tmp_path / "cut")


def test_no_changed_byte_changes_what_is_read(keep, tmp_path):
    path = keep(save_proposals, count=10)
    data, expected, refused = path.read_bytes(), proposals_as_lists(path), 0
    for position in np.random.default_rng(0).integers(len(data), size=150):
        changed = bytearray(data)
        changed[position] ^= 0x10
        path.write_bytes(changed)
        try:
            assert proposals_as_lists(path) == expected
        except UserError:
            refused += 1
    assert refused > 100  # the rest fall where HDF5 leaves bytes unused


def test_a_lost_member_is_refused(tmp_path):
    with (
        tarfile.open(as_stream(save_proposals, tmp_path / "whole.tar")) as whole,
        tarfile.open(tmp_path / "holed.tar", "w", format=tarfile.USTAR_FORMAT) as holed,
    ):
        for member in whole:
            if member.name != "000000001.h5":
                holed.addfile(member, whole.extractfile(member))
    with pytest.raises(UserError, match="cut short or damaged"):
        read_boxes(tmp_path / "holed.tar")


def test_two_tables_end_to_end_are_not_taken_for_the_first(keep):
    path = keep(save_proposals)
    path.write_bytes(2 * path.read_bytes())
    with pytest.raises(UserError, match="name each"):
        read_boxes(path)


def test_wrong_kinds_are_named_and_leave_no_output(tmp_path):
    write_boxes(read_boxes(save_proposals(tmp_path / "newer.h5")), tmp_path / "boxes.json")
    with h5py.File(tmp_path / "newer.h5", "r+") as newer, h5py.File(tmp_path / "other.h5", "w") as other:
        newer.attrs["version"] = 2
        other["x"] = [1]
    causes = {
        save_features(tmp_path / "features.h5"): "holds features, not proposals",
        as_stream(save_features, tmp_path / "features.tar"): "holds features, not proposals",
        tmp_path / "boxes.json": "holds no proposals",
        tmp_path / "newer.h5": "format version 2",
        tmp_path / "other.h5": "aptdet did not write",
        tmp_path / "absent.h5": "no such file",
        tmp_path: "is a folder",
    }
    for path, cause in causes.items():
        (line,) = aptdet("cluster", path, "-o", tmp_path / "out.h5", status=1).stderr.splitlines()
        assert f"{path}: " in line and cause in line
    assert not list(tmp_path.glob("*out.h5*"))


def test_a_locked_file_is_read(tmp_path):
    with save_proposals(tmp_path / "proposals.h5").open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            h5py.File(file.name, locking=True)
        assert len(read_boxes(tmp_path / "proposals.h5").images) == 76


def test_images_are_found_after_a_move_of_the_project_or_of_the_file(tmp_path):
    (tmp_path / "old/photos").mkdir(parents=True)
    (tmp_path / "old/photos/0001.jpg").touch()
    shutil.copy(save_proposals(tmp_path / "old/proposals.h5", root=tmp_path / "old/photos"), tmp_path)
    assert read_boxes(tmp_path / "proposals.h5").images.root == tmp_path / "old/photos"
    moved = (tmp_path / "old").rename(tmp_path / "new") / "proposals.h5"
    assert read_boxes(moved).images.root == proposals_as_lists(moved)[0].root == tmp_path / "new/photos"
    assert read_boxes(moved, tmp_path).images.root == tmp_path
