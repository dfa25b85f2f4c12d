"""Load each export in a folder as its own tool does, and save its outputs. test_export.py runs this."""

import json
import sys
from pathlib import Path

sys.modules["aptdet_cli"] = None  # importing it now fails

import numpy  # noqa: E402
import onnxruntime  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from safetensors import safe_open  # noqa: E402
from torchvision.transforms.functional import normalize, to_tensor  # noqa: E402
from transformers import AutoImageProcessor, AutoModelForObjectDetection  # noqa: E402


def with_transformers(path, image):
    model, faults = AutoModelForObjectDetection.from_pretrained(
        path, use_kernels=False, output_loading_info=True
    )
    assert not any(faults.values()), faults
    processor = AutoImageProcessor.from_pretrained(path)
    outputs = model(**processor(image, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, 0, target_sizes=[image.size[::-1]])
    assert list(model.config.id2label.values()) == model.config.aptdet["class_names"]
    return found | {"about": model.config.aptdet}


def with_torchvision(path, image):
    names = {}
    exec(path.with_suffix(".py").read_text(), names)
    [found] = names["model"]([to_tensor(image)])
    return found | {"labels": found["labels"] - 1, "about": names["weights"].aptdet}


def with_timm(path, image):
    about = json.loads(safe_open(path, "pt").metadata()["aptdet_backbone"])
    net = timm.create_model(about["name"], num_classes=0, checkpoint_path=path).eval()
    return net.forward_features(normalize(to_tensor(image), about["mean"], about["std"])[None])


def with_onnx(path, image):
    session = onnxruntime.InferenceSession(path)
    found = session.run(None, {"image": numpy.asarray(image.resize((333, 250)))})
    boxes, scores, labels = map(torch.from_numpy, found)
    about = json.loads(session.get_modelmeta().custom_metadata_map["aptdet"])
    return {"boxes": boxes, "scores": scores, "labels": labels, "about": about}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    loaders = {
        ".hf": with_transformers,
        ".pth": with_torchvision,
        ".safetensors": with_timm,
        ".onnx": with_onnx,
    }
    photo = Image.open(folder / "0.png")
    with torch.no_grad():
        results = {p.stem: loaders[p.suffix](p, photo) for p in folder.iterdir() if p.suffix in loaders}
    torch.save(results, folder / "outputs")
