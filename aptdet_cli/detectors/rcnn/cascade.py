"""Cascade Mask R-CNN (Cai and Vasconcelos, 2018): each box stage refines the boxes of the one before."""

from typing import ClassVar

from aptdet_cli.detectors.rcnn.model import MaskRcnn


class CascadeMaskRcnn(MaskRcnn):
    STAGES: ClassVar[dict[float, tuple[float, float]]] = {0.5: (10, 5), 0.6: (20, 10), 0.7: (30, 15)}
