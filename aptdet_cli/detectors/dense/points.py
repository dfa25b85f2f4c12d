"""A pyramid's points, and the boxes that they predict."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

BOX_STRIDES = 5.0  # the size of box that suits a level, in its strides
PRIOR_LOGIT = -4.0


@dataclass
class Points:
    centres: Tensor  # [P, 2] x y in pixels
    strides: Tensor  # [P]
    logits: Tensor  # [B, P] objectness
    boxes: Tensor  # [B, P, 4] x1 y1 x2 y2

    @classmethod
    def of(cls, outputs: list[Tensor], finest_stride: float) -> Self:
        """Each level's [B, 5, h, w]: a logit, and the logarithms of the distances to a box's sides."""
        places = [_places(output, finest_stride * 2.0**level) for level, output in enumerate(outputs)]
        centres, strides = torch.cat(places).split([2, 1], dim=1)
        flat = torch.cat([output.flatten(2) for output in outputs], dim=2).mT.float()  # [B, P, 5]
        reach = flat[..., 1:].clamp(-4, 4).exp() * strides * BOX_STRIDES / 2
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=2)
        return cls(centres, strides[:, 0], flat[..., 0], boxes)


def start_at_prior(predictor: nn.Conv2d) -> None:
    """So that the layer that gives those five numbers begins with few objects, each of its level's size."""
    assert predictor.bias is not None
    nn.init.normal_(predictor.weight, std=0.01)
    predictor.bias.data.copy_(torch.tensor([PRIOR_LOGIT, 0, 0, 0, 0]))


def _places(output: Tensor, stride: float) -> Tensor:
    """[h * w, 3]: x, y and stride of each cell."""
    rows, columns = (torch.arange(side, device=output.device) + 0.5 for side in output.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=2).flatten(0, 1) * stride
