"""Time and peak memory of writing and reading COCO JSON, and `evaluate` against pycocotools.

python benchmarks/coco_json.py [BOXES]
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.box_files import read_boxes, write_boxes
from aptdet_cli.formats.boxes import Boxes, Classes, offsets_of
from aptdet_cli.formats.collecting import image_set


def generated(images: int, per_image: int, classes: int) -> Boxes:
    random, count = np.random.default_rng(0), images * per_image
    return Boxes(
        image_set(None, [f"{number:09}.jpg" for number in range(images)], sizes=[(640, 480)] * images),
        Classes(tuple(range(1, classes + 1)), tuple(map(str, range(classes)))),
        offsets_of([per_image] * images),
        random.uniform(5, 240, (count, 4)).round(2),
        random.integers(classes, size=count, dtype=np.int32),
        scores=random.random(count).round(4),
        origin={"command": "benchmark"},
    )


def convert(source: Path, output: Path) -> None:
    process = subprocess.Popen([sys.executable, "-m", "aptdet_cli", "convert", source, "-o", output])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6
    print(f"{source.suffix} to {output.suffix}: {seconds:.1f} CPU seconds, peak {peak:.2f} GB")


def compare_scoring(folder: Path) -> None:
    found = generated(500, 100, 80)
    truth = found.keep(np.arange(len(found)) % 14 == 0)
    moved = truth.xywh * np.random.default_rng(1).normal(1, 0.05, truth.xywh.shape)
    write_boxes(found, folder / "found.json")
    write_boxes(replace(truth, xywh=moved, scores=None), folder / "truth.json")
    start = time.process_time()
    ours = score_boxes(read_boxes(folder / "found.json"), read_boxes(folder / "truth.json"))
    middle = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = COCOeval(COCO(folder / "truth.json"), COCO(folder / "found.json"), "bbox")
        theirs.evaluate()
        theirs.accumulate()
        theirs.summarize()
    print(f"scoring: {middle - start:.2f} CPU seconds, pycocotools {time.process_time() - middle:.2f}")
    print(f"difference in AP: {abs(ours['AP'] - theirs.stats[0]):.1e}")


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 4_000_000
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_boxes(generated(count // 36, 36, 2048), folder / "boxes.h5")
        convert(folder / "boxes.h5", folder / "boxes.json")
        print(f"{count:,} boxes are {(folder / 'boxes.json').stat().st_size / 1e6:.0f} MB of JSON")
        convert(folder / "boxes.json", folder / "again.h5")
        compare_scoring(folder)


if __name__ == "__main__":
    main()
