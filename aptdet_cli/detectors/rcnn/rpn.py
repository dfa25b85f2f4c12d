"""The first half of an R-CNN: torchvision's region proposal network."""

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, RPNHead, concat_box_prediction_layers

from aptdet_cli.detectors.box_ops import in_crowd
from aptdet_cli.detectors.interface import Batch, Target

ANCHOR_SIZES = ((32,), (64,), (128,), (256,), (512,))
ANCHOR_RATIOS = (0.5, 1.0, 2.0)
SAMPLED_ANCHORS, POSITIVE_SHARE = 256, 0.5


class RegionProposals(RegionProposalNetwork):
    """Differs from its parent in ignoring crowds, and in taking a mean over images, not over anchors."""

    def __init__(self, width: int, training_count: int, testing_count: int, nms_iou: float) -> None:
        counts = {"training": training_count, "testing": testing_count}
        super().__init__(
            AnchorGenerator(ANCHOR_SIZES, (ANCHOR_RATIOS,) * len(ANCHOR_SIZES)),
            RPNHead(width, len(ANCHOR_RATIOS)),
            fg_iou_thresh=0.7,
            bg_iou_thresh=0.3,
            batch_size_per_image=SAMPLED_ANCHORS,
            positive_fraction=POSITIVE_SHARE,
            pre_nms_top_n=counts,
            post_nms_top_n=counts,
            nms_thresh=nms_iou,
        )

    def forward(self, maps: dict[str, Tensor], batch: Batch) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Each image's [n, 4] proposals, and the losses if the batch has targets."""
        levels = list(maps.values())
        anchors = self.anchor_generator(ImageList(batch.pixels, batch.sizes), levels)
        level_logits, level_deltas = self.head(levels)
        logits, deltas = concat_box_prediction_layers(level_logits, level_deltas)
        logits = logits.float().view(len(anchors), -1)  # [B, anchors]
        deltas = deltas.float().view(len(anchors), -1, 4)
        boxes = self.box_coder.decode(deltas.detach(), anchors).view_as(deltas)
        per_level = [level[0].numel() for level in level_logits]
        proposals, _ = self.filter_proposals(boxes, logits, batch.sizes, per_level)
        if not batch.targets:
            return proposals, {}
        images = zip(anchors, logits, deltas, batch.targets, strict=True)
        objectness, box = torch.stack([self._image_losses(*image) for image in images]).mean(0)
        return proposals, {"objectness": objectness, "proposal_box": box}

    def _image_losses(self, anchors: Tensor, logits: Tensor, deltas: Tensor, target: Target) -> Tensor:
        (labels,), (truth,) = self.assign_targets_to_anchors([anchors], [{"boxes": target.boxes}])
        labels[(labels == 0) & in_crowd(anchors, target.crowds)] = -1  # never sampled
        chosen = sample_balanced(labels, SAMPLED_ANCHORS, POSITIVE_SHARE, target.seed)
        if len(chosen) == 0:  # the image is all crowd
            return logits.new_zeros(2)
        wanted = self.box_coder.encode_single(truth[chosen], anchors[chosen])
        return torch.stack(self.compute_loss(logits[chosen], deltas[chosen], [labels[chosen]], [wanted]))


def sample_balanced(labels: Tensor, count: int, positive_share: float, seed: int) -> Tensor:
    """Up to `count` positions of positive labels and of zeros, whichever rank or batch the image is in."""
    generator = torch.Generator().manual_seed(seed)

    def draw(wanted: Tensor, most: int) -> Tensor:
        positions = wanted.nonzero()[:, 0]
        return positions[torch.randperm(len(positions), generator=generator)[:most]]

    positive = draw(labels > 0, int(count * positive_share))
    return torch.cat([positive, draw(labels == 0, count - len(positive))])
