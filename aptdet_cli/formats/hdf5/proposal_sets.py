"""The proposals of one or many inputs as one set: boxes in memory, and the far larger descriptors on disk."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.boxes.joining import join_boxes
from aptdet_cli.boxes.ranking import among_best
from aptdet_cli.boxes.shards import first_difference, shard_order
from aptdet_cli.errors import UserError
from aptdet_cli.files.inputs import SCRATCH_REMEDY, open_input
from aptdet_cli.files.output import explain_full_disk
from aptdet_cli.files.provenance import history
from aptdet_cli.formats.hdf5.box_columns import boxes_in
from aptdet_cli.formats.hdf5.file import join_blocks
from aptdet_cli.formats.hdf5.tables import open_table


@dataclass(frozen=True)
class _Part:
    name: str
    descriptors: Callable[[], Iterator[np.ndarray]]  # each call reads them again, as [n, D] pieces
    kept: np.ndarray | None = None  # [B] bool: the rows that `max_boxes` leaves


@dataclass(frozen=True)
class ProposalSet:
    boxes: Boxes
    max_boxes: int | None
    parts: list[_Part]

    @property
    def name(self) -> str:
        return self.parts[0].name + (f" and {len(self.parts) - 1} more" if self.parts[1:] else "")

    def descriptors(self) -> Iterator[np.ndarray]:
        """One pass over the descriptors of `boxes`, as [n, D] pieces that are never empty."""
        width = None
        for part in self.parts:
            start = 0
            for piece in part.descriptors():
                rows = piece if part.kept is None else piece[part.kept[start : start + len(piece)]]
                start += len(piece)
                if not len(rows):
                    continue
                width = width or rows.shape[1]
                if rows.shape[1] != width:
                    raise UserError(f"{part.name}: its descriptors differ in width; use one encoder for all")
                if not _all_finite(rows):
                    raise UserError(f"{part.name}: has descriptors that are not finite; check the encoder")
                yield rows


@contextmanager
def open_proposal_set(
    sources: Sequence[Path | None], images_dir: Path | None, max_boxes: int | None
) -> Iterator[ProposalSet]:
    """All shards of one job in any order, or separate files of one encoder."""
    with ExitStack() as cleanup:
        yield _join([_load(source, images_dir, max_boxes, cleanup) for source in sources], max_boxes)


def _join(loaded: list[tuple[_Part, Boxes]], max_boxes: int | None) -> ProposalSet:
    named = [(part.name, boxes) for part, boxes in loaded]
    order = shard_order(named) or range(len(loaded))
    for name, boxes in named[1:]:
        if difference := first_difference(_encoder_of(boxes), _encoder_of(named[0][1])):
            raise UserError(
                f"{name}: differs from {named[0][0]} in its {difference}; featurize all images alike"
            )
    return ProposalSet(join_boxes(named), max_boxes, [loaded[position][0] for position in order])


def _encoder_of(boxes: Boxes) -> dict[str, Any]:
    """The settings of `featurize`, which give descriptors their meaning."""
    return history(boxes.origin)[-1].get("settings", {})


def _all_finite(halves: np.ndarray) -> bool:
    """By the exponent's bits, since numpy is several times slower on float16 values."""
    return bool((halves.astype(np.float16, copy=False).view(np.uint16) & 0x7C00).max() < 0x7C00)


def _load(
    source: Path | None, images_dir: Path | None, max_boxes: int | None, cleanup: ExitStack
) -> tuple[_Part, Boxes]:
    def from_source() -> Iterator[np.ndarray]:  # opened afresh: shards may outnumber the open files allowed
        with open_input(source) as opened, open_table(opened, "proposals") as table:
            yield from table.reader.pieces("descriptors")

    def from_scratch() -> Iterator[np.ndarray]:
        scratch.seek(0)
        return (np.frombuffer(scratch.read(2 * n * d), np.float16).reshape(n, d) for n, d in shapes)

    with open_input(source) as opened, open_table(opened, "proposals") as table:
        if opened.path is not None:
            part, columns = _Part(opened.name, from_source), table.reader.columns(("descriptors",))
        else:  # a pipe can be read only once, and the descriptors are needed twice
            blocks, shapes = [], []
            with explain_full_disk(tempfile.gettempdir(), SCRATCH_REMEDY), ExitStack() as unless_copied:
                scratch = unless_copied.enter_context(tempfile.TemporaryFile())
                for block in table.reader.blocks():
                    if "descriptors" in block:
                        shapes.append(block["descriptors"].shape)
                        scratch.write(block.pop("descriptors").tobytes())
                    blocks.append(block)
                scratch.flush()
                cleanup.push(unless_copied.pop_all())
            part, columns = _Part(opened.name, from_scratch), join_blocks(blocks)
        boxes = boxes_in(table.header, columns, opened.path, images_dir)
    if max_boxes is None:
        return part, boxes
    kept = among_best(boxes, max_boxes)
    return replace(part, kept=kept), boxes.keep(kept)
