"""The 8-bit floats and narrower types against ml_dtypes, bit casts, and sparse tensors."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from one_node import Node, Weight, integers
from onnx import TensorProto, helper, numpy_helper
from small_models import FLOAT, model, node, value

import tempra

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
NARROW = [*FLOAT8, "float4_e2m1fn", "float8_e8m0fnu", *INTEGERS]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")


def number(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def every_value(name):
    limits = ml_dtypes.iinfo(name) if name in INTEGERS else ml_dtypes.finfo(name)
    return np.arange(2**limits.bits).astype(np.uint8).view(name)


def assert_same(found, expected):
    """Equal, with the signs of zeros, but for the bits of a NaN."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def cast(x, name, device, **attributes):
    """As the device runs it, which must be what the importer folds."""
    found = Node("Cast", x, to=number(name), opset=25, **attributes).run(device)["y0"]
    folded = Node("Cast", Weight(x), to=number(name), opset=25, **attributes).run("cpu")["y0"]
    assert_same(found, folded)
    return found


@pytest.mark.parametrize("name", NARROW)
def test_every_value_is_decoded(name, device):
    x = every_value(name)
    assert_same(cast(x, "float32", device), x.astype(np.float32))


@pytest.mark.parametrize("name", [*FLOAT8, "float4_e2m1fn"])
def test_floats_round_to_nearest_even(name, device):
    # Every bfloat16 has the ties and the overflows, and their neighbours in float32 break the ties.
    bits = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([bits, bits[1:] - 1, bits + 1]).view(np.float32)
    if name == "float4_e2m1fn":
        x = x[~np.isnan(x)]
    assert_same(cast(x, name, device, saturate=0), x.astype(name))
    highest = float(ml_dtypes.finfo(name).max)
    assert_same(cast(x, name, device), np.clip(x, -highest, highest).astype(name))


@pytest.mark.parametrize(
    ("mode", "saturate", "exponents"),
    [
        ("up", 1, [-127, -127, 0, 1, 1, 127, 127, np.nan]),
        ("down", 1, [-127, -127, 0, 0, 0, 127, 127, np.nan]),
        ("nearest", 1, [-127, -127, 0, 0, 1, 127, 127, np.nan]),
        ("nearest", 0, [np.nan, -127, 0, 0, 1, np.nan, np.nan, np.nan]),
    ],
)
def test_powers_of_two(mode, saturate, exponents, device):
    x = np.array([0, 2.0**-127, 1, 1.49, 1.5, 3e38, np.inf, np.nan], np.float32)
    found = cast(x, "float8_e8m0fnu", device, round_mode=mode, saturate=saturate)
    np.testing.assert_array_equal(np.log2(found.astype(np.float64)), exponents)


@pytest.mark.parametrize("name", INTEGERS)
def test_narrow_integers_wrap(name, device):
    x = np.arange(-20, 21)
    assert_same(cast(x + 2**40, name, device), x.astype(name))
    assert_same(cast(x.astype(np.float16), name, device), x.astype(name))


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_movement_keeps_every_byte(name, precision, device, tmp_path):
    x = every_value(name).reshape(4, -1)
    graph = model(
        [
            node("Transpose", ["x"], ["a"]),
            node("Pad", ["a", "pads", "fill"], ["b"]),
            node("Concat", ["b", "table"], ["y"], axis=0),
        ],
        [value("x", number(name), [4, "n"])],
        [value("y", number(name), None)],
        pads=[1, 0, 0, 0],
        fill=x[3, 1],
        table=x.T[::-1].copy(),
    )
    tempra.build(graph, device=device, precision=precision).save(tmp_path / "e.tempra")
    found = tempra.load(tmp_path / "e.tempra", device=device).run({"x": x})["y"]
    expected = np.concatenate([np.full((1, 4), x[3, 1]), x.T, x.T[::-1]])
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "int32"),
        ("uint32", "float32"),
        ("float64", "uint64"),
        ("int64", "float64"),
        ("bfloat16", "int16"),
        ("float16", "bfloat16"),
        ("int8", "float8_e4m3fn"),
        ("int4", "float4_e2m1fn"),
    ],
)
def test_bit_casts(source, target, device):
    x = integers(np.int8, 3, 5, low=-100, high=100).astype(source)
    case = Node("BitCast", x, to=number(target), opset=26)
    for precision in (None, "bf16"):
        assert case.run(device, precision=precision)["y0"].tobytes() == x.tobytes()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "int4", "uint2"])
def test_a_tensor_in_typed_lists(name):
    x = every_value(name)[-3:]
    graph = model([node("Identity", ["x"], ["y"])], [], [value("y", number(name), None)])
    packed = numpy_helper.from_array(x).raw_data
    graph.graph.initializer.add(name="x", data_type=number(name), dims=[3], int32_data=packed)
    assert_same(tempra.build(graph, device="cpu").run({})["y"], x)


def sparse_model(indices, as_attribute=False):
    values = np.array([5, 7], np.float32)[: len(indices)]
    parts = numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.array(indices, int))
    sparse = helper.make_sparse_tensor(*parts, [2, 3])
    nodes = [node("Constant", [], ["w"], sparse_value=sparse)] if as_attribute else []
    graph = model([*nodes, node("Neg", ["w"], ["y"])], [], [value("y", FLOAT, None)])
    if not as_attribute:
        graph.graph.sparse_initializer.append(sparse)
    return graph


@pytest.mark.parametrize("as_attribute", [False, True])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], []])
def test_sparse_tensors(indices, as_attribute):
    found = tempra.build(sparse_model(indices, as_attribute), device="cpu").run({})["y"]
    np.testing.assert_array_equal(found, np.array([[0, -5, 0], [0, 0, -7]]) * bool(indices))


@pytest.mark.parametrize(
    ("graph", "error", "words"),
    [
        (sparse_model([1, 6]), tempra.InvalidModelError, "has the index 6"),
        (sparse_model([[0, 1], [0, 3]]), tempra.InvalidModelError, "has the index 3"),
        (sparse_model([[0], [1]]), tempra.InvalidModelError, r"indices of shape \[2,2\]"),
        (Node("Neg", every_value("int4")).model, tempra.InvalidModelError, "by way of a cast"),
        (Node("Identity", np.complex64(1)).model, tempra.UnsupportedError, "complex"),
        (
            Node("BitCast", np.int8(1), to=TensorProto.INT4, opset=26).model,
            tempra.InvalidModelError,
            "as many bits",
        ),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_refusals(graph, error, words):
    with pytest.raises(error, match=words):
        tempra.build(graph, device="cpu")


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
def test_the_command_takes_and_gives_bytes(name, tmp_path):
    x = every_value(name).reshape(4, -1)
    onnx.save(Node("Transpose", x).model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    line = [tmp_path / "m.onnx", "--input", f"x0={tmp_path}/x.npy", "--output", tmp_path / "y.npz"]
    subprocess.run([sys.executable, "-m", "tempra", "run", "--device", "cpu", *line], check=True)
    assert_same(np.load(tmp_path / "y.npz")["y0"].view(name), x.T)
