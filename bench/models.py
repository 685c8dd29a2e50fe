"""Models with seeded random weights, and their export to ONNX."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

TOKENS = 128
HIDDEN_TOKENS = 8
VOCABULARY = 30522
MOST_PARAMETERS = 1e9


class TextEncoder(nn.Module):
    """A transformers encoder, from token ids and their mask to the last hidden state."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]


class FirstOutput(nn.Module):
    """A transformers model with one input, less its wrapper around the output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def _torchvision(name: str) -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.get_model(name, weights=None)
    return model


def bert(**config: Any) -> nn.Module:
    from transformers import BertConfig, BertModel

    return TextEncoder(BertModel(BertConfig(**config), add_pooling_layer=False))


def _whisper() -> nn.Module:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048
    )
    return FirstOutput(WhisperEncoder(config))


def _transformers_config(model_type: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(model_type, use_cache=False)


def _transformers_input(config: Any) -> str:
    from transformers import MODEL_MAPPING

    kind = MODEL_MAPPING[type(config)]
    name: str = (kind[0] if isinstance(kind, tuple) else kind).main_input_name
    if name not in ("input_ids", "pixel_values"):
        raise ValueError(f"{config.model_type} takes {name}; only text and images are made up")
    return name


def _transformers(model_type: str) -> nn.Module:
    from transformers import AutoModel

    config = _transformers_config(model_type)
    text = _transformers_input(config) == "input_ids"
    with torch.device("meta"):
        count = AutoModel.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{model_type} has {count:,} parameters by default, which is too many")
    model = AutoModel.from_config(config).float()
    if config.is_encoder_decoder:
        model = model.get_encoder()
    return TextEncoder(model) if text else FirstOutput(model)


def _construct(name: str) -> nn.Module:
    library, _, model = name.rpartition(":")
    if library == "timm":
        import timm

        return timm.create_model(model, pretrained=False)
    if library:
        return _torchvision(model) if library == "torchvision" else _transformers(model)
    return _CONSTRUCTORS[name]()


def _sample(name: str) -> tuple[int, ...] | int:
    """The shape of one image or recording, or for a text model the size of its vocabulary."""
    library, _, model = name.rpartition(":")
    if library == "torchvision":
        import torchvision

        transforms = torchvision.models.get_model_weights(model).DEFAULT.transforms()
        side = getattr(transforms, "crop_size", [224])[0]
        return 3, side, side
    if library == "timm":
        import timm

        return tuple(timm.get_pretrained_cfg(model).input_size)
    if library == "transformers":
        config = _transformers_config(model)
        if _transformers_input(config) == "input_ids":
            return int(config.vocab_size)
        size = getattr(config, "image_size", 224)
        return getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
    if name in ("bert", "minilm"):
        return VOCABULARY
    return (80, 3000) if name == "whisper" else (3, 224, 224)


_CONSTRUCTORS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": lambda: _torchvision("resnet50"),
    "mobilenetv3": lambda: _torchvision("mobilenet_v3_large"),
    "vit": lambda: _torchvision("vit_b_16"),
    "bert": bert,
    "minilm": lambda: bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "whisper": _whisper,
}


def token_inputs(
    batch: int, length: int = TOKENS, seed: int = 1, vocabulary: int = VOCABULARY
) -> dict[str, Tensor]:
    """Token ids, and a mask that hides the last few."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(vocabulary, (batch, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[:, max(1, length - HIDDEN_TOKENS) :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def make_inputs(name: str, batch: int, seed: int = 1) -> dict[str, Tensor]:
    """Seeded inputs by their names in the ONNX file, in the order that the model takes them."""
    shape = _sample(name)
    if isinstance(shape, int):
        return token_inputs(batch, seed=seed, vocabulary=shape)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(batch, *shape, generator=generator)
    # Pooling averages noise away. An offset for each channel makes the samples' outputs differ.
    offsets = torch.randn(batch, shape[0], *[1] * (len(shape) - 1), generator=generator)
    return {"x": 0.6 * noise + 0.8 * offsets}


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Replaces the zeros and ones of a fresh model, which an optimizer would fold away."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name == "weight" and isinstance(module, nn.BatchNorm2d):
                parameter.uniform_(0.5, 1.0)
            elif isinstance(module, nn.BatchNorm2d):
                # With half its units off, a deep untrained network amplifies rounding errors.
                parameter.normal_(0.75, 0.1)
            elif name == "weight" and isinstance(module, nn.LayerNorm):
                parameter.uniform_(0.75, 1.25)
            elif name.endswith("bias"):
                parameter.normal_(0.0, 0.05)
            elif not parameter.any():
                parameter.normal_(0.0, 0.02)
            elif parameter.min() == parameter.max():
                # Some other scale. One that starts near zero would switch its branch off.
                parameter.clamp_(min=0.2).mul_(torch.empty_like(parameter).uniform_(0.75, 1.25))


@torch.no_grad()
def _set_batch_statistics(model: nn.Module, name: str) -> None:
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    model(*make_inputs(name, batch=8, seed=2).values())
    model.eval()


def make_model(name: str) -> nn.Module:
    """A model by the name that its cases have, in fp32 on the CPU, ready for inference."""
    torch.manual_seed(0)
    model = _construct(name).eval()
    randomize(model)
    _set_batch_statistics(model, name)
    return model


def copy_to(model: nn.Module, device: str) -> nn.Module:
    return copy.deepcopy(model).to(device)


def operations(model: nn.Module, inputs: dict[str, Tensor]) -> int:
    """Multiplications and additions in a run's products, convolutions and attention."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # With gradients on, PyTorch keeps off the fused operators that its counter does not know.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as count:
        model(*(value[:1] for value in inputs.values()))
    return int(count.get_total_flops()) * len(next(iter(inputs.values())))


def weights_read(model: nn.Module) -> int:
    """How many weights every run reads, which leaves out tables that are looked up."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return sum(weight.numel() for weight in model.parameters() if id(weight) not in tables)


def export(
    model: nn.Module,
    inputs: dict[str, Tensor],
    path: Path,
    exporter: str = "dynamo",
    dynamic: tuple[str, ...] | dict[str, dict[int, str]] = (),
    outputs: Sequence[str] = ("output",),
) -> Path:
    """Writes `path` with the "dynamo" or the "legacy" exporter.

    `dynamic` names the axes that may take any size: the leading ones of every input, or for each
    input its own.
    """
    if not isinstance(dynamic, dict):
        dynamic = {name: dict(enumerate(dynamic)) for name in [*inputs, *outputs] if dynamic}
    options: dict[str, Any] = {"dynamo": exporter == "dynamo"}
    if exporter == "legacy":
        options["opset_version"] = 17
        options["dynamic_axes"] = dynamic or None
    elif dynamic:
        options["dynamic_shapes"] = tuple(dynamic.get(name) for name in inputs)

    path.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            Path(folder) / path.name,
            input_names=list(inputs),
            output_names=list(outputs),
            verbose=False,
            **options,
        )
        # The model comes last, so its presence means that its external data is whole.
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.with_name(file.name))
    return path
