"""What the CPU does to be quick: the tactics that whole models reach, and a light start."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from one_node import Node, Weight, integers, normal
from onnx import numpy_helper
from oracle import Oracle
from text_models import parse

import tempra


def candidates(engine):
    return {it["tactic"] for layer in engine.inspect()["layers"] for it in layer["candidates"]}


def with_rules(model, folder, *rules):
    policy = folder / "policy.json"
    policy.write_text(json.dumps({"rules": [{**rule, "reason": "under test"} for rule in rules]}))
    return tempra.build(model, device="cpu", tactics=policy)


@pytest.mark.parametrize("tactic", ["winograd_2x2_*", "winograd_4x4_*"])
def test_winograd_keeps_its_stated_error(tactic, tmp_path):
    x, w = np.abs(normal(1, 256, 24, 24)), normal(32, 256, 3, 3)
    case = Node("Conv", x, Weight(w), pads=[1] * 4)
    engine = with_rules(case.model, tmp_path, {"pin": tactic})
    assert any(layer["tactic"].startswith(tactic[:-1]) for layer in engine.inspect()["layers"])
    Oracle(case.model).check(case.feed, engine.run(case.feed), 5e-6)


def test_sums_of_integers_are_not_left_to_winograd():
    x, w = integers(np.uint8, 1, 16, 24, 24), integers(np.uint8, 16, 16, 3, 3)
    floats = Node("Conv", x.astype(np.float32), Weight(w.astype(np.float32)), pads=[1] * 4)
    whole = Node("ConvInteger", x, Weight(w), pads=[1] * 4)
    for case in (floats, whole):
        names = candidates(tempra.build(case.model, device="cpu"))
        assert any(name.startswith("winograd") for name in names) == (case is floats)
    whole.check("cpu", 0)


def test_an_expansion_runs_with_its_depthwise_convolution(tmp_path):
    model = parse("""(float[2, 8, 50, 45] x) => (float[2, 8, 25, 23] y) {
        a = Conv(x, u)
        b = Conv(a, v, shift)
        c = HardSwish(b)
        d = Conv<group = 40, pads = [1, 1, 1, 1], strides = [2, 2]>(c, w)
        y = Conv(d, z)
    }""")
    shapes = {"u": (8, 8, 1, 1), "v": (40, 8, 1, 1), "w": (40, 1, 3, 3), "z": (8, 40, 1, 1)}
    for name, shape in {**shapes, "shift": (40,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(normal(*shape), name))
    # Layouts are chosen before layers are joined.
    layouts = [{"ban": "*", "layer": name, "layout": "plain"} for name in ("Conv_b", "Conv_d")]
    copies = {"ban": "*", "layer": "* to channels-*"}
    join = {"pin": "expand_depthwise", "layer": "Conv_b .. Conv_d"}
    with_rules(model, tmp_path, join, *layouts, copies).save(tmp_path / "m.tempra")
    engine, feed = tempra.load(tmp_path / "m.tempra"), {"x": normal(2, 8, 50, 45)}
    assert "expand_depthwise" in {layer["tactic"] for layer in engine.inspect()["layers"]}
    Oracle(model).check(feed, engine.run(feed), 1e-5)


def test_effort_0_runs_nothing_unless_times_are_wanted(tmp_path):
    case = Node("Conv", normal(1, 8, 9, 9), Weight(normal(8, 8, 3, 3)))
    for options in ({}, {"timing_cache": tmp_path / "times.json"}):
        engine = tempra.build(case.model, device="cpu", effort=0, **options)
        layers = engine.inspect()["layers"]
        times = [it["time_us"] for layer in layers for it in layer["candidates"]]
        assert any(time is not None for time in times) == bool(options)
        assert any(layer["tactic"].startswith("gemm") for layer in layers)
        Oracle(case.model).check(case.feed, engine.run(case.feed), 1e-5)


def test_ml_dtypes_waits_until_a_model_needs_it(tmp_path):
    for kind, number in [("float", 1), ("bfloat16", 16)]:
        model = parse(f"(float[2] x) => ({kind}[2] y) {{ y = Cast<to = {number}>(x) }}")
        onnx.save(model, tmp_path / f"{kind}.onnx")
    script = """
import sys, numpy, tempra
for kind in ("float", "bfloat16"):
    y = tempra.build(kind + ".onnx", device="cpu").run({"x": numpy.float32([1, -2])})["y"]
    print(y.dtype, y.astype(int), "ml_dtypes" in sys.modules)
"""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}{script}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines() == ["float32 [ 1 -2] False", "bfloat16 [ 1 -2] True"]
