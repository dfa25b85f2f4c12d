"""CPU-seconds a photo for each of some runs or ONNX files, beside the first run's bare backbone.

Each takes the same photos in turn, from the file to the final boxes, so that a busy machine slows all alike.
"""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

from aptdet_cli import load_detector
from aptdet_cli.data.pictures import Picture
from aptdet_cli.formats.sources import find_images
from aptdet_cli.inference.predictor import whole_pixels


def onnx_detector(file: Path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda path: session.run(None, {"image": np.asarray(Image.open(path).convert("RGB"))})


@click.command(help=__doc__)
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("models", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--count", default=16, show_default=True, help="How many photos.")
@torch.no_grad()
def main(images: Path, models: tuple[Path, ...], count: int) -> None:
    torch.set_num_threads(1)
    detectors = {
        str(model): load_detector(model, "cpu") if model.is_dir() else onnx_detector(model)
        for model in models
    }
    first, photos, seconds = detectors[str(models[0])].predictor(), find_images(images), []
    for index in np.linspace(0, len(photos) - 1, count + 1).astype(int).tolist():
        path = photos.path(index)
        pixels = whole_pixels(Picture.open(path, "auto"), first.scale, first.detector.pad_multiple, False)
        calls = [partial(first.detector.storable_maps, pixels[None] / 255)]
        times = [time.process_time()]
        for call in calls + [partial(detector, path) for detector in detectors.values()]:
            call()
            times.append(time.process_time())
        seconds.append(np.diff(times))
    means = np.mean(seconds[1:], axis=0)  # the first photo warms them up
    for name, mean in zip(["backbone", *detectors], means, strict=True):
        click.echo(f"{mean:.3f} s  {mean / means[0]:.2f} of the backbone's  {means[1] / mean:.1f}x  {name}")


if __name__ == "__main__":
    main()
