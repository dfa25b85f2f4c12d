import importlib
from pathlib import Path

import click

from aptdet_cli.commands import options

# The detectors that each target can take. timm takes the backbone of any.
TARGETS = {
    "transformers": ("deformable-detr", "rf-detr"),
    "torchvision": ("mask-rcnn",),
    "onnx": ("lite", "nano"),
    "timm": (),
}


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--to", "target", type=click.Choice(list(TARGETS)), required=True, help="The tool to load it.")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    required=True,
    metavar="PATH",
    help="The file or folder to write, which appears only when complete.",
)
@click.option("--max-boxes", type=click.IntRange(1, 1600), metavar="N", help="For onnx. Default: 100.")
@click.option(
    "--scale",
    type=click.FloatRange(0, 8, min_open=True),
    metavar="FACTOR",
    help="For onnx: resize every image by FACTOR, as tiles need.",
)
@options.quiet
def export(run: Path, target: str, output: Path, **for_onnx: float | None) -> None:
    """Write RUN's weights for another tool, which then needs nothing of aptdet.

    transformers takes a deformable-detr or an rf-detr run. PATH is a new folder, for
    AutoModelForObjectDetection and AutoImageProcessor.

    torchvision takes a mask-rcnn run. PATH is a state dict, and the Python code that builds the model
    for it goes to standard output.

    onnx takes a run of lite, the default, or of nano, and needs the extra aptdet[onnx]. The model takes an
    image of any size and gives its final boxes. It is checked with onnxruntime before it is written.

    timm takes the backbone of any run. PATH ends in .safetensors, and `featurize --weights` reads it too.

    An exported detector carries its class names, their ids and its input size.

    \b
    Examples:
      aptdet export tuned --to onnx -o detector.onnx
      aptdet export detr-run --to transformers -o my-detr
      aptdet export rcnn-run --to torchvision -o rcnn.pth > load_rcnn.py
      aptdet export stage2 --to timm -o backbone.safetensors
    """
    from aptdet_cli.errors import UserError
    from aptdet_cli.files.output import check_output, is_plain_file, is_stdout
    from aptdet_cli.formats.runs import CARD, MODEL, RECIPE, open_finished_run

    given = {name: value for name, value in for_onnx.items() if value}
    if given and target != "onnx":
        raise click.UsageError("--max-boxes and --scale are for --to onnx")
    if is_stdout(output) or not (is_plain_file(output) or output.is_dir()):
        raise click.UsageError("-o needs the name of a file or folder, not a stream")
    if target == "timm" and output.suffix != ".safetensors":
        raise click.UsageError("timm reads a file by its suffix, so end -o in .safetensors")
    if output.name in (CARD, MODEL, RECIPE) and (output.parent / CARD).exists():
        raise UserError(f"{output}: this file is part of a run; choose another -o")
    if target == "transformers" and output.exists():
        if output.is_file() or any(output.iterdir()):
            raise UserError(f"{output}: already there; remove it, or give -o a new folder")
    else:
        check_output(output, binary_data=True)

    trained = open_finished_run(run)
    detector = trained.recipe["model"]["detector"]
    if target != "timm" and detector not in TARGETS[target]:
        others = [f"--to {name}" for name, detectors in TARGETS.items() if detector in detectors]
        raise UserError(
            f"{run}: this is a {detector} run, and the {target} export rebuilds only "
            f"{' and '.join(TARGETS[target])}; use {' or '.join([*others, '--to timm for its backbone'])}"
        )
    importlib.import_module(f"aptdet_cli.exporting.to_{target}").export(trained, output, **given)
