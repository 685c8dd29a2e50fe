"""Detection, segmentation and speech models as ONNX files, made once into a folder.

A seeded model comes from its default configuration, and needs no download.
"""

import shutil
import warnings
from pathlib import Path

import torch
from torch import nn

from bench import models

# name: (repository, transformers class, outputs)
TRANSFORMERS = {
    "detr": ("facebook/detr-resnet-50", "DetrForObjectDetection", ["logits", "pred_boxes"]),
    "dinov2": ("facebook/dinov2-small", "Dinov2Model", ["last_hidden_state"]),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", ["logits"]),
}
DETECTORS = {
    "ssdlite": ["boxes", "scores", "labels"],
    "maskrcnn": ["boxes", "labels", "scores", "masks"],
}
# The shape that a model is exported at, then another that the same file must take.
SHAPES = {
    "detr": [(1, 3, 320, 416), (1, 3, 250, 301)],
    "dinov2": [(1, 3, 224, 224), (2, 3, 168, 252)],
    "wav2vec2": [(1, 32000), (2, 11111)],
    "ssdlite": [(1, 3, 300, 400)],
    "maskrcnn": [(1, 3, 240, 320)],
}


def sample(shape, seed=1):
    """Noise at several scales, so that one part of a picture differs from the next."""
    generator = torch.Generator().manual_seed(seed)
    if len(shape) == 2:
        return torch.randn(shape, generator=generator)
    layers = [torch.rand(*shape[:2], size, size, generator=generator) for size in (4, 12, 60)]
    return sum(nn.functional.interpolate(layer, shape[2:]) for layer in layers) / len(layers)


class Chosen(nn.Module):
    """Gives the named outputs of a model, or of a detector's one image."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, x):
        outputs = self.model(x)
        outputs = outputs[0] if isinstance(outputs, list) else outputs
        return tuple(outputs[name] for name in self.names)


def _resnet_names():
    """From timm's names in DETR's checkpoint to those of transformers' own ResNet."""
    stem = r"(backbone\.(?:conv_encoder\.)?model)\."
    names = {
        stem + "conv1": r"\1.embedder.embedder.convolution",
        stem + "bn1": r"\1.embedder.embedder.normalization",
    }
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for i in range(3):
        parts |= {
            f"conv{i + 1}": f"layer.{i}.convolution",
            f"bn{i + 1}": f"layer.{i}.normalization",
        }
    for stage in range(4):
        for old, new in parts.items():
            names[rf"{stem}layer{stage + 1}\.(\d)\.{old}"] = (
                rf"\1.encoder.stages.{stage}.layers.\2.{new}"
            )
    return names


def _transformer(name, pretrained):
    import transformers

    repository, loader, _ = TRANSFORMERS[name]
    kind = getattr(transformers, loader)
    options = {}
    if name == "detr":
        options["backbone_config"] = transformers.ResNetConfig(out_features=["stage4"])
    if not pretrained:
        model = kind(kind.config_class(**options))
        models.randomize(model)
        return model
    if name != "detr":
        return kind.from_pretrained(repository)

    import re

    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    for old, new in _resnet_names().items():
        weights = {re.sub(old, new, key): tensor for key, tensor in weights.items()}
    config = kind.config_class(num_labels=91, **options)
    model, report = kind.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def _even_out(model, x):
    """Scales each layer so that its outputs on `x` have unit spread. Scores then differ."""

    def rescale(layer, _, output):
        if layer in seen:
            return output
        seen.add(layer)
        if isinstance(layer, nn.Linear):
            layer.bias -= output.mean(0)
            output = output - output.mean(0)
        for parameter in layer.parameters():
            parameter /= output.std()
        return output / output.std()

    seen = set()
    layers = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
    hooks = [it.register_forward_hook(rescale) for it in model.modules() if isinstance(it, layers)]
    model(x)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def _detector(name):
    from torchvision.models import detection

    if name == "ssdlite":
        model = detection.ssdlite320_mobilenet_v3_large(
            weights_backbone=None, detections_per_img=20
        )
    else:
        sizes = {"min_size": 320, "max_size": 480, "box_detections_per_img": 20}
        model = detection.maskrcnn_resnet50_fpn(weights_backbone=None, **sizes)
    models.randomize(model.eval())
    _even_out(model, sample(SHAPES[name][0]))
    if name == "maskrcnn":
        model.rpn.head.bbox_pred.weight *= 0.2
    return model


def exported(name: str, folder: Path, pretrained: bool = False) -> Path:
    """Its one input is "x"."""
    path = folder / f"{'hf' if pretrained else 'seeded'}-{name}.onnx"
    if path.exists():
        return path
    torch.manual_seed(0)
    if name in DETECTORS:
        model, outputs, axes = _detector(name), DETECTORS[name], {}
    else:
        model, outputs = _transformer(name, pretrained), TRANSFORMERS[name][2]
        axes = (
            {0: "batch", 1: "length"}
            if name == "wav2vec2"
            else {0: "batch", 2: "height", 3: "width"}
        )
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Chosen(model, outputs).eval(),
            (sample(SHAPES[name][0]),),
            partial,
            input_names=["x"],
            output_names=outputs,
            dynamic_axes={"x": axes},
            opset_version=17,
            dynamo=False,
        )
    return partial.replace(path)


def piper(folder: Path) -> Path:
    """The voice en_US-ljspeech-medium of rhasspy/piper-voices, as published."""
    from huggingface_hub import hf_hub_download

    path = folder / "hf-piper.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        partial = path.with_suffix(".partial")
        shutil.copyfile(hf_hub_download("rhasspy/piper-voices", file), partial)
        partial.replace(path)
    return path
