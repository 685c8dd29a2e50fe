"""int8, fp8 and auto, and the samples that they learn from."""

import json

import numpy as np
import pytest
import small_models
from onnx import helper, numpy_helper
from oracle import Oracle, relative_error
from text_models import build, floats, parse

import tempra

NARROW = ["int8", "fp8"]
MODELS = {"convolutions": small_models.residual_network, "transformer": small_models.transformer}


def samples_for(model, count, first=0):
    (port,) = model.graph.input
    shape = [dim.dim_value or 2 for dim in port.type.tensor_type.shape.dim]
    return [{port.name: small_models.random(*shape, seed=first + i)} for i in range(count)]


def error_of(engine, model):
    (inputs,) = samples_for(model, 1, first=99)
    wanted = Oracle(model).session.run(None, inputs)
    return max(map(relative_error, engine.run(inputs).values(), wanted))


def count(engine, precision):
    return sum(layer["precision"] == precision for layer in engine.inspect()["layers"])


def dense(seed=0, rows="n"):
    nodes = [("MatMul", "x u", "a"), ("Relu", "a", "r"), ("MatMul", "r v", "y")]
    return small_models.model(
        [helper.make_node(op, ins.split(), [out], out + "_node") for op, ins, out in nodes],
        [helper.make_tensor_value_info("x", 1, [rows, 64])],
        [helper.make_tensor_value_info("y", 1, [rows, 32])],
        u=small_models.random(64, 128, seed=seed),
        v=small_models.random(128, 32, seed=seed + 1),
    )


def quantized(model, device="cpu", **options):
    return build(model, device, layer_precisions={"*": "int8"}, **options)


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("name", MODELS)
def test_products_take_bytes(name, precision, device, tmp_path):
    model = MODELS[name]()
    options = {"calibration": samples_for(model, 8), "layer_precisions": {"*": precision}}
    tempra.build(model, device=device, precision="fp16", **options).save(tmp_path / "e")
    engine = tempra.load(tmp_path / "e", device=device)
    assert count(engine, precision) >= 3
    assert 2e-3 < error_of(engine, model) < 0.1


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("name", MODELS)
def test_each_product_is_quantized_or_says_why_not(name, precision, target):
    model = MODELS[name]()
    engine = tempra.build(
        model, device=target, precision=precision, calibration=samples_for(model, 8)
    )
    report = engine.inspect()
    assert report["precision"]["requested"] == precision
    weights = {weight.name for weight in model.graph.initializer}
    products = {
        node.name or f"{node.op_type}_{node.output[0]}"
        for node in model.graph.node
        if node.op_type in ("MatMul", "Gemm", "Conv") and node.input[1] in weights
    }
    layers = [layer for layer in report["layers"] if layer["name"] in products]
    assert any(layer["precision"] == precision for layer in layers) or any(
        "slower" in layer.get("kept", "") for layer in layers
    )
    for layer in {layer["name"]: layer for layer in layers}.values():
        assert layer["precision"] == precision or "kept" in layer
    assert error_of(engine, model) < 0.1


def test_weights_have_a_scale_for_each_channel(target):
    model = dense()
    scales = np.logspace(-4, 2, 32, dtype=np.float32)
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(floats(128, 32) * scales, "v"))
    x = {"x": small_models.random(50, 64)}
    found = quantized(model, target, calibration=x).run(x)["y"]
    (wanted,) = Oracle(model).session.run(None, x)
    assert max(map(relative_error, found.T, wanted.T)) < 0.05


def test_samples_come_in_any_form(tmp_path):
    model, x = dense(rows=4), small_models.random(8, 64)
    (tmp_path / "folder").mkdir()
    np.savez(tmp_path / "folder" / "a.npz", x=x[:4])
    np.save(tmp_path / "folder" / "b.npy", x[4:])
    np.savez_compressed(tmp_path / "all.npz", x=x)

    def reusing_one_buffer():
        buffer = np.empty((4, 64), np.float32)
        for buffer[:] in x.reshape(2, 4, 64):
            yield {"x": buffer}

    def answer(calibration, **options):
        return quantized(model, calibration=calibration, **options).run({"x": x[:4]})["y"]

    wanted = answer([{"x": x[:4]}, {"x": x[4:]}], save_calibration=tmp_path / "saved.json")
    assert not np.array_equal(wanted, answer({"x": x[:4]}))
    for form in [
        {"x": x},
        x,
        x.reshape(2, 4, 64),
        [x[:1], x[1:]],
        reusing_one_buffer(),
        tmp_path / "folder",
        str(tmp_path / "all.npz"),
        tmp_path / "saved.json",
    ]:
        np.testing.assert_array_equal(answer(form), wanted)


def test_a_saved_calibration_serves_other_shapes_but_no_other_weights(tmp_path):
    saved = tmp_path / "saved.json"
    engine = quantized(dense(), calibration=floats(40, 64), save_calibration=saved)
    assert count(quantized(dense(), calibration=saved, shapes={"x": (3, 64)}), "int8") >= 2
    with pytest.raises(tempra.InvalidArgumentError, match=r"other weights in .*a_node"):
        quantized(dense(seed=5), calibration=saved)
    engine.save(tmp_path / "e")
    with pytest.raises(tempra.UnsupportedError, match="was calibrated"):
        tempra.refit(tmp_path / "e", dense(seed=5))

    ranges = json.loads(saved.read_text())
    next(value for value in ranges["values"] if "operand" in value)["operand"]["largest"].pop()
    saved.write_text(json.dumps(ranges))
    with pytest.raises(tempra.InvalidArgumentError, match="a list of 64 numbers"):
        quantized(dense(), calibration=saved)


@pytest.mark.parametrize("fill", [0, np.nan, np.inf, 1e-42, 3e38])
@pytest.mark.parametrize("precision", NARROW)
def test_odd_samples_leave_the_scales_finite(precision, fill):
    samples = np.full((4, 64), fill, np.float32)
    engine = build(dense(), "cpu", layer_precisions={"*": precision}, calibration=samples)
    assert not engine.run({"x": np.zeros((2, 64), np.float32)})["y"].any()


@pytest.mark.parametrize("name", MODELS)
def test_auto_keeps_within_its_tolerance(name, target, tmp_path):
    model = MODELS[name]()
    options = {"calibration": samples_for(model, 16), "timing_cache": tmp_path / "times.json"}
    narrow = []
    for tolerance in (1e-5, 1e-3, 1e-2, 5e-2):
        engine = tempra.build(
            model, device=target, precision="auto", tolerance=tolerance, **options
        )
        report = engine.inspect()["precision"]
        assert report["error"] <= report["tolerance"] == tolerance
        assert error_of(engine, model) <= tolerance
        narrow.append(count(engine, "int8") + count(engine, "fp8"))
    assert narrow == sorted(narrow) and narrow[0] == 0


X = {"x": floats(8, 64)}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int8"}, "give sample inputs"),
        ({"layer_precisions": {"*": "fp8"}}, "give sample inputs"),
        ({"precision": "int4"}, "one of .*int8, auto"),
        ({"precision": "auto", "calibration": X}, "needs a tolerance"),
        ({"precision": "auto", "tolerance": 0.1}, "needs sample inputs"),
        ({"precision": "auto", "tolerance": 0.1, "calibration": floats(1, 64)}, "two samples"),
        ({"precision": "auto", "tolerance": -1}, "above zero"),
        ({"precision": "fp16", "tolerance": 0.1}, "for the precision auto"),
        (
            {
                "precision": "auto",
                "tolerance": 1e-5,
                "calibration": X,
                "layer_precisions": {"*": "bf16"},
            },
            "no precision keeps within",
        ),
        ({"layer_precisions": {"nothing*": "fp32"}}, "'nothing\\*' for fp32 matches no node"),
        ({"layer_precisions": {"r_node": "int8"}, "calibration": X}, "no product"),
        ({"layer_precisions": {"*": "auto"}}, "as the precision of"),
        ({"layer_precisions": ["*"]}, "a dict"),
        ({"save_calibration": "never.json"}, "no calibration to save"),
        ({"calibration": []}, "found none"),
        ({"calibration": 3}, "an iterable"),
        ({"calibration": {"z": floats(8, 64)}}, "a sample does not run: .*'[xz]'"),
        ({"calibration": floats(8, 63)}, "a sample does not run: .*63"),
        ({"calibration": floats(0, 64)}, "no values"),
        ({"calibration": np.zeros((8, 64))}, "float64"),
        ({"calibration": "absent.npz"}, "absent.npz"),
        ({"calibration": __file__}, "test_calibration.py"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(tempra.Error, match=words):
        build(dense(), "cpu", **options)


def test_two_inputs_need_their_names():
    model = parse("(float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")
    with pytest.raises(tempra.InvalidArgumentError, match="names of the inputs, 'a', 'b'"):
        build(model, "cpu", calibration=floats(2))
