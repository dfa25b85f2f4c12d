"""ViDT+ (Song et al., 2022): a Swin with [DET] tokens, a deformable decoder, and heads on every layer."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from aptdet_cli.backbones import (
    Backbone,
    swin_nano,  # noqa: F401
)
from aptdet_cli.detectors.box_ops import best_detections, crop_masks, image_scales
from aptdet_cli.detectors.detr.losses import box_losses, focal_class_loss, matched_ious
from aptdet_cli.detectors.detr.matcher import hungarian_match
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.options import VidtOptions
from aptdet_cli.detectors.padded import PaddedTargets
from aptdet_cli.detectors.vidt.body import Body
from aptdet_cli.detectors.vidt.masks import COEFFICIENTS, MASK_SIDE, PRIOR_LOGIT, MaskCoder, TokenLabeller
from aptdet_cli.detectors.vidt.neck import Decoder, PyramidFusion, three_layers

IOU_WEIGHT, MASK_WEIGHT, TOKEN_WEIGHT = 2.0, 3.0, 2.0


class Vidt(Detector):
    pad_multiple = 64  # the coarsest stride, so that every map spans the same pixels
    learns_masks = True

    def __init__(self, backbone: Backbone, num_classes: int, options: VidtOptions) -> None:
        super().__init__(backbone, num_classes, options)
        width, sets = options.width, range(options.decoder_layers + 1)
        self.body = Body(backbone, options.tokens, width, options.drop_path)
        self.fusion = PyramidFusion(self.body.channels, width)
        self.decoder = Decoder(backbone.channels[-1], width, options.decoder_layers, options.dropout)
        classifiers = [nn.Linear(width, num_classes) for _ in sets]
        self.classifiers = nn.ModuleList(classifiers)
        for classifier in classifiers:
            nn.init.constant_(classifier.bias, PRIOR_LOGIT)
        self.iou_heads = nn.ModuleList(three_layers(width, 1) for _ in sets)
        self.mask_head = three_layers(width, COEFFICIENTS)
        self.mask_coder = MaskCoder()
        self.token_labeller = TokenLabeller(width, num_classes)

    def class_layers(self) -> list[str]:
        return ["classifiers", "token_labeller.classifier"]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        maps, sets, scales = self._predict(batch)
        queries, boxes = (torch.stack(parts) for parts in zip(*sets, strict=True))  # [S, B, tokens, ...]
        logits, iou_logits = (
            torch.stack([head(one) for head, one in zip(heads, queries, strict=True)]).float()
            for heads in (self.classifiers, self.iou_heads)
        )
        matches = hungarian_match(logits, boxes, batch.targets, scales)
        iou_loss = F.binary_cross_entropy_with_logits(
            iou_logits[matches.queries][:, 0], matched_ious(boxes, matches), reduction="sum"
        )
        targets = PaddedTargets.of(batch.targets)
        codes, masked = self._codes(targets)[matches.rows], targets.have_masks()[matches.rows]
        mask_errors = (self.mask_head(queries[matches.queries]) - codes).abs().mean(1)
        focal, dice = TOKEN_WEIGHT * self.token_labeller(maps, targets, batch)
        sums = {"class": focal_class_loss(logits, boxes, batch.targets, matches)}
        sums |= box_losses(boxes, scales, matches)
        sums |= {"iou": IOU_WEIGHT * iou_loss, "mask": MASK_WEIGHT * (mask_errors * masked).sum()}
        sums |= {"token_focal": focal, "token_dice": dice}
        return {name: loss / batch.box_count for name, loss in sums.items()}

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        _, sets, _ = self._predict(batch)
        found = []
        for queries, boxes, size in zip(*sets[-1], batch.sizes, strict=True):
            scores = self.classifiers[-1](queries).float().sigmoid()
            best, rows = best_detections(boxes, scores, size, limit, across_classes, nms_iou=None)
            found.append(replace(best, masks=self.mask_coder.decode(self.mask_head(queries[rows]).float())))
        return found

    def _predict(self, batch: Batch) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]], Tensor]:
        """The fused maps, each set's queries and boxes (x1 y1 x2 y2), and each image's w h w h."""
        scales = image_scales(batch)
        filled = torch.stack([scales[:, 0] / batch.pixels.shape[3], scales[:, 1] / batch.pixels.shape[2]], 1)
        maps, tokens = self.body(self.backbone, batch.pixels, filled)
        maps = self.fusion(maps)
        sets = [
            (queries, box_convert(boxes, "cxcywh", "xyxy") * scales[:, None])
            for queries, boxes in self.decoder(tokens, self.body.positions, maps, filled)
        ]
        return maps, sets, scales

    def _codes(self, targets: PaddedTargets) -> Tensor:
        """Each box's mask code, [B, n, coefficients]."""
        boxes = targets.boxes.flatten(0, 1)
        crops = crop_masks(targets.masks.flatten(0, 1), boxes, boxes, (MASK_SIDE, MASK_SIDE))
        return self.mask_coder.encode(crops.float()).unflatten(0, targets.labels.shape)
