"""ViDT+ (Song et al., 2022): a Swin with [DET] tokens, a deformable decoder, and heads on every layer."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from aptdet_cli.backbones import (
    Backbone,
    swin_nano,  # noqa: F401
)
from aptdet_cli.detectors.box_ops import best_detections, crop_masks, has_mask
from aptdet_cli.detectors.detr.matcher import hungarian_match, set_losses
from aptdet_cli.detectors.interface import Batch, Detections, Detector, Target
from aptdet_cli.detectors.option_checks import check_group_width, check_positive, check_share
from aptdet_cli.detectors.vidt.body import Body
from aptdet_cli.detectors.vidt.masks import COEFFICIENTS, MASK_SIDE, PRIOR_LOGIT, MaskCoder, TokenLabeller
from aptdet_cli.detectors.vidt.neck import Decoder, PyramidFusion, three_layers

IOU_WEIGHT, MASK_WEIGHT, TOKEN_WEIGHT = 2.0, 3.0, 2.0


class Vidt(Detector):
    @dataclass(frozen=True)
    class Options:
        tokens: int = 300  # [DET] tokens, each of which can find one object
        width: int = 256  # of the neck and the heads
        decoder_layers: int = 6
        dropout: float = 0.1  # in the decoder
        drop_path: float = 0.2  # of the Swin's last block; ViDT+ nano has 0

        def __post_init__(self) -> None:
            check_positive(self, "tokens", "decoder_layers")
            check_share(self, "dropout", "drop_path")
            check_group_width(self.width)

    pad_multiple = 64  # the coarsest stride, so that every map spans the same pixels
    learns_masks = True

    def __init__(self, backbone: Backbone, num_classes: int, options: Options) -> None:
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
        terms = defaultdict(list)
        for image, (target, size) in enumerate(zip(batch.targets, batch.sizes, strict=True)):
            rows = torch.arange(len(target.boxes), device=target.boxes.device)
            codes = self.mask_coder.encode(crop_masks(target.masks, rows, target.boxes, MASK_SIDE))
            masked = has_mask(target.masks, rows)
            for depth, (queries, boxes) in enumerate(sets):
                found = self._set_losses(
                    depth, queries[image], boxes[image], target, scales[image], codes, masked
                )
                for name, loss in found.items():
                    terms[name].append(loss)
            image_maps = [level[image] for level in maps]
            focal, dice = TOKEN_WEIGHT * self.token_labeller(image_maps, target, size, batch.pixels.shape[2])
            terms["token_focal"].append(focal)
            terms["token_dice"].append(dice)
        return {name: torch.stack(parts).sum() / batch.box_count for name, parts in terms.items()}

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
        sizes = batch.pixels.new_tensor(batch.sizes).flip(1)
        filled = sizes / batch.pixels.new_tensor(batch.pixels.shape[-2:]).flip(0)
        maps, tokens = self.body(self.backbone, batch.pixels, filled)
        maps = self.fusion(maps)
        scales = sizes.repeat(1, 2)
        sets = [
            (queries, box_convert(boxes, "cxcywh", "xyxy") * scales[:, None])
            for queries, boxes in self.decoder(tokens, self.body.positions, maps, filled)
        ]
        return maps, sets, scales

    def _set_losses(
        self,
        depth: int,
        queries: Tensor,
        boxes: Tensor,
        target: Target,
        scale: Tensor,
        codes: Tensor,
        masked: Tensor,
    ) -> dict[str, Tensor]:
        """One image's sums for one set of predictions. Only the `masked` rows of `codes` are real."""
        logits = self.classifiers[depth](queries).float()
        chosen, rows = hungarian_match(logits, boxes, target, scale)
        ious = box_iou(boxes[chosen], target.boxes[rows]).diagonal()
        iou_logits = self.iou_heads[depth](queries[chosen])[:, 0].float()
        mask_errors = (self.mask_head(queries[chosen]) - codes[rows]).abs().mean(1)
        return set_losses(logits, boxes, target, scale, chosen, rows) | {
            "iou": IOU_WEIGHT * F.binary_cross_entropy_with_logits(iou_logits, ious, reduction="sum"),
            "mask": MASK_WEIGHT * (mask_errors * masked[rows]).sum(),
        }
