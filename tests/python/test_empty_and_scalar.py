"""Empty tensors and scalars through each family of operators, against ONNX Runtime.

A case is the body of a graph in ONNX's text form, from `x` to `y`.
"""

import numpy as np
import onnx.parser
import pytest
from oracle import Oracle
from small_models import random

import tempra

CONSTANTS = """<
  int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] flat = {-1},
  int64 first = {0}, int64 three = {3}, int64[0] none = {}, float half = {0.5},
  uint8 middle = {128}, bool yes = {1}, float[2] pair = {0.5, 2}, float[4] grow = {1, 1, 2, 2},
  int64[8] border = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] g = {1, 2, 3, 4},
  float[4, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2, 2, 1, 1] k = {1, 2, 3, 4},
  float[1, 1, 4] in = {1, 2, 3, 4}, float[1, 1, 1] back = {0.5}
>"""
LOOP = """y = Loop(three, yes, x) <
  body = step (int64 i, bool go, float[] s) => (bool on, float[] t) {
    on = Identity(go) t = Add(s, half) }>"""
BRANCH = """n = Size(x) c = Less(n, three) y = If(c) <
  then_branch = a () => (float[] p) { p = Neg(x) },
  else_branch = b () => (float[] q) { q = Exp(x) }>"""

ANY_SHAPE = {
    "unary": "a = Erf(x) b = Softplus(a) y = Clip(b, half)",
    "binary": "a = Add(x, half) b = Less(a, x) c = Where(b, a, x) y = Max(c, x, half)",
    "cast": "a = Cast<to = 10>(x) b = Cast<to = 6>(a) y = Cast<to = 9>(b)",
    "shape": "a = Shape(x) b = ConstantOfShape(a) y = Add(b, x)",
    "size": "y = Size(x)",
    "reshape": "a = Unsqueeze(x, zero) b = Transpose(a) y = Flatten(b)",
    "expand": "a = Unsqueeze(x, zero) b = Concat<axis = 0>(a, a) y = Gather(b, first)",
    "sum": "y = ReduceSum<keepdims = 0>(x)",
    "product": "y = ReduceProd(x)",
    "quantize": "a = QuantizeLinear(x, half, middle) y = DequantizeLinear(a, half, middle)",
    "einsum": 'y = Einsum<equation = "...,...->...">(x, x)',
    "sequence": "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    "optional": "o = Optional(x) y = OptionalGetElement(o)",
    "random": "a = RandomUniformLike(x) y = Shape(a)",
    "dropout": "y = Dropout(x)",
    "if": BRANCH,
    "loop": LOOP,
}
IMAGES = {
    "slice": "y = Slice(x, one, two, zero)",
    "split": "a, y = Split<axis = 1, num_outputs = 2>(x)",
    "pad": "y = Pad(x, border)",
    "tile": "r = Concat<axis = 0>(two, one, two, one) y = Tile(x, r)",
    "gather": "a = Gather<axis = 2>(x, none) y = Gather<axis = 1>(a, one)",
    "scatter": "i = ArgMax<axis = 3>(x) u = GatherElements<axis = 3>(x, i) v = Neg(u) "
    "y = ScatterElements<axis = 3>(x, i, v)",
    "nonzero": "y = NonZero(x)",
    "compress": "a = Reshape<allowzero = 0>(x, flat) c = Less(a, half) y = Compress(a, c)",
    "unique": "y = Unique(x)",
    "sum over the batch": "y = ReduceSum(x, zero)",
    "largest over the batch": "y = ReduceMax(x, zero)",
    "running sum": "y = CumSum(x, first)",
    "softmax": "a = Softmax(x) y = LogSoftmax<axis = 1>(a)",
    "norms": "a = LayerNormalization(x, g) y = BatchNormalization(a, pair, pair, pair, pair)",
    "matmul": "y = MatMul(x, w)",
    "matmul over the batch": "a = Flatten(x) y = Gemm<transA = 1>(a, a)",
    "conv": "a = Conv(x, k) y = MaxPool<kernel_shape = [2, 2]>(a)",
    "resize": 'y = Resize<mode = "linear">(x, , grow)',
    "triangle": "y = Trilu(x)",
    "strings": "a = Cast<to = 7>(x) s = Cast<to = 8>(a) t = StringConcat(s, s) y = Equal(s, t)",
}
# ONNX Runtime refuses these an empty batch, for which the answer is as plainly empty.
BATCHED = {
    "top": "y, i = TopK(x, two)",
    "attention": "y = Attention(x, x, x)",
    "transposed conv": "y = ConvTranspose<strides = [2, 2]>(x, k)",
    "pool": "a = InstanceNormalization(x, pair, pair) y = GlobalAveragePool(a)",
    "spectrum": "a = MatMul(x, w) y = DFT(a)",
    "sampling": "a = MatMul(x, w) y = GridSample(x, a)",
    "determinant": "y = Det(x)",
    "recurrent": "a = Gather<axis = 1>(x, first) y = RNN<hidden_size = 1, layout = 1>(a, in, back)",
}


def graph_of(body, sizes):
    opset = 21 if "Random" in body else 23  # ONNX Runtime lacks the later version.
    text = f"""<ir_version: 10, opset_import: ["" : {opset}]>
      test (float{sizes} x) => (y) {CONSTANTS} {{ {body} }}"""
    return onnx.parser.parse_model(text)


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")


@pytest.mark.parametrize("case", ANY_SHAPE)
def test_a_scalar(case, device):
    graph, feed = graph_of(ANY_SHAPE[case], ""), {"x": np.array(1.25, np.float32)}
    Oracle(graph).check(feed, tempra.build(graph, device=device).run(feed))


@pytest.mark.parametrize("batch", ["0", "batch"])
@pytest.mark.parametrize("case", [*ANY_SHAPE, *IMAGES])
def test_an_empty_batch(case, batch, device):
    graph = graph_of((ANY_SHAPE | IMAGES)[case], f"[{batch}, 2, 4, 4]")
    engine, oracle = tempra.build(graph, device=device), Oracle(graph, optimize=False)
    for size in [0] if batch == "0" else [0, 3, 0]:
        feed = {"x": random(size, 2, 4, 4)}
        outputs, expected = engine.run(feed), oracle.session.run(None, feed)[0]
        assert (outputs["y"].dtype, outputs["y"].shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(outputs["y"], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("case", BATCHED)
def test_an_empty_batch_gives_an_empty_batch(case, device):
    engine = tempra.build(graph_of(BATCHED[case], "[batch, 2, 4, 4]"), device=device)
    some, nothing = (engine.run({"x": random(size, 2, 4, 4)})["y"] for size in (3, 0))
    assert nothing.shape == (0, *some.shape[1:])
    fixed = tempra.build(graph_of(BATCHED[case], "[0, 2, 4, 4]"), device=device)
    assert fixed.run({"x": random(0, 2, 4, 4)})["y"].shape == nothing.shape
