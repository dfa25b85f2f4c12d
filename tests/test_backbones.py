"""Backbones by name, and weight files laid out as their authors publish them."""

import argparse
import http.server
import re
import sys
import threading
import types

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize

from aptdet_cli import backbones
from aptdet_cli.backbones import backbone_name_in, load_backbone
from aptdet_cli.errors import UserError

SWIN = "swin_nano_patch4_window7_224"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randomised(net):
    """No weight or statistic keeps a value that a fresh network would have too."""
    torch.manual_seed(0)
    for value in net.state_dict().values():
        if value.is_floating_point():
            value.add_(0.01 * torch.rand_like(value))
    return net.eval()


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def ours_and_input(name, file, side=64):
    """Our last map, and its input as the authors would normalise it."""
    pixels = torch.rand(1, 3, side, side)
    backbone = load_backbone(name, str(file)).eval()
    assert backbone.pretraining == "from a file"
    [last] = backbone(pixels, [len(backbone.strides) - 1])
    return last, normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture(scope="module")
def resnet():
    net = torchvision.models.resnet18()
    net.fc = torch.nn.Identity()
    return randomised(net)


def swav(weights):
    heads = {"projection_head.0.weight": torch.ones(8, 512), "prototypes.weight": torch.ones(3, 8)}
    return prefixed("module.", weights | heads)


def dino_full(weights):
    head = {"module.head.mlp.0.weight": torch.ones(8, 512)}
    return {
        "student": prefixed("module.backbone.", {key: value * 0 for key, value in weights.items()}) | head,
        "teacher": prefixed("module.backbone.", weights) | head,
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]},
        "args": argparse.Namespace(arch="resnet18"),
    }


@pytest.mark.parametrize(("layout", "zipped"), [(swav, False), (dict, True), (dino_full, True)])
def test_swav_and_dino_resnets_give_torchvisions_outputs(tmp_path, resnet, layout, zipped):
    torch.save(layout(resnet.state_dict()), tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    last, pixels = ours_and_input("resnet18", tmp_path / "w.pth.tar")
    torch.testing.assert_close(last.mean((2, 3)), resnet(pixels))
    assert backbone_name_in(tmp_path / "w.pth.tar") is None


def test_a_vit_from_safetensors_is_normalised_as_dino_is(tmp_path):
    source = randomised(timm.create_model("test_vit"))
    save_file(source.state_dict(), tmp_path / "any.name")
    last, pixels = ours_and_input("test_vit", tmp_path / "any.name", 160)
    torch.testing.assert_close(last.flatten(2).mT, source.forward_features(pixels)[:, 1:])


def test_moby_loads_without_its_config_class(tmp_path, monkeypatch):
    class CfgNode(dict):
        __module__, __qualname__ = "yacs.config", "CfgNode"

    config = CfgNode(MODEL=CfgNode(TYPE="moby"))
    config.__dict__.update(__immutable__=True, __deprecated_keys__=set())
    monkeypatch.setitem(sys.modules, "yacs", types.ModuleType("yacs"))
    monkeypatch.setitem(sys.modules, "yacs.config", types.SimpleNamespace(CfgNode=CfgNode))
    source = randomised(timm.create_model(SWIN, num_classes=0))
    original = {
        re.sub(r"(\d)(?=\.downsample)", lambda stage: str(int(stage[1]) - 1), key): value
        for key, value in (source.state_dict() | dict(source.named_buffers())).items()
    }
    others = {"encoder_k.norm.weight": torch.zeros(384), "queue1": torch.ones(4, 4)}
    torch.save({"model": prefixed("encoder.", original) | others, "config": config}, tmp_path / "moby.pth")

    monkeypatch.setattr(CfgNode, "__new__", lambda *_: pytest.fail("the config was built"))
    last, pixels = ours_and_input(SWIN, tmp_path / "moby.pth", 224)
    torch.testing.assert_close(last.permute(0, 2, 3, 1), source.forward_features(pixels))


def test_a_pickled_call_is_refused_and_not_made(tmp_path):
    class Call:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"model": Call()}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="would have to be run"):
        load_backbone("test_resnet", str(tmp_path / "w.pth"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda weights: weights.pop("bn1.running_var"), r"1 missing \(bn1.running_var\)"),
        (lambda weights: weights.update({"layer1.9.bn1.bias": torch.ones(1)}), r"1 unexpected \(layer1.9"),
        (lambda weights: weights.update({"bn1.bias": torch.ones(1)}), r"another shape \(bn1.bias \[1\]"),
        (lambda weights: weights.clear(), r"missing \(conv1"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, change, words):
    weights = timm.create_model("test_resnet").state_dict()
    change(weights)
    torch.save(weights, tmp_path / "w.pth")
    with pytest.raises(UserError, match=words):
        load_backbone("test_resnet", str(tmp_path / "w.pth"))


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("length", [0, 20, 3000])
def test_a_cut_file_is_refused(tmp_path, save, length):
    save({"weight": torch.ones(1000)}, tmp_path / "w")
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:length])
    with pytest.raises(UserError, match="not a whole"):
        load_backbone("test_resnet", str(tmp_path / "w"))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", SWIN])
def test_maps_are_channels_first_at_any_size(name):
    backbone = load_backbone(name, "none").eval()
    maps = backbone(torch.rand(1, 3, 50, 75), list(range(len(backbone.strides))))
    wanted = zip(backbone.channels, backbone.strides, strict=True)
    assert [one.shape for one in maps] == [(1, count, -(-50 // s), -(-75 // s)) for count, s in wanted]
    assert backbone.pretraining == "none"


@pytest.mark.parametrize(
    ("name", "weights", "words"),
    [
        ("resnet19", "none", "no such model"),
        ("resnet18.dino", "hub", "no such tag; use resnet18.a1_in1k"),
        ("mixer_s32_224", "none", "no feature maps"),
        (SWIN, "hub", "the hub has no weights"),
        ("resnet18", "nowhere.pth", "no such weights file"),
    ],
)
def test_what_cannot_be_built_is_refused(name, weights, words):
    with pytest.raises(UserError, match=words):
        load_backbone(name, weights)


@pytest.mark.parametrize(
    ("name", "pretraining"),
    [
        ("convnextv2_atto.fcmae", "self-supervised"),
        ("convnextv2_atto.fcmae_ft_in1k", "trained on labels"),
        ("resnet18.fb_ssl_yfcc100m_ft_in1k", "trained on labels"),
        ("vit_small_patch16_224", "trained on labels"),
    ],
)
def test_only_known_tags_are_called_self_supervised(monkeypatch, name, pretraining):
    monkeypatch.setattr(backbones, "_download", lambda *_: "unused")
    monkeypatch.setattr(backbones, "_build", lambda *_, **__: timm.create_model("test_vit"))
    assert load_backbone(name, "hub").pretraining == pretraining


def test_a_failing_hub_is_asked_once_and_explained_in_one_line(tmp_path, monkeypatch, capfd):
    requests = []

    class Unavailable(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_response_only(503)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", lambda *_: f"http://127.0.0.1:{server.server_port}/w"
        )
        try:
            with pytest.raises(UserError, match="cannot download") as failure:
                load_backbone("resnet18.a1_in1k", "hub")
        finally:
            server.shutdown()
    assert len(requests) == 1 and "\n" not in str(failure.value)
    assert capfd.readouterr().err == ""
