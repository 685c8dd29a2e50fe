"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest
from one_node import Node, Weight, integers, kind, normal
from oracle import Oracle

import tempra

F32, I32 = np.float32, np.int32
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZES = {5: "steps", 3: "batch"}
HIDDEN = 7


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")


def layer(name, lengths=None, bare=False, hold=Weight, **attributes):
    """5 steps of a batch of 3 with 6 features."""
    ways, width = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[name] * HIDDEN
    inputs = [
        normal(5, 3, 6),
        hold(normal(ways, width, 6) / 3),
        hold(normal(ways, width, HIDDEN) / 3),
    ]
    states = list(normal(2 if name == "LSTM" else 1, ways, 3, HIDDEN))
    if attributes.get("layout"):
        inputs[0], states = inputs[0].swapaxes(0, 1), [state.swapaxes(0, 1) for state in states]
    if not bare:
        inputs += [hold(normal(ways, 2 * width)), lengths and I32(lengths), *states]
        inputs += [hold(normal(ways, 3 * HIDDEN))] if name == "LSTM" else []
    attributes.setdefault("outputs", 1 + len(states))
    return Node(name, *inputs, hidden_size=HIDDEN, dynamic=SIZES, **attributes)


def quantized(ways, *columns, **attributes):
    """A batch of 1: how ONNX Runtime quantizes the states of more depends on its threads."""

    def matrix(depth):
        return Weight(integers(np.int8, ways, depth, 28, low=-63, high=63))

    scale = Weight(np.abs(normal(ways, *columns)) / 200 + F32(0.005))
    zero = Weight(np.zeros((ways, *columns), np.int8))
    inputs = normal(5, 1, 6), matrix(6), matrix(HIDDEN), Weight(normal(ways, 56)), *[None] * 4
    options = {"hidden_size": HIDDEN, "outputs": 3, "dynamic": SIZES, **attributes}
    return Node("ms.DynamicQuantizeLSTM", *inputs, scale, zero, scale, zero, **options)


CASES = [
    *(layer(name, bare=True) for name in GATES),
    *(layer(name, [5, 2, 1], direction="bidirectional") for name in GATES),
    *(layer(name, direction="reverse", clip=0.6, hold=np.array) for name in GATES),
    layer("RNN", activations=["LeakyRelu"], activation_alpha=[0.3], activation_beta=[0.0]),
    layer("GRU", [4, 0, 5], linear_before_reset=1, direction="bidirectional"),
    layer(
        "GRU",
        activations=["HardSigmoid", "Softsign"],
        outputs=[0, 1],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    layer("LSTM", [0, 3, 3], input_forget=1),
    layer(
        "LSTM",
        activations=["Sigmoid", "ScaledTanh", "Elu"],
        activation_alpha=[0.9, 0.5],
        activation_beta=[1.2],
        outputs=[0, 0, 1],
    ),
    quantized(1),
    quantized(2, 28, direction="bidirectional"),
]


@pytest.mark.parametrize("case", CASES, ids=kind)
def test_matches(case, target):
    case.check(target)


@pytest.mark.parametrize("name", GATES)
def test_batch_first_is_a_transpose(name):
    usual = layer(name, [5, 2, 1], direction="bidirectional").run("cpu")
    found = layer(name, [5, 2, 1], direction="bidirectional", layout=1).run("cpu")
    for output, expected in usual.items():
        np.testing.assert_allclose(found[output], np.moveaxis(expected, -2, 0), atol=1e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("fp16", 5e-3)])
def test_one_engine_takes_any_length(precision, tolerance, target):
    case = layer("LSTM", bare=True, direction="bidirectional")
    engine = tempra.build(case.model, device=target, precision=precision)
    for steps, batch in [(1, 1), (200, 2), (9, 4)]:
        feed = {"x0": normal(steps, batch, 6)}
        Oracle(case.model).check(feed, engine.run(feed), tolerance)
    outputs = engine.run({"x0": normal(0, 2, 6)})
    assert outputs["y0"].shape == (0, 2, 2, HIDDEN)
    np.testing.assert_array_equal(outputs["y1"], np.zeros((2, 2, HIDDEN)))


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_sequence_fails_the_run(length):
    with pytest.raises(tempra.Error, match="index"):
        layer("GRU", [5, length, 1]).run("cpu")
