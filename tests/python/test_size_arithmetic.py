"""Sizes and coordinates that a model computes, where a rounding error is another result."""

import numpy as np
import pytest
from one_node import Node, Weight
from small_models import random
from text_models import agree, build, floats, ints

import tempra


@pytest.mark.parametrize(
    ("dtype", "values"),
    [(np.float32, [0, 1, 0.01]), (np.int32, [-2e9, 2e9, 1e9]), (np.int16, [30000, -30000, -9999])],
)
def test_the_length_of_a_range(dtype, values, device):
    start, limit, delta = np.array(values).astype(dtype)
    expected = np.arange(float(start), float(limit), float(delta))
    for given in (delta, Weight(delta)):
        found = Node("Range", start, limit, given).run(device, effort=0)["y0"]
        np.testing.assert_allclose(found, expected, 1e-6)
    with pytest.raises(tempra.InvalidArgumentError, match="delta other than 0"):
        Node("Range", start, limit, dtype(0)).run(device, effort=0)


STRIPES = np.tile(np.float32([0, 1]), (1, 1, 2, 700))
IN_FP16 = {
    "range": Node("Range", *np.float32([0, 3001, 1])),
    "resize": Node("Resize", random(1, 1, 1, 300), None, np.float32([1, 1, 1, 1.3]), mode="linear"),
    "boxes": Node("RoiAlign", STRIPES, np.float32([[1200, 0, 1211, 1]]), [0], output_width=7),
    "grid": Node("GridSample", STRIPES, np.tanh(random(1, 1, 50, 2))),
    "mel": Node("MelWeightMatrix", 20, 512, 16000, np.float32(0), np.float32(8000)),
}


@pytest.mark.parametrize("name", IN_FP16)
def test_fp16_leaves_sizes_and_coordinates_exact(name, target):
    IN_FP16[name].check(target, 2e-3, precision="fp16", effort=0)


def test_expanding_to_nothing_invents_no_row():
    model = "(float[a, 3] x, float[b, 3] z) => (float[] y) { s = Shape(z) y = Expand(x, s) }"
    engine = agree(model, "cpu", {"x": floats(1, 3), "z": floats(2, 3)})
    for rows in (0, 3):
        with pytest.raises(tempra.InvalidArgumentError, match="must broadcast"):
            engine.run({"x": floats(rows + 1, 3), "z": floats(rows, 3)})


def test_the_mean_of_nothing_is_zero(device):
    model = "(float[n, 3] x, int64[1] axes = {0}) => (float[] y) { y = ReduceMean(x, axes) }"
    assert build(model, device).run({"x": floats(0, 3)})["y"].tolist() == [[0, 0, 0]]
    agree(model, device, {"x": floats(2, 3), "axes": ints([1])}, feed=["axes"])


@pytest.mark.parametrize("choose", ["Min", "Max"])
@pytest.mark.parametrize("divide", ["Div", "Mod"])
def test_a_choice_between_sizes_keeps_all_its_bits(choose, divide, device):
    model = f"""(float[n] u, float[m] v, int64[k] x) => (int64[k] y) {{
        a = Shape(u) b = Shape(v) size = {choose}(a, b) y = {divide}(x, size) }}"""
    feeds = [
        {"u": floats(n), "v": floats(m), "x": ints(range(600)) * 997}
        for n, m in [(300, 99), (70001, 80000)]
    ]
    agree(model, device, *feeds, shapes=dict.fromkeys("uvx", ((1,), (9,), (90000,))))
