"""Whole models against ONNX Runtime."""

import numpy as np
import pretrained
import pytest
from oracle import Oracle

import tempra

pytestmark = pytest.mark.full


def tokens(batch, length, names):
    """Random token ids, in sequences that are padded to different lengths."""
    random = np.random.default_rng(batch * 1000 + length)
    ids = random.integers(30522, size=(batch, length))
    lengths = random.integers(1, length + 1, size=(batch, 1))
    inputs = {
        "input_ids": ids,
        "attention_mask": (np.arange(length) < lengths).astype(np.int64),
        "token_type_ids": random.integers(2, size=(batch, length)),
    }
    return {name: inputs[name] for name in names}


def test_one_minilm_engine_serves_every_batch_and_length(model_folder, tmp_path):
    path = pretrained.minilm(model_folder)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    shapes = dict.fromkeys(names, ((1, 1), (1, 128), (32, 512)))
    tempra.build(path, device="cpu", shapes=shapes).save(tmp_path / "minilm.tempra")
    engine, oracle = tempra.load(tmp_path / "minilm.tempra", device="cpu"), Oracle(path)
    for batch, length in [(1, 1), (1, 128), (3, 17), (32, 1), (7, 129), (1, 512), (32, 512)]:
        inputs = tokens(batch, length, names)
        oracle.check(inputs, engine.run(inputs), 1e-4)


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize("name", pretrained.EXPORTED)
def test_pretrained_models_match(name, exporter, model_folder):
    path = pretrained.exported(name, exporter, model_folder)
    inputs = {key: tensor.numpy() for key, tensor in pretrained.inputs(name).items()}
    Oracle(path).check(inputs, tempra.build(path, device="cpu").run(inputs), 1e-4)


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_models_match_on_opencl(name, opencl, model_folder, tmp_path):
    if name == "minilm":
        path = pretrained.minilm(model_folder)
        inputs = tokens(2, 64, ["input_ids", "attention_mask", "token_type_ids"])
    else:
        path = pretrained.exported(name, "dynamo", model_folder)
        inputs = {key: tensor.numpy() for key, tensor in pretrained.inputs(name).items()}
    shapes = {key: array.shape for key, array in inputs.items()}
    tempra.build(path, device=opencl, shapes=shapes, effort=1).save(tmp_path / "m.tempra")
    engine = tempra.load(tmp_path / "m.tempra", retune=False)
    Oracle(path).check(inputs, engine.run(inputs), 1e-4)
    layers = engine.inspect()["layers"]
    assert {layer["device"] for layer in layers} == {"opencl:0"}
    assert any(layer["tactic"].startswith("clblast.") for layer in layers)


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("fp32", 1e-4)])
def test_bert_with_dynamic_batch_and_length(
    precision, tolerance, exporter, cuda, model_folder, tmp_path
):
    from bench import models

    path = model_folder / f"bert-dynamic-{exporter}.onnx"
    if not path.exists():
        model = models.make_model("bert")
        models.export(model, models.token_inputs(2), path, exporter, ("batch", "length"))
    names = ["input_ids", "attention_mask"]
    shapes = dict.fromkeys(names, ((1, 1), (8, 128), (32, 512)))
    tempra.build(path, device=cuda, precision=precision, shapes=shapes).save(tmp_path / "b.tempra")
    engine, oracle = tempra.load(tmp_path / "b.tempra", device=cuda), Oracle(path)
    for batch, length in [(8, 128), (1, 1), (3, 17), (32, 33), (2, 512), (8, 128)]:
        inputs = tokens(batch, length, names)
        oracle.check(inputs, engine.run(inputs), tolerance)
