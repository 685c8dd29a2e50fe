"""Building, saving, loading and running from Python."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle
from small_models import random

import tempra


@pytest.mark.parametrize("form", ["path", "str", "bytes", "proto", "external"])
def test_builds_from_every_form_of_model(form, mlp_file, tmp_path):
    external = tmp_path / "external.onnx"
    onnx.save(small_models.mlp(), external, save_as_external_data=True, size_threshold=0)
    model = {
        "path": mlp_file,
        "str": str(mlp_file),
        "bytes": mlp_file.read_bytes(),
        "proto": small_models.mlp(),
        "external": external,
    }[form]
    inputs = {"x": random(3, 24)}
    Oracle(mlp_file).check(inputs, tempra.build(model, device="cpu").run(inputs))


def test_describes_itself(mlp_engine, device):
    assert mlp_engine.device.partition(":")[0] == device
    [x] = mlp_engine.inputs
    assert (x.name, x.dtype, x.shape[0].name, x.shape[1]) == ("x", np.float32, "batch", 24)
    assert x.shape[0].max is None
    assert [output.name for output in mlp_engine.outputs] == ["scores", "hidden"]
    layers = mlp_engine.inspect()["layers"]
    assert {"first", "second", "softmax"} <= {name for layer in layers for name in layer["nodes"]}


@pytest.mark.parametrize("batch", [0, 1, 7, 300])
def test_any_size_runs_without_a_range(batch, mlp_engine, mlp_file):
    inputs = {"x": random(batch, 24)}
    Oracle(mlp_file).check(inputs, mlp_engine.run(inputs))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 5e-3)])
def test_one_engine_serves_its_range(precision, tolerance, device):
    model = small_models.convnet()
    shapes = {"x": ((1, 3, 4, 4), (2, 3, 16, 16), (5, 3, 33, 40))}
    engine = tempra.build(model, device=device, precision=precision, shapes=shapes)
    assert engine.inputs[0].shape[2] == tempra.Dim("height", 4, 16, 33)
    for shape in [*shapes["x"], (3, 3, 17, 9), (2, 3, 16, 16)]:
        inputs = {"x": random(*shape)}
        Oracle(model).check(inputs, engine.run(inputs), tolerance)
    with pytest.raises(tempra.InvalidArgumentError, match="33"):
        engine.run({"x": random(1, 3, 34, 8)})


@pytest.mark.parametrize("shape", [(5, 24), np.array([5, 24]), "5x24", "5x24:5x24:5x24"])
def test_one_shape_stands_for_all_three(shape, mlp_file):
    assert tempra.build(mlp_file, device="cpu", shapes={"x": shape}).inputs[0].shape == (5, 24)


def test_if_loop_and_nonzero(device, tmp_path):
    model = small_models.control_flow()
    tempra.build(model, device=device).save(tmp_path / "flow.tempra")
    engine, oracle = tempra.load(tmp_path / "flow.tempra", device=device), Oracle(model)
    for x in [random(9) + 1, random(33) - 1, np.zeros(4, np.float32)]:
        for steps in [0, 1, 5]:
            inputs = {"x": x, "steps": np.array(steps)}
            oracle.check(inputs, engine.run(inputs))


LOAD_AND_RUN = """
import json, sys, numpy as np, tempra
stages = []
engine = tempra.load("m.tempra", device=sys.argv[1], progress=lambda *step: stages.append(step))
np.savez("out.npz", **engine.run({"x": np.load("x.npy")}))
print(json.dumps({"stages": stages, "tactics": [x["tactic"] for x in engine.inspect()["layers"]]}))
"""


def test_a_new_process_loads_without_tuning(mlp_engine, device, tmp_path):
    x = random(4, 24)
    np.save(tmp_path / "x.npy", x)
    mlp_engine.save(tmp_path / "m.tempra")
    script = f"import sys; sys.path[:0] = {sys.path!r}\n{LOAD_AND_RUN}"
    printed = subprocess.check_output([sys.executable, "-c", script, device], cwd=tmp_path)
    tactics = [layer["tactic"] for layer in mlp_engine.inspect()["layers"]]
    assert json.loads(printed) == {"stages": [], "tactics": tactics}
    for name, expected in mlp_engine.run({"x": x}).items():
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[name], expected)


def test_many_threads_share_an_engine(mlp_engine, mlp_file):
    requests = [{"x": random(1 + seed % 5, 24, seed=seed)} for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(mlp_engine.run, requests))
    oracle = Oracle(mlp_file)
    for inputs, outputs in zip(requests, results, strict=True):
        oracle.check(inputs, outputs)


def test_outputs_and_contexts_outlive_their_engine(mlp_file, device):
    engine = tempra.build(mlp_file, device=device)
    context = engine.context()
    first, second = {"x": random(2, 24, seed=1)}, {"x": random(2, 24, seed=2)}
    kept = engine.run(first)
    del engine
    Oracle(mlp_file).check(second, context.run(second))
    del context
    Oracle(mlp_file).check(first, kept)


def test_profile_has_a_row_for_each_layer(mlp_engine):
    rows = mlp_engine.context().profile({"x": random(2, 24)})
    layers = mlp_engine.inspect()["layers"]
    assert [(row.name, row.tactic) for row in rows] == [(x["name"], x["tactic"]) for x in layers]


def test_progress_can_cancel_or_raise(mlp_file):
    with pytest.raises(tempra.CancelledError):
        tempra.build(mlp_file, device="cpu", progress=lambda *_: False)
    with pytest.raises(ZeroDivisionError):
        tempra.build(mlp_file, device="cpu", progress=lambda *_: 1 / 0)


def test_settings_record_their_source():
    before = tempra.settings()["log_level"]["value"]
    tempra.set_setting("log_level", "error")
    try:
        assert tempra.settings()["log_level"]["value"] == "error"
        assert tempra.settings()["log_level"]["source"] == "api"
    finally:
        tempra.set_setting("log_level", before)
    with pytest.raises(tempra.InvalidArgumentError, match="log_level"):
        tempra.set_setting("log_level", "shouting")
