"""Pretrained models that are quantized, fused or recurrent, against ONNX Runtime."""

import numpy as np
import onnx
import pretrained
import pytest
from oracle import Oracle, relative_error

import tempra

pytestmark = pytest.mark.full

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"


def published(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, f"onnx/{name}.onnx")


def sentences(batch, length):
    random = np.random.default_rng(batch * 1000 + length)
    mask = np.arange(length) < random.integers(length // 2 + 1, length + 1, size=(batch, 1))
    return {
        "input_ids": random.integers(1000, 30000, size=(batch, length)),
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def check_within_noise(path, feeds, device):
    """These models amplify rounding, by chance: one value that rounds the other way moves all that
    follows it. The bound is twice the most that ONNX Runtime differs from itself by on these
    inputs, with its optimizer on and off, or 1e-2."""
    engine = tempra.build(path, device=device)
    oracles = [Oracle(str(path), optimize) for optimize in (True, False)]
    errors, noises = [], []
    for feed in feeds:
        (optimized,), (plain,) = (oracle.session.run(None, feed) for oracle in oracles)
        (found,) = engine.run(feed).values()
        assert found.shape == optimized.shape == plain.shape
        errors.append(relative_error(found, optimized))
        noises.append(relative_error(plain, optimized))
    print("errors", np.array(errors), "and ONNX Runtime's own", np.array(noises))
    assert np.max(errors) <= max(2 * np.max(noises), 1e-2)


def errors_by_stage(path, feed, device, cuts):
    """Leaves rounding no way to grow: the outputs of the `cuts` operators are replaced by ONNX
    Runtime's for their readers. Gives the error of each one's first input and first output, and of
    the model's output, under the name of the operator that makes it."""
    model = onnx.load(path)
    graph = model.graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    nodes = [node for node in graph.node if node.op_type in cuts]
    given = [name for node in nodes for name in node.output if name]
    ends = [name for node in nodes for name in (node.input[0], node.output[0]) if name in makers]
    ends = list(dict.fromkeys([*ends, graph.output[0].name]))

    def set_outputs(names):
        del graph.output[:]
        graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)

    names = list(dict.fromkeys(given + ends))
    set_outputs(names)
    expected = dict(zip(names, Oracle(model, False).session.run(None, feed), strict=True))
    set_outputs(ends)
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in given else name for name in node.input]
    feed = feed | {f"given {name}": np.asarray(expected[name]) for name in given}
    del graph.input[:]
    for name, array in feed.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    found = tempra.build(model, device=device).run(feed)
    assert all(found[name].shape == expected[name].shape for name in ends)
    return [(makers[name], name, relative_error(found[name], expected[name])) for name in ends]


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_quantized_minilm(target):
    feeds = [sentences(1, 12), sentences(3, 40), sentences(1, 128), sentences(8, 128)]
    check_within_noise(published(MINILM, "model_quantized"), feeds, target)


def test_quantized_minilm_by_stages(target, monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")
    path, cuts = published(MINILM, "model_quantized"), {"DynamicQuantizeLinear"}
    for maker, name, error in errors_by_stage(path, sentences(3, 40), target, cuts):
        assert error <= (1e-3 if maker in cuts else 1e-5), name


def phonemes(length, speed, seed):
    random = np.random.default_rng(seed)
    return {
        "input_ids": np.pad(random.integers(43, 69, size=(1, length)), [(0, 0), (1, 1)]),
        "style": (random.normal(size=(1, 256)) / 10).astype(np.float32),
        "speed": np.float32([speed]),
    }


def test_kokoro(target):
    feeds = [phonemes(12, 1, seed=0), phonemes(25, 1.3, seed=1), phonemes(7, 0.9, seed=2)]
    check_within_noise(published(KOKORO, "model"), feeds, target)


def test_quantized_kokoro(target):
    """Rounding changes even the length of the speech, so only its stages compare closely."""
    path, feed = published(KOKORO, "model_quantized"), phonemes(12, 1, seed=0)
    (expected,) = Oracle(path).session.run(None, feed)
    found = tempra.build(path, device=target).run(feed)["waveform"]
    assert found.size == pytest.approx(expected.size, rel=0.15)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_kokoro_by_stages(file, target, monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")
    cuts = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "LSTM", "STFT"}
    errors = errors_by_stage(published(KOKORO, file), phonemes(12, 1, seed=0), target, cuts)
    for maker, name, error in errors:
        # The first rounds again in each step. The others hold sines of thousands of radians.
        amplifies = maker in {"DynamicQuantizeLSTM", "STFT"} or "generator/Reshape_3" in name
        assert error <= (2e-2 if amplifies else 1e-3), name


@pytest.fixture(scope="module")
def fused_minilm(model_folder, tmp_path_factory):
    from onnxruntime.transformers import optimizer

    path = tmp_path_factory.mktemp("fused") / "minilm.onnx"
    source = str(pretrained.minilm(model_folder))
    fused = optimizer.optimize_model(source, "bert", num_heads=12, hidden_size=384, opt_level=0)
    fused.save_model_to_file(str(path))
    return path


def test_minilm_after_the_transformer_optimizer(fused_minilm, target):
    assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= operators(fused_minilm)
    engine, oracle = tempra.build(fused_minilm, device=target), Oracle(str(fused_minilm))
    for feed in sentences(1, 1), sentences(3, 40), sentences(2, 129):
        oracle.check(feed, engine.run(feed), 1e-4)


def test_minilm_in_four_bits(model_folder, target, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source, path = onnx.load(pretrained.minilm(model_folder)), tmp_path / "minilm.onnx"
    quantizer = MatMulNBitsQuantizer(source, block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    assert "MatMulNBits" in operators(path)
    feed = sentences(3, 40)
    Oracle(str(path), optimize=False).check(feed, tempra.build(path, device=target).run(feed), 1e-4)


@pytest.mark.parametrize(
    ("form", "operator"), [("QDQ", "DequantizeLinear"), ("QOperator", "QGemm")]
)
def test_resnet_after_static_quantization(form, operator, model_folder, target, tmp_path):
    from onnxruntime import quantization

    feed = {name: tensor.numpy() for name, tensor in pretrained.inputs("resnet50").items()}

    class Samples(quantization.CalibrationDataReader):
        left = iter([feed])

        def get_next(self):
            return next(self.left, None)

    path = tmp_path / "resnet.onnx"
    quantization.quantize_static(
        pretrained.exported("resnet50", "legacy", model_folder),
        path,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # Without it ONNX Runtime's sums saturate on some processors.
    )
    assert operator in operators(path)
    check_within_noise(path, [feed], target)
