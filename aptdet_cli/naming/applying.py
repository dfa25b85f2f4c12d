"""The whole of `aptdet name`."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from aptdet_cli.boxes import Boxes
from aptdet_cli.errors import UserError
from aptdet_cli.files.provenance import LABELLED_IMAGES, MEASURED, PSEUDO_LABELS, made_from
from aptdet_cli.formats.locating import checked_images
from aptdet_cli.naming.labelling import label_boxes, objects_of
from aptdet_cli.naming.mixing import mix_with_labels
from aptdet_cli.naming.names_file import UNNAMED, read_names
from aptdet_cli.naming.spreading import decide_classes
from aptdet_cli.naming.survey import survey_classes
from aptdet_cli.naming.tiles import make_tiles

log = logging.getLogger(__name__)


def apply_names(boxes: Boxes, source: object, names_file: Path, labels: Boxes | None) -> Boxes:
    """Real labels, without scores. `labels` have their images located."""
    if labels is not None and labels.classes.clustering:
        raise UserError("--labels: holds pseudo-classes; give boxes with real classes")
    survey = survey_classes(boxes, source)
    names = read_names(names_file, boxes.classes)
    verdicts = decide_classes(names, make_tiles(survey), survey)
    spread = int(((verdicts >= 0) & (names.given == UNNAMED)).sum())
    log.info("%d pseudo-classes have a name, which spreads to %d more", (names.given >= 0).sum(), spread)
    named, telling = label_boxes(boxes, names, verdicts, survey.scale)
    origin, dropped = made_from(boxes.origin, "name", names=names.names), {"shard", *PSEUDO_LABELS}
    if labels is not None:
        named = mix_with_labels(replace(named, images=checked_images(boxes)), telling, labels)
        origin, dropped = origin | named.origin, {*dropped, *MEASURED}
    else:
        named, origin = named.take_images(np.flatnonzero(telling)), origin | {LABELLED_IMAGES: []}
    objects = objects_of(named)
    if not len(objects):
        raise UserError(
            f"{names_file}: its tiles have no sure boxes in {source}; name a gallery of that file"
        )
    counts = zip(named.classes.names, np.bincount(objects.labels, minlength=len(named.classes)), strict=True)
    log.info(
        "%d photos: %s, and %d ignored regions",
        *(
            len(named.images),
            ", ".join(f"{count} {name}" for name, count in counts),
            len(named) - len(objects),
        ),
    )
    return replace(named, scores=None, origin={key: origin[key] for key in origin if key not in dropped})
