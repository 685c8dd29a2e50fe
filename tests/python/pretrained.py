"""Pretrained models from Hugging Face as ONNX files, fetched or exported once into a folder."""

import shutil
from pathlib import Path

# name: (repository, transformers class)
EXPORTED = {
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModel"),
}


def minilm(folder: Path) -> Path:
    """Xenova/all-MiniLM-L6-v2, as published."""
    from huggingface_hub import hf_hub_download

    path = folder / "hf-minilm.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), partial)
        partial.replace(path)
    return path


def inputs(name: str) -> dict:
    """PyTorch tensors of the shapes that `exported` fixes."""
    from bench import models

    return models.token_inputs(1) if name == "distilbert" else models.make_inputs(name, 1)


def exported(name: str, exporter: str, folder: Path) -> Path:
    """One of EXPORTED, through PyTorch's "dynamo" or "legacy" exporter."""
    path = folder / f"hf-{name}-{exporter}.onnx"
    if path.exists():
        return path

    import transformers

    from bench import models

    repository, loader = EXPORTED[name]
    model = getattr(transformers, loader).from_pretrained(repository)
    wrapper = models.TextEncoder if name == "distilbert" else models.FirstOutput
    return models.export(wrapper(model).eval(), inputs(name), path, exporter)


def t5_encoder(folder: Path) -> Path:
    """That of google/flan-t5-small, for any batch and length."""
    path = folder / "hf-flan-t5-encoder.onnx"
    if path.exists():
        return path

    from transformers import T5EncoderModel

    from bench import models

    model = models.TextEncoder(T5EncoderModel.from_pretrained("google/flan-t5-small")).eval()
    return models.export(model, models.token_inputs(2), path, "legacy", ("batch", "length"))
