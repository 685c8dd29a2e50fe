"""fp16 and bf16 where values leave their range, and precisions by layer."""

import numpy as np
import pytest
from onnx import numpy_helper
from oracle import Oracle, relative_error
from text_models import build, floats, parse

import tempra

MASK = (np.arange(64) < np.array([[64], [9], [1], [0]])).astype(np.float32)
NORM = """<float e = {EPSILON}, float two = {2}, int64[1] last = {-1}> {
    m = ReduceMean(x, last)  d = Sub(x, m)  s = SQUARE  v = ReduceMean(s, last)  w = Add(v, e)
    r = Sqrt(w)  y = Div(d, r) }"""
SIGNS = np.where(floats(4, 768) < 0, -300, 300).astype(np.float32)
CONSTANT_ROW = np.stack([np.full(768, 3.25, np.float32), np.zeros(768, np.float32)])


def norm(epsilon, square="Pow(d, two)"):
    return NORM.replace("EPSILON", epsilon).replace("SQUARE", square)


EDGES = {
    "spelled_norm": (norm("1e-5"), {"x": SIGNS}),
    "spelled_norm_by_product": (norm("1e-5", "Mul(d, d)"), {"x": 300 * np.tanh(floats(4, 768))}),
    "spelled_norm_of_constant_row": (norm("1e-12"), {"x": CONSTANT_ROW}),
    "norm_of_constant_row": (
        "{ y = LayerNormalization <epsilon = 1e-12> (x, g) }",
        {"x": CONSTANT_ROW, "g": floats(768)},
    ),
    "mask_multiplied": (
        """<float one = {1}, float big = {-1e12}> {
            h = Sub(one, m)  p = Mul(h, big)  s = Add(x, p)  y = Softmax(s) }""",
        {"x": floats(4, 64), "m": MASK},
    ),
    "mask_filled": (
        """<float low = {-3.4028234e38}> {
            b = Cast <to = 9> (m)  s = Where(b, x, low)  y = Softmax(s) }""",
        {"x": floats(4, 64), "m": MASK},
    ),
    "min_against_infinity": (
        "<float top = {inf}> { t = Tanh(x)  u = Min(t, top)  y = Min(u, z) }",
        {"x": floats(4, 64), "z": np.where(MASK > 0, np.inf, 0.1).astype(np.float32)},
    ),
    "long_mean": ("{ t = Abs(x)  y = ReduceMean(t) }", {"x": 10 + floats(100_000) / 10}),
    "long_mean_spelled": (
        "<float n = {100000}> { t = Abs(x)  s = ReduceSum(t)  y = Div(s, n) }",
        {"x": 10 + floats(100_000) / 10},
    ),
}


def model_of(body, inputs, **weights):
    ports = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    model = parse(f"({ports}) => (y) {body}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    for node in model.graph.node:
        node.name = node.output[0] + "_node"
    return model


def expected(model, inputs):
    return Oracle(model, optimize=False).session.run(None, inputs)[0]


def precision_of(engine, node):
    layers = [layer for layer in engine.inspect()["layers"] if layer["name"] == node]
    return layers[-1]["precision"]  # A cast of its operand may come first.


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("bf16", 4e-2)])
@pytest.mark.parametrize("case", EDGES)
def test_the_edges_of_the_range_are_safe(case, precision, tolerance, target):
    body, inputs = EDGES[case]
    model = model_of(body, inputs)
    found = tempra.build(model, device=target, precision=precision).run(inputs)["y"]
    wanted = expected(model, inputs)
    assert np.isfinite(found).all()
    if wanted.any():
        assert relative_error(found, wanted) <= tolerance
    else:
        assert np.abs(found).max() <= tolerance


def swelling(scale):
    """Its middle is `scale` times as large as its ends."""
    inputs = {"x": floats(8, 32)}
    body = "{ a = MatMul(x, u)  b = MatMul(a, v)  r = Relu(b)  c = MatMul(r, w)  y = MatMul(c, t) }"
    u, v, w = (floats(32, 32 + i)[:, :32] / 5 for i in range(3))
    root = np.float32(scale**0.5)
    return model_of(body, inputs, u=u * root, v=v * root, w=w / root, t=u / root), inputs


@pytest.mark.parametrize(("scale", "words"), [(1e5, "fp16's limit"), (1e-6, "too small")])
def test_samples_keep_wide_what_would_leave_the_range(scale, words, target):
    model, inputs = swelling(scale)
    wanted = expected(model, inputs)
    plain = build(model, target, precision="fp16").run(inputs)["y"]
    assert not relative_error(plain, wanted) <= 5e-3

    engine = build(model, target, precision="fp16", calibration=[{"x": floats(3, 8, 32)}])
    assert relative_error(engine.run(inputs)["y"], wanted) <= 5e-3
    kept = {node["name"]: node for node in engine.inspect()["precision"]["kept"]}
    assert kept["b_node"]["precision"] == "fp32" and words in kept["b_node"]["reason"]
    assert "a_node" not in kept
    assert (precision_of(engine, "a_node"), precision_of(engine, "b_node")) == ("fp16", "fp32")


@pytest.mark.parametrize(
    ("precision", "patterns", "first", "second"),
    [
        ("fp16", {"b_*": "fp32"}, "fp16", "fp32"),
        (None, {"a_node": "bf16"}, "bf16", "fp32"),
        ("fp32", {"*": "fp16", "b*": "fp64"}, "fp16", "fp64"),
    ],
)
def test_patterns_set_precisions_and_outlast_a_refit(
    precision, patterns, first, second, target, tmp_path
):
    model, inputs = swelling(1)
    build(model, target, precision=precision, layer_precisions=patterns).save(tmp_path / "e")
    other, _ = swelling(2)
    for engine, source in [
        (tempra.load(tmp_path / "e"), model),
        (tempra.refit(tmp_path / "e", other), other),
    ]:
        assert (precision_of(engine, "a_node"), precision_of(engine, "b_node")) == (first, second)
        assert relative_error(engine.run(inputs)["y"], expected(source, inputs)) <= 1e-2
