"""`--method spectral` against scikit-learn's SpectralClustering, on the same maps, affinities and K.

    aptdet featurize TRUTH -o features.h5
    python benchmarks/spectral.py features.h5 TRUTH

Both sets of clusterings then go through our components and merging, and are scored at 100 boxes.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from sklearn.cluster import SpectralClustering
from torch import Tensor

from aptdet_cli.boxes import Boxes, offsets_of
from aptdet_cli.discovery import spectral
from aptdet_cli.discovery.embeddings import affinities
from aptdet_cli.discovery.proposer import batch_of
from aptdet_cli.evaluation.metrics import score_boxes
from aptdet_cli.formats.box_files import read_boxes
from aptdet_cli.formats.hdf5.features import ImageFeatures, read_features


def scikit_learn_cells(maps: Tensor, seed: int) -> Tensor:
    affinity = affinities(maps, spectral.TEMPERATURE)[0].double().numpy()
    affinity = (affinity + affinity.T) / 2
    models = (
        SpectralClustering(k, affinity="precomputed", random_state=seed) for k in spectral.CLUSTER_COUNTS
    )
    labels = np.stack([model.fit_predict(affinity) for model in models])
    return torch.from_numpy(labels).unflatten(1, maps.shape[1:3])[None]


def propose(
    image: ImageFeatures, cluster: Callable[[Tensor, int], Tensor]
) -> tuple[np.ndarray, float, float]:
    """[n, 5] x, y, width, height and score; the seconds of the clustering; and those of the whole method."""
    batch = batch_of([image], torch.device("cpu"))
    start = time.process_time()
    clusterings = [cluster(maps, 0) for maps in batch.maps]
    clustered = time.process_time()
    found = spectral.regions_of(batch, clusterings, 100)
    end = time.process_time()
    corners = found.boxes[0].numpy() * np.tile(np.divide(image.size, batch.pixels.shape[2:0:-1]), 2)
    rows = np.column_stack([corners[:, :2], corners[:, 2:] - corners[:, :2], found.scores[0]])
    return rows[rows[:, 4] > 0], clustered - start, end - start


def recall(found: tuple[np.ndarray, ...], truth: Boxes) -> float:
    rows = np.concatenate(found)
    boxes = Boxes(
        truth.images, truth.classes, offsets_of(list(map(len, found))), rows[:, :4], np.zeros(len(rows), int)
    )
    return 100 * score_boxes(replace(boxes, scores=rows[:, 4]), truth, class_agnostic=True)["AR100"]


@click.command(help=__doc__)
@click.argument("features", type=click.Path(exists=True, path_type=Path))
@click.argument("truth", type=click.Path(exists=True, path_type=Path))
@click.option("--count", default=50, help="Of images, from the first.")
@torch.inference_mode()
def main(features: Path, truth: Path, count: int) -> None:
    methods = {"aptdet": spectral.cluster_cells, "scikit-learn": scikit_learn_cells}
    with read_features(features) as (_, images):
        results = [[propose(image, m) for m in methods.values()] for image in itertools.islice(images, count)]
    boxes, times = read_boxes(truth).take_images(np.arange(len(results))), []
    click.echo(f"{'':14}{'clustering s':>14}{'whole s':>10}{'AR100':>8}")
    for name, column in zip(methods, zip(*results, strict=True), strict=True):
        found, *seconds = zip(*column, strict=True)
        times.append(np.mean(seconds, axis=1))
        click.echo(f"{name:14}{times[-1][0]:14.3f}{times[-1][1]:10.3f}{recall(found, boxes):8.1f}")
    click.echo("{:14}{:14.1f}{:10.1f}".format("ratio", *times[1] / times[0]))


if __name__ == "__main__":
    main()
