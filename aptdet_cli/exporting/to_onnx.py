"""`lite` or `nano` as one ONNX file: an image of any size goes in, and its final boxes come out."""

import contextlib
import io
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from aptdet_cli.data.scale import Scale, scale_of
from aptdet_cli.detectors.factory import load_model
from aptdet_cli.errors import UserError
from aptdet_cli.exporting import describe
from aptdet_cli.formats.runs import Run, write_atomically
from aptdet_cli.inference.predictor import USUAL_BOXES

OPSET = 20
SCORE_TOLERANCE = 0.01
COMPARED_BOXES = 5
MOST_TILES = 4  # in one piece; attention grows with the square of the area

# `Scale.zoom` and `Picture.pixels`. Sizes that depend on values are easier said here than traced.
RESIZING = """
resizing (uint8[height, width, 3] image) => (float[1, 3, rows, columns] pixels, float[4] size) {{
    shape = Shape <end = 2> (image)
    sides = Cast <to = 11> (shape)
    short = ReduceMin (sides)
    long = ReduceMax (sides)
    short_side = Constant <value = double {{{short_side}}}> ()
    long_side = Constant <value = double {{{long_side}}}> ()
    fixed = Constant <value = double {{{fixed}}}> ()
    multiple = Constant <value = double {{{multiple}}}> ()
    by_short = Div (short_side, short)
    by_long = Div (long_side, long)
    fitted = Min (by_short, by_long)
    zoom = Max (fitted, fixed)
    zoomed = Mul (sides, zoom)
    fractions = Div (zoomed, multiple)
    cells = Round (fractions)
    rounded = Mul (cells, multiple)
    bounded = Max (rounded, multiple)
    target = Cast <to = 7> (bounded)
    zero = Constant <value_ints = [0]> ()
    planes = Transpose <perm = [2, 0, 1]> (image)
    batch = Unsqueeze (planes, zero)
    values = Cast <to = 1> (batch)
    front = Constant <value_ints = [1, 3]> ()
    sizes = Concat <axis = 0> (front, target)
    resized = Resize <mode = "cubic", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1>
        (values, "", "", sizes)
    levels = Round (resized)
    black = Constant <value_float = 0.0> ()
    white = Constant <value_float = 255.0> ()
    clipped = Clip (levels, black, white)
    pixels = Div (clipped, white)
    order = Constant <value_ints = [1, 0, 1, 0]> ()
    corners = Gather (shape, order)
    size = Cast <to = 1> (corners)
}}
"""

log = logging.getLogger(__name__)


class _Detections(nn.Module):
    def __init__(self, detector: Any, limit: int, across_classes: bool) -> None:
        super().__init__()
        self.detector, self.limit, self.across_classes = detector, limit, across_classes

    def forward(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[1, 3, H, W] from 0 to 1, and the original's [4] width, height, width and height."""
        boxes, scores = self.detector.candidates_in(pixels, self.limit, self.across_classes)
        rows, labels, scores = self.detector.suppress(boxes[0], scores[0], self.limit, self.across_classes)
        x, y = boxes[0, rows].view(-1, 2, 2).unbind(dim=2)
        shares = torch.stack([x / pixels.shape[3], y / pixels.shape[2]], dim=2).flatten(1)
        return shares.clamp(0, 1) * size, scores, labels


def export(run: Run, output: Path, max_boxes: int | None = None, scale: float | None = None) -> None:
    if not all(find_spec(package) for package in ("onnx", "onnxruntime", "onnxscript")):
        raise UserError(f"{output}: ONNX needs an extra; pip install 'aptdet[onnx]'")
    detector, sizing = load_model(run).requires_grad_(False), scale_of(run, scale)
    if not sizing.settings.scale and sizing.tile_count((4, 3)) > MOST_TILES:
        zoom = f"{sizing.zooms[0]:.2g}" if sizing.zooms else "FACTOR"
        raise UserError(f"{run.folder}: it works in tiles, which you must cut for ONNX; give --scale {zoom}")
    module = _Detections(detector, max_boxes or USUAL_BOXES, run.classes.clustering is not None).eval()
    multiple = detector.pad_multiple
    unfit = UserError(
        f"{run.folder}: its backbone, {detector.backbone.name}, does not translate to ONNX; "
        "train on a plain ViT or a CNN"
    )
    log.info("tracing the model, which takes about a minute")
    try:
        model = _with_resizing(_translate(module, multiple), sizing, multiple)
    except torch.onnx.OnnxExporterError as error:
        raise unfit from error
    model.metadata_props.add(key="aptdet", value=json.dumps(describe(run, multiple)))
    content = model.SerializeToString()
    log.info("checking it with onnxruntime")
    if not _agrees(model, module, sizing):
        raise unfit
    write_atomically(output, content)


def _translate(module: nn.Module, multiple: int) -> Any:
    for talker in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(talker).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            module,
            (torch.zeros(1, 3, 9 * multiple, 11 * multiple), torch.ones(4)),
            input_names=["pixels", "size"],
            output_names=["boxes", "scores", "labels"],
            dynamic_shapes=({2: "rows", 3: "columns"}, None),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _with_resizing(model: Any, scale: Scale, multiple: int) -> Any:
    import onnx

    settings, fitted = scale.settings, 0.0 if scale.settings.scale else scale.magnification
    sides = {"short_side": fitted * settings.short_side, "long_side": fitted * settings.long_side}
    text = RESIZING.format(**sides, fixed=settings.scale, multiple=float(multiple))
    resizing = onnx.compose.add_prefix_graph(onnx.parser.parse_graph(text), "resizing/", rename_inputs=False)
    links = [(f"resizing/{name}", name) for name in ("pixels", "size")]
    model.graph.CopyFrom(onnx.compose.merge_graphs(resizing, model.graph, links))
    return model


def _agrees(model: Any, module: nn.Module, scale: Scale) -> bool:
    """Whether onnxruntime gives our best scores, on noise of another shape than the one that was traced."""
    import onnxruntime

    side = max(2, round(224 / (scale.settings.scale or 1)))
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (12, 8, 3), np.uint8))
    picture = noise.resize((side, 3 * side // 2))
    # Both get the file's own pixels. Pillow's differ by a grey level, which on noise moves a CNN's scores.
    model.graph.output.add(name="resizing/pixels")
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    _, theirs, _, pixels = session.run(None, {"image": np.asarray(picture)})
    _, ours, _ = module(torch.from_numpy(pixels), torch.ones(4))
    return np.allclose(theirs[:COMPARED_BOXES], ours[:COMPARED_BOXES], atol=SCORE_TOLERANCE)
