"""The one check, before any command runs, that its output would not replace its input."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import is_regular_file, open_input
from aptdet_cli.files.output import is_stdout

OUTPUTS = ("output", "plot")
SHARED_FOLDERS = ("images_dir", "val_images", "cache")  # results may go beside the images
LABEL_FOLDER_READERS = ("convert", "subset", "evaluate")
OUR_MARKS = (b'"aptdet"', b",image_folder", b'{"file_name":"')  # of our COCO JSON, CSV and JSON lines
LABEL_SUFFIXES = (".txt", ".names", ".yaml", ".yml", ".xml")


def refuse_overwriting(ctx: click.Context) -> None:
    for name in OUTPUTS:
        output = ctx.params.get(name)
        if output is None or is_stdout(output) or not (output.is_file() or output.is_dir()):
            continue
        if what := _what_would_be_lost(ctx, output, is_picture=name == "plot"):
            raise UserError(f"{output}: is {what}, and would be overwritten; write to another name")


def _what_would_be_lost(ctx: click.Context, output: Path, is_picture: bool) -> str | None:
    """Images and runs are known by their kind, since a list or a boxes file can name them anywhere."""
    from aptdet_cli.files.drawn import drawn_in
    from aptdet_cli.files.frames import VIDEO_SUFFIXES
    from aptdet_cli.files.images import IMAGE_SUFFIXES
    from aptdet_cli.formats import runs

    inputs, target = list(_inputs(ctx)), output.resolve()
    if any(map(output.samefile, inputs)):
        return "this command's input"
    if output.is_dir():
        return None
    if sys.stdin and is_regular_file(sys.stdin.buffer) and os.path.samestat(os.fstat(0), output.stat()):
        return "this command's standard input"
    run_files = (runs.CARD, runs.RECIPE, runs.METRICS, runs.MODEL, runs.RESUME)
    if target.name in run_files and (target.parent / runs.CARD).exists():
        return "part of a run"
    is_drawing = is_picture or any(path.name in drawn_in(path.parent) for path in (output, target))
    if {output.suffix.lower(), target.suffix.lower()} & (IMAGE_SUFFIXES | VIDEO_SUFFIXES) and not is_drawing:
        return "an image or a video"
    if _is_label_file(target, inputs, ctx.command.name):
        return "one of the input's label files"
    return None


def _inputs(ctx: click.Context) -> Iterator[Path]:
    """The files and folders that the command line names. A recipe or weights may be a file or a name."""
    for param in ctx.command.params:
        given = ctx.params.get(param.name or "")
        may_be_file = isinstance(param.type, click.Path) or param.metavar in (
            "FILE",
            "NAME_OR_FILE",
            "RECIPE",
        )
        if given and may_be_file and param.name not in (*OUTPUTS, *SHARED_FOLDERS):
            paths = map(Path, given if isinstance(given, tuple) else [given])
            is_wanted = Path.exists if isinstance(param.type, click.Path) else Path.is_file
            yield from filter(is_wanted, paths)


def _is_label_file(target: Path, inputs: list[Path], command: str | None) -> bool:
    from aptdet_cli.formats.box_files import holds_boxes

    listed = {path.resolve().parent for path in inputs if path.suffix in (".yaml", ".yml")}
    folders = listed | {path.resolve() for path in inputs if path.is_dir()}
    if folders.isdisjoint(target.parents) or not target.stat().st_size:
        return False
    with open_input(target) as opened:
        is_earlier_result = command not in ("subset", "evaluate") and any(
            mark in opened.head for mark in OUR_MARKS
        )
        may_be_image_list = target.suffix == ".txt" and command not in LABEL_FOLDER_READERS and not listed
        if opened.is_table or is_earlier_result or may_be_image_list:
            return False
        return target.suffix.lower() in LABEL_SUFFIXES or holds_boxes(opened)
