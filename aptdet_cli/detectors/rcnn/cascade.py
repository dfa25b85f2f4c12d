"""Cascade Mask R-CNN (Cai and Vasconcelos, 2018): each box stage refines the boxes of the one before."""

from typing import ClassVar

from aptdet_cli.detectors.rcnn.model import MaskRcnn


class CascadeMaskRcnn(MaskRcnn):
    STAGES: ClassVar[dict[float, tuple[float, ...]]] = {
        0.5: (10, 10, 5, 5),
        0.6: (20, 20, 10, 10),
        0.7: (30, 30, 15, 15),
    }
