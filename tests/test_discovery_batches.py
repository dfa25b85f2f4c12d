"""Batches of mixed photos, and the rescoring of a whole set."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aptdet_cli.boxes import Boxes, Classes, ImageSet
from aptdet_cli.discovery import rescoring, workers
from aptdet_cli.discovery.encoder import common_shape
from aptdet_cli.formats.hdf5.records import Skipped
from aptdet_cli.formats.sources import find_images


def batched(items, shape_of, batch_size):
    """The results of doing nothing in batches, the batches, and the most items that were held at once."""
    batches, results, held = [], [], []

    def stream():
        for count, item in enumerate(items):
            held.append(count - len(results))
            yield item

    def note(batch):
        batches.append(batch)
        return batch

    with ThreadPoolExecutor(1) as pool:
        for result in workers.Workers(pool, 1).map_batches(note, stream(), shape_of, batch_size):
            results.append(result)
    return results, batches, max(held)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_batches_hold_one_shape_and_results_keep_their_order_in_bounded_memory(batch_size):
    shapes = np.random.default_rng(0).geometric(0.5, 1000)
    items = [Skipped(str(n), "broken") if n % 97 == 0 else (shape, n) for n, shape in enumerate(shapes)]
    results, batches, held = batched(items, lambda item: item[0], batch_size)
    assert results == items and held <= (workers.LONGEST_WAIT + 6) * batch_size
    assert all(len({shape for shape, _ in batch}) == 1 and len(batch) <= batch_size for batch in batches)


def test_coco_photos_fill_a_gpus_batches(real_data):
    sets = [find_images(real_data / name / "instances.json", None) for name in ("coco-train", "coco-val")]
    sizes = np.random.default_rng(0).choice(np.concatenate([images.sizes for images in sets]), 5000)
    shapes = [common_shape(tuple(size), 448, 14) for size in sizes.tolist()]
    assert len(shapes) / len(batched(shapes, lambda shape: shape, 32)[1]) >= 24


def test_things_of_one_size_rise_above_patches_of_any_size(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    sides = np.where(labels, np.exp(rng.uniform(2, 6, 400)), rng.uniform(18, 22, 400))
    images = ImageSet(None, np.array(list("abcd")), np.arange(4), np.full((4, 2), 500))
    xywh = np.column_stack([np.zeros((400, 2)), sides, sides])
    classes = Classes((1, 2, 3), ("thing", "road", "empty"))
    boxes = Boxes(images, classes, np.arange(5) * 100, xywh, labels, scores=np.full(400, 0.5))
    scores = rescoring.rescore(boxes)
    assert 0 < scores[1::2].max() < scores[::2].min() <= scores.max() <= 1
    monkeypatch.setattr(rescoring, "STEP", 7)
    assert rescoring.rescore(boxes) == pytest.approx(scores)
