from dataclasses import replace

import numpy as np
import pytest
from generated_tables import save_proposals

from aptdet_cli.boxes import Classes
from aptdet_cli.errors import UserError
from aptdet_cli.formats.box_files import join_boxes, read_boxes, write_boxes


@pytest.fixture
def two(tmp_path):
    return [read_boxes(save_proposals(tmp_path / "in.h5", 5, first=first)) for first in (1, 6)]


@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_shards_of_boxes_join_to_the_unsharded_bytes(tmp_path, suffix):
    def through_file(name, shard):
        write_boxes(read_boxes(save_proposals(tmp_path / "in.h5", 4, shard, first=15)), tmp_path / name)
        return name, read_boxes(tmp_path / name)

    parts = [through_file(f"{index}{suffix}", (index, 6)) for index in (3, 0, 5, 1, 4, 2)]
    write_boxes(join_boxes(parts), tmp_path / f"joined{suffix}")
    through_file(f"whole{suffix}", None)
    assert (tmp_path / f"joined{suffix}").read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()


def test_real_classes_are_matched_by_name(two):
    a = replace(two[0], classes=Classes((1, 2), ("cat", "dog")))
    b = replace(two[1], classes=Classes((1, 2), ("fox", "cat")), labels=np.arange(len(two[1])) % 2)
    joined = join_boxes([("a", a), ("b", b)])
    assert joined.classes == Classes((1, 2, 3), ("cat", "dog", "fox"))
    assert [joined.classes.names[label] for label in joined.labels] == ["cat"] * 15 + ["fox", "cat"] * 20
    assert joined.images.ids.tolist() == list(range(1, 11))


def test_columns_that_one_file_lacks_are_filled(two):
    bare = replace(two[1], scores=None, masks=None, crowd=np.ones(len(two[1]), bool))
    joined = join_boxes([("a", two[0]), ("b", bare)])
    assert joined.scores.tolist() == [*two[0].scores, *[1] * 40]
    assert joined.crowd.tolist() == [False] * 15 + [True] * 40
    assert (joined.masks.runs[14], joined.masks.runs[15]) == (two[0].masks.runs[14], b"")


@pytest.mark.parametrize("other", ["another", None])
def test_pseudo_classes_mix_with_no_others(two, other):
    a, b = (replace(x, classes=Classes((1,), ("p",), c)) for x, c in zip(two, ("one", other), strict=True))
    with pytest.raises(UserError, match=r"b: .* not from one clustering"):
        join_boxes([("a", a), ("b", b)])
