"""The first half of an R-CNN: the region proposal network, on torchvision's anchors and head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead, concat_box_prediction_layers

from aptdet_cli.detectors.box_ops import clip_or_drop, image_scales, take_rows
from aptdet_cli.detectors.interface import Batch
from aptdet_cli.detectors.padded import Noise, PaddedTargets, mean_of_images
from aptdet_cli.detectors.rcnn.matcher import BACKGROUND, IGNORED, label_anchors, match_rois, sample_balanced
from aptdet_cli.detectors.rcnn.ops import decode_deltas, encode_deltas, survives_nms

ANCHOR_SIZES = ((32,), (64,), (128,), (256,), (512,))
ANCHOR_RATIOS = (0.5, 1.0, 2.0)
SAMPLED_ANCHORS, POSITIVE_SHARE = 256, 0.5


class RegionProposals(nn.Module):
    """Differs from torchvision's in ignoring crowds, and in taking a mean over images, not over anchors."""

    def __init__(self, width: int, training_count: int, testing_count: int, nms_iou: float) -> None:
        super().__init__()
        self.anchor_generator = AnchorGenerator(ANCHOR_SIZES, (ANCHOR_RATIOS,) * len(ANCHOR_SIZES))
        self.head = RPNHead(width, len(ANCHOR_RATIOS))
        self.training_count, self.testing_count, self.nms_iou = training_count, testing_count, nms_iou

    def forward(self, maps: dict[str, Tensor], batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Proposals [B, n, 4], padded with zeros; and anchors [A, 4], logits [B, A] and deltas [B, A, 4]."""
        levels = list(maps.values())
        [anchors] = self.anchor_generator(ImageList(batch.pixels, batch.sizes[:1]), levels)
        level_logits, level_deltas = self.head(levels)
        logits, deltas = concat_box_prediction_layers(level_logits, level_deltas)
        logits, deltas = logits.float().view(-1, len(anchors)), deltas.float().view(-1, len(anchors), 4)
        boxes = clip_or_drop(decode_deltas(deltas.detach(), anchors), image_scales(batch), 0.001)
        counts = [level[0].numel() for level in level_logits]
        proposals = self._best(boxes.split(counts, 1), logits.detach().split(counts, 1))
        return proposals, (anchors, logits, deltas)

    def _best(self, level_boxes: list[Tensor], level_logits: list[Tensor]) -> Tensor:
        """The best of each level, then the best of what NMS leaves in all."""
        most = self.training_count if self.training else self.testing_count
        best = [logits.topk(min(most, logits.shape[1])) for logits in level_logits]
        groups = [take_rows(boxes, top.indices) for boxes, top in zip(level_boxes, best, strict=True)]
        boxes = torch.cat(groups, 1).where(survives_nms(groups, self.nms_iou)[..., None], 0)
        logits = torch.cat([top.values for top in best], 1).where(boxes.any(2), -torch.inf)
        return take_rows(boxes, logits.topk(min(most, logits.shape[1])).indices)


def proposal_losses(
    anchors: Tensor, logits: Tensor, deltas: Tensor, targets: PaddedTargets, noise: Noise
) -> dict[str, Tensor]:
    chosen, labels = sample_balanced(label_anchors(anchors, targets), SAMPLED_ANCHORS, POSITIVE_SHARE, noise)
    positive = labels > BACKGROUND
    truth = take_rows(targets.boxes, match_rois(anchors[chosen], targets, 0).rows)
    wanted = encode_deltas(truth, anchors[chosen]).where(positive[..., None], 0)
    errors = F.smooth_l1_loss(take_rows(deltas, chosen), wanted, beta=1 / 9, reduction="none").sum(2)
    surprise = F.binary_cross_entropy_with_logits(
        logits.gather(1, chosen), positive.float(), reduction="none"
    )
    counted = labels != IGNORED
    return {
        "objectness": mean_of_images(surprise, counted),
        "proposal_box": mean_of_images(errors * positive, counted),
    }
