"""The default detector: a light head that learns in minutes on a frozen backbone's stored maps.

Every point of a small pyramid says whether an object is centred there, and gives a first box. A
second look at the best boxes corrects their edges and names their class, and the edge finder fits
them to what they hold. Objectness is apart from class, so it survives a change of classes, and 2048
pseudo-classes cost almost nothing.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    grid_sample,
    interpolate,
    layer_norm,
)
from torchvision.ops import batched_nms, generalized_box_iou_loss, nms

from aptdet_cli.amp import frozen_precision
from aptdet_cli.backbones import Backbone
from aptdet_cli.detectors.interface import Batch, Detections, Detector
from aptdet_cli.detectors.lite.dense_head import PointPyramid, Points, assign_points, inside
from aptdet_cli.detectors.lite.edge_features import Scene
from aptdet_cli.detectors.lite.edge_head import EdgeFinder
from aptdet_cli.detectors.lite.ops import (
    cluster_nms,
    draw_rows,
    matrix_nms_decay,
    noise,
    paired_iou,
    shift,
    take_rows,
    vote,
)
from aptdet_cli.detectors.lite.options import LiteOptions

CANDIDATES = 800
FINALISTS = 300  # of the candidates, which go to the edge finder
SECOND_LOOKS = 40  # boxes an image in training
POINTS_PER_BOX = 6  # about so many points learn each box; a constant keeps the loss equal on any ranks
GRID = 7
JITTER = 0.1  # of a box's size. First boxes fit the training images too well to teach corrections
OVERLAP = 0.6  # the IoU from which two boxes of a class are one
OVERLAP_ACROSS = 0.9  # and across classes, where a part and its whole are both wanted


class Lite(Detector):
    def __init__(self, backbone: Backbone, num_classes: int, options: LiteOptions) -> None:
        super().__init__(backbone, num_classes, options)
        depth = len(backbone.strides)
        self.layers = sorted({layer % depth for layer in options.layers or backbone.usual_layers()})
        self.pad_multiple = backbone.strides[self.layers[-1]]
        channels = sum(backbone.channels[layer] for layer in self.layers)
        self.pyramid = PointPyramid(
            channels, options.width, backbone.strides[self.layers[0]], options.balanced
        )
        self.look = nn.Sequential(nn.Linear(self.pyramid.fine_width * GRID**2, 2 * options.width), nn.ReLU())
        self.correct = nn.Linear(2 * options.width, 4)
        self.classify = nn.Linear(channels + 2 * options.width, num_classes)
        self.edges = EdgeFinder(options.edge_width) if options.edge_width else None
        for layer in (self.correct, self.classify):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def class_layers(self) -> list[str]:
        return ["classify"]

    def storable_maps(self, pixels: Tensor) -> Tensor:
        with frozen_precision(pixels.device):
            return self._backbone_maps(pixels).half()

    def _backbone_maps(self, pixels: Tensor) -> Tensor:
        first, *rest = self.backbone(pixels, self.layers)
        return torch.cat([first, *(interpolate(other, first.shape[2:]) for other in rest)], dim=1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        maps = self._maps(batch)
        draws = torch.stack([noise(target.seed, maps.shape[1]) for target in batch.targets]).to(maps.device)
        kept = (draws > self.options.dropout) / (1 - self.options.dropout)  # [B, C]
        points, fine = self.pyramid(maps * kept[:, :, None, None], batch.pixels)
        parts = [self._image_losses(batch, image, points, maps, fine) for image in range(len(maps))]
        totals = torch.stack(parts).sum(dim=0) / batch.box_count
        losses = dict(zip(("objectness", "box", "corrected box", "class"), totals, strict=True))
        if self.edges:
            losses["edges"] = 0.25 * self.edges.loss(Scene.of(maps, batch.pixels), batch.targets)
        return losses

    def _image_losses(self, batch: Batch, image: int, points: Points, maps: Tensor, fine: Tensor) -> Tensor:
        target, logits = batch.targets[image], points.logits[image]
        positive, owner = assign_points(points, target.boxes)
        first, truth = points.boxes[image, positive], target.boxes[owner]
        sure = target.weights[owner]
        weight = sure / torch.bincount(owner, minlength=len(target.boxes))[owner]  # a box's points share it
        box_loss = (generalized_box_iou_loss(first, truth) * weight).sum()

        # Objectness learns the IoU that the point's box reaches, with easy points turned down.
        quality = torch.zeros_like(logits).index_put([positive], sure * paired_iou(first.detach(), truth))
        counted = (quality > 0) | ~inside(points.centres, target.crowds).any(dim=1)
        errors = binary_cross_entropy_with_logits(logits, quality, reduction="none")
        objectness_loss = (errors * (logits.sigmoid() - quality) ** 2 * counted).sum() / POINTS_PER_BOX

        some = draw_rows(weight, SECOND_LOOKS, target.seed)
        jitter = JITTER * (2 * noise(target.seed, len(some), 4).to(first) - 1)
        starts = shift(first[some].detach(), jitter)
        boxes, seen = self.refine_boxes(starts[None], fine[image, None])
        classes = self._name(starts[None], seen, maps[image, None])
        share = weight.sum() / SECOND_LOOKS
        corrected_loss = generalized_box_iou_loss(boxes[0], truth[some]).sum() * share
        class_loss = cross_entropy(classes[0], target.labels[owner[some]], reduction="sum") * share
        return torch.stack([2 * objectness_loss, 2 * box_loss, 2 * corrected_loss, 0.25 * class_loss])

    def detect(self, batch: Batch, limit: int, across_classes: bool) -> list[Detections]:
        maps, results = self._maps(batch), []
        with nullcontext() if maps.is_cuda else frozen_precision(maps.device):  # a GPU keeps the caller's
            candidates = self._candidates(maps, batch.pixels, limit)
        for boxes, scores in zip(*candidates, strict=True):
            if across_classes:
                labels, scores = scores.argmax(dim=1), scores.sum(dim=1)
                kept = nms(boxes, scores, OVERLAP_ACROSS)
                scores[kept] *= matrix_nms_decay(boxes[kept])
                kept = kept[scores[kept].argsort(descending=True, stable=True)[:limit]]
            else:
                scores, pairs = scores.flatten().topk(min(scores.numel(), 2 * max(CANDIDATES, limit)))
                boxes, labels = boxes[pairs // self.num_classes], pairs % self.num_classes
                kept = batched_nms(boxes, scores, labels, OVERLAP)[:limit]
            results.append(Detections(boxes[kept], scores[kept], labels[kept]))
        return results

    def candidates(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, classes] before NMS, for export."""
        return self._candidates(self._prepare(self._backbone_maps(pixels)), pixels, 0)

    def _candidates(self, maps: Tensor, pixels: Tensor, at_least: int) -> tuple[Tensor, Tensor]:
        points, fine = self.pyramid(maps, pixels)
        logits, best = points.logits.topk(torch.sym_min(max(CANDIDATES, at_least), points.logits.shape[1]))
        first = take_rows(points.boxes, best)
        if self.edges:
            best = cluster_nms(first, max(FINALISTS, 2 * at_least))
            first, logits = take_rows(first, best), logits.gather(1, best)
        boxes, seen = self.refine_boxes(first, fine)
        if self.edges:
            boxes, evidence = self.edges.fit(Scene.of(maps, pixels), boxes)
            logits = logits + evidence
        else:
            boxes = vote(boxes, logits)
        return boxes, logits.sigmoid()[..., None] * self._name(first, seen, maps).softmax(dim=2)

    def _maps(self, batch: Batch) -> Tensor:
        if self.backbone.training:
            return self._prepare(self._backbone_maps(batch.pixels))
        return self._prepare(self.storable_maps(batch.pixels) if batch.maps is None else batch.maps)

    def _prepare(self, maps: Tensor) -> Tensor:
        return _balance(maps.float()) if self.options.balanced else maps.float()

    def refine_boxes(self, boxes: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, n, 4] -> corrected boxes [B, n, 4], and what was seen in them [B, n, 2 * width]."""
        seen = self.look(_sample(fine, boxes / (self.pyramid.stride / 2)))
        return shift(boxes, 0.2 * self.correct(seen).float()), seen

    def _name(self, boxes: Tensor, seen: Tensor, maps: Tensor) -> Tensor:
        """[B, n, classes] logits."""
        content = _pool(maps, boxes / self.pyramid.stride)
        return self.classify(torch.cat([layer_norm(content, content.shape[2:]), seen], dim=2)).float()


def _balance(maps: Tensor) -> Tensor:
    """Channels at one scale. A few of a ViT's are twenty times the rest, and would drown them."""
    return maps * (maps.square().mean(dim=(2, 3), keepdim=True) + 0.1).rsqrt()


def _sample(fine: Tensor, boxes: Tensor) -> Tensor:
    """[B, n, C * GRID * GRID]: values on a grid over each box and a margin around it. Boxes are in cells."""
    steps = torch.linspace(-0.65, 0.65, GRID, device=boxes.device)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).view(-1, 2)
    low, high = boxes[:, :, None, :2], boxes[:, :, None, 2:]
    x, y = ((low + high) / 2 + grid * (high - low)).unbind(dim=3)
    places = torch.stack([x / fine.shape[3], y / fine.shape[2]], dim=3) * 2 - 1
    return grid_sample(fine.float(), places, align_corners=False).transpose(1, 2).flatten(2)


def _pool(maps: Tensor, boxes: Tensor) -> Tensor:
    """[B, n, C]: the mean of the maps under a bell on each box's middle. Boxes are in cells."""
    centre, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    bells = []
    for axis, cells in enumerate((maps.shape[3], maps.shape[2])):
        distance = torch.arange(cells, device=boxes.device) + 0.5 - centre[..., axis, None]
        bells.append((-((distance / (0.3 * size[..., axis, None]).clamp(min=0.5)) ** 2)).softmax(dim=2))
    return (bells[1][..., None] * bells[0][..., None, :]).flatten(2) @ maps.flatten(2).transpose(1, 2)
