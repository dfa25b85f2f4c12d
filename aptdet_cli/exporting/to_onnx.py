"""The default detector as one ONNX file, for any batch and image size. NMS is left to the caller."""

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
from torch import Tensor, nn

from aptdet_cli.detectors.factory import load_detector
from aptdet_cli.errors import UserError
from aptdet_cli.exporting import describe
from aptdet_cli.formats.runs import Run, write_file

SCORE_TOLERANCE = 0.002


class _Candidates(nn.Module):
    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.detector.candidates(pixels)


def export(run: Run, output: Path) -> None:
    if not all(find_spec(package) for package in ("onnx", "onnxruntime", "onnxscript")):
        raise UserError(f"{output}: ONNX needs an extra; pip install 'aptdet[onnx]'")
    detector = load_detector(run).requires_grad_(False)
    module, multiple = _Candidates(detector).eval(), detector.pad_multiple
    unfit = UserError(
        f"{run.folder}: its backbone, {detector.backbone.name}, does not translate to ONNX; "
        "train on a plain ViT or a CNN"
    )
    try:
        model = _translate(module, multiple)
    except torch.onnx.OnnxExporterError as error:
        raise unfit from error
    model.metadata_props.add(key="aptdet", value=json.dumps(describe(run, multiple)))
    content = model.SerializeToString()
    if not _agrees(content, module, multiple):
        raise unfit
    write_file(output, content)


def _translate(module: nn.Module, multiple: int) -> Any:
    for talker in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(talker).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            module,
            (torch.zeros(2, 3, 9 * multiple, 11 * multiple),),
            input_names=["pixels"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _agrees(content: bytes, module: nn.Module, multiple: int) -> bool:
    """Whether onnxruntime gives our scores, at another size than the one that was traced."""
    import onnxruntime

    pixels = torch.rand(1, 3, 14 * multiple, 6 * multiple, generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    _, theirs = session.run(None, {"pixels": pixels.numpy()})
    _, ours = module(pixels)
    got, wanted = np.sort(theirs.sum(2)), np.sort(ours.sum(2))  # near ties change places
    return theirs.shape == ours.shape and np.allclose(got, wanted, atol=SCORE_TOLERANCE)
