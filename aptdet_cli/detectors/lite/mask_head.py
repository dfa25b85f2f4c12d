"""A class-agnostic mask in each box, as in Mask R-CNN.

It sees only cues, which no other layer changes. So fine-tuning on boxes alone leaves its skill as it is.
"""

import torch
from torch import Tensor, nn

from aptdet_cli.detectors.lite.edge_features import CUES, Scene, cues_around
from aptdet_cli.detectors.lite.edge_head import outline_layers

MASK_SIDE = 20
MARGIN = 2  # cells around the box


class MaskHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.outline = outline_layers(CUES + 1, width)
        self.predict = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, scene: Scene, boxes: Tensor) -> Tensor:
        """Boxes [B, n, 4] in pixels -> [B, n, MASK_SIDE, MASK_SIDE] logits."""
        lines = (torch.arange(-MARGIN, MASK_SIDE + MARGIN, device=boxes.device) + 0.5) / MASK_SIDE - 0.5
        cues = cues_around(scene, boxes, lines).flatten(0, 1)
        radius = (lines.square() + lines[:, None].square()).sqrt()  # few objects fill their box's corners
        seen = torch.cat([cues, (4 * radius - 2)[..., None].expand_as(cues[..., :1])], dim=3)
        logits = self.predict(self.outline(seen.permute(0, 3, 1, 2)))[:, 0, MARGIN:-MARGIN, MARGIN:-MARGIN]
        return logits.float().unflatten(0, boxes.shape[:2])
