"""A folder for `AutoModelForObjectDetection` and `AutoImageProcessor`."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError

from aptdet_cli.detectors.detr.rf_detr import RfDetr
from aptdet_cli.detectors.factory import load_model
from aptdet_cli.errors import UserError
from aptdet_cli.exporting import describe, twins
from aptdet_cli.files.output import atomic_path
from aptdet_cli.formats.runs import Run


def export(run: Run, output: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    detector: Any = load_model(run)
    backbone, is_rf_detr = detector.backbone, isinstance(detector, RfDetr)
    config = copy.deepcopy(detector.net.config)
    config.id2label = dict(enumerate(run.classes.names))
    config.label2id = {name: label for label, name in config.id2label.items()}
    config.aptdet = describe(run, detector.pad_multiple)

    fitting = "a ViT without registers" if is_rf_detr else "a ResNet, a ConvNeXt or a ViT"
    unfit = UserError(
        f"{run.folder}: transformers cannot rebuild its backbone, {backbone.name}; "
        f"export that alone with --to timm, or train on {fitting}"
    )
    try:
        model = (_rf_detr if is_rf_detr else _deformable_detr)(detector, config).eval()
        agrees = _agrees(model, detector)
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:  # other keys, shapes or parts
        raise unfit from error
    if not agrees:
        raise unfit

    # RF-DETR's own processor shrinks without antialiasing, which our training never does.
    processor = transformers.DeformableDetrImageProcessor(
        size={"shortest_edge": config.aptdet["short_side"], "longest_edge": config.aptdet["long_side"]},
        resample=Image.Resampling.BICUBIC,
        image_mean=backbone.mean.flatten().tolist(),
        image_std=backbone.std.flatten().tolist(),
    )
    with atomic_path(output) as folder:
        try:
            model.save_pretrained(folder)
        except SafetensorError as error:
            raise UserError(f"{output}: {error}; free some space, or write elsewhere") from error
        processor.save_pretrained(folder)


def _deformable_detr(detector: Any, config: Any) -> Any:
    backbone, is_vit = detector.backbone, twins.is_plain_vit(detector.backbone)
    if is_vit:
        config.backbone_config = twins.vit_config(backbone, detector.layers, for_rf_detr=False)
    else:
        config.backbone_config = twins.cnn_config(backbone, detector.layers)
    # Tying makes all layers share their heads, which is how the model trains unless it refines boxes.
    config.tie_word_embeddings = not config.with_box_refine
    model = transformers.DeformableDetrForObjectDetection(config)
    twin = model.model.backbone.model
    twin.load_state_dict((twins.vit_weights if is_vit else twins.cnn_weights)(backbone, twin))
    model.model.load_state_dict(detector.net.state_dict(), strict=False)
    for layer in range(config.decoder_layers):
        head = layer % len(detector.class_embed)
        model.class_embed[layer].load_state_dict(detector.class_embed[head].state_dict())
        model.bbox_embed[layer].load_state_dict(detector.bbox_embed[head].state_dict())
    if config.with_box_refine:  # a copy: transformers 5.17 saves a shared module once, and then misses it
        model.model.decoder.bbox_embed = copy.deepcopy(model.bbox_embed)
    return model


def _rf_detr(detector: Any, config: Any) -> Any:
    config.backbone_config = twins.vit_config(detector.backbone, detector.layers, for_rf_detr=True)
    model = transformers.RfDetrForObjectDetection(config)
    twin = model.model.backbone.backbone
    twin.load_state_dict(twins.vit_weights(detector.backbone, twin))
    model.load_state_dict(detector.net.state_dict(), strict=False)
    return model


@torch.no_grad()
def _agrees(model: Any, detector: Any) -> bool:
    """Keys that fit do not prove the same network: transformers drops some activations and norms."""
    side = detector.pad_multiple * int(detector.options.queries**0.5 + 2)  # a cell for each query
    pixels = torch.rand(1, 3, side, side + detector.pad_multiple, generator=torch.Generator().manual_seed(0))
    maps = detector.backbone(pixels, detector.layers)
    logits, _ = detector.predictions(maps, pixels, torch.ones_like(pixels[:, 0], dtype=torch.bool))[-1]
    theirs = model(detector.backbone.normalise(pixels)).logits
    # The median, as two of RF-DETR's queries change places when their scores all but tie.
    return bool((theirs - logits).abs().median() < 1e-3)
