"""Engines that move between devices and library versions, and that take new weights."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle
from tuning_support import (
    MODELS,
    Case,
    choices,
    command,
    forbid_timing,
    policy,
    precision_for,
    require_fake,
)

import tempra

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(params=MODELS)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def run(case, engine, precision, *flags, **environment):
    """Checks the outputs of `tempra run`, and gives its log."""
    np.save(case.folder / "x.npy", case.inputs["x"])
    files = ["-i", f"x={case.folder / 'x.npy'}", "-o", case.folder / "out.npz"]
    log = command("run", engine, *files, *flags, **environment).stderr
    case.check(np.load(case.folder / "out.npz"), precision)
    return log


def plans(engine):
    return json.loads(command("inspect", engine, "--json").stdout)["plans"]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_an_engine_moves_to_a_gpu_and_back(cuda, case, precision, tmp_path):
    travelled, native = tmp_path / "cpu.tempra", tmp_path / "gpu.tempra"
    command("build", case.path, "-o", travelled, "--precision", precision, "--effort", 0, **NO_GPU)
    options = {"device": cuda, "timing_cache": tmp_path / "times.json"}
    there = tempra.build(case.path, precision=precision, **options)
    there.save(native)
    moved = tempra.load(travelled, require_cache=True, **options)
    assert moved.pinning_policy().startswith(there.pinning_policy().removesuffix("\n]}\n"))
    assert choices(moved) == choices(there)
    case.check(moved.run(case.inputs), precision)
    assert "on cpu" in run(case, native, precision, "--effort", 0, **NO_GPU)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_moved_engine_finds_the_times_of_one_built_there(case, precision, tmp_path):
    fake = require_fake()
    flags = ["--device", "fake:1", "--timing-cache", tmp_path / "times.json", "--json"]
    there = command("inspect", case.path, "--precision", precision, "--effort", 0, *flags, **fake)
    tempra.build(case.path, device="cpu", precision=precision).save(tmp_path / "m.tempra")
    flags += ["--require-cache", "--effort", 0]
    moved = command("inspect", tmp_path / "m.tempra", *flags, **fake)
    assert json.loads(moved.stdout)["layers"] == json.loads(there.stdout)["layers"]


def test_a_plan_is_added_without_the_model(mlp_file, tmp_path):
    fake, path = require_fake(), tmp_path / "m.tempra"
    tempra.build(mlp_file, device="cpu").save(path)
    refusal = command("bench", path, "--device", "fake", "--no-retune", status=1, **fake).stderr
    assert all(words in refusal for words in ["no plan for fake 'Fake'", "only for cpu"])
    for _ in range(2):
        command("build", path, "--device", "fake", "-o", path, **fake)
    assert [plan["kind"] for plan in plans(path)] == ["fake", "cpu"]
    for device in ["fake", "cpu"]:
        command("bench", path, "--device", device, "--no-retune", "--runs", 1, **fake)
    assert "fixed" in command("build", path, "-o", path, "--precision", "fp16", status=2).stderr
    with pytest.raises(tempra.InvalidArgumentError, match="fixed"):
        tempra.build(path, precision="fp16")


def test_constraints_outlive_a_retune(mlp_file, tmp_path):
    fake, path = require_fake(), tmp_path / "m.tempra"
    rules = policy(tmp_path, {"ban": "packed"})
    tempra.build(mlp_file, device="cpu", tactics=rules).save(path)
    rules.unlink()

    def tactics(*flags, status=0):
        result = command("inspect", path, "--device=fake", "--json", *flags, status=status, **fake)
        return result.stderr if status else {tactic for _, tactic in choices(result.stdout)}

    assert tactics() == {"slow"}
    assert tactics("--tactics", policy(tmp_path)) == {"packed"}
    with pytest.raises(tempra.UnsupportedError, match="other constraints"):
        tempra.load(path, device="cpu", deterministic=True, retune=False)
    tempra.load(path, device="cpu", deterministic=True, progress=forbid_timing).save(path)
    assert len(plans(path)) == 1
    assert "not deterministic" in tactics(status=1)


def cudnn_installations():
    """A value of LD_LIBRARY_PATH for each version of cuDNN that can be found, the newest first."""
    folders = [Path(folder) / "nvidia" / "cudnn" / "lib" for folder in sys.path]
    folders += [Path("/usr/lib/x86_64-linux-gnu"), Path("/usr/local/cuda/lib64")]
    usual = os.environ.get("LD_LIBRARY_PATH", "")
    found = {}
    for path in [usual, *(f"{it}:{usual}" for it in folders if (it / "libcudnn.so.9").exists())]:
        for device in json.loads(command("devices", "--json", LD_LIBRARY_PATH=path).stdout):
            if version := device["libraries"].get("cudnn"):
                found.setdefault(tuple(map(int, version.split("."))), path)
    return [found[version] for version in sorted(found, reverse=True)]


def test_an_engine_runs_under_an_older_cudnn(cuda, tmp_path):
    installations = cudnn_installations()
    if len(installations) < 2:
        pytest.skip("needs two versions of cuDNN")
    newer, older = ({"LD_LIBRARY_PATH": installations[i]} for i in (0, -1))
    case, path = Case("convolutional", tmp_path), tmp_path / "m.tempra"
    flags = ["--device", cuda, "--precision", "fp16", "--effort", 1, "-o", path]
    rules = policy(tmp_path, {"pin": "cudnn.*", "layer": "spatial"})
    command("build", case.path, "--tactics", rules, *flags, **newer)
    assert "the layers that are affected" in run(case, path, "fp16", **older)
    before = json.loads(command("inspect", path, "--json").stdout)["layers"]
    after = json.loads(command("inspect", path, "--json", "--device", cuda, **older).stdout)
    untouched = [layer for layer in before if "cudnn" not in json.dumps(layer["candidates"])]
    assert any(layer in after["layers"] for layer in untouched)
    assert {layer["name"]: layer["tactic"] for layer in after["layers"]}["spatial"][:5] == "cudnn"

    command("build", case.path, "--tactic-sources", "-cudnn", *flags, **newer)
    run(case, path, "fp16", "--no-retune", **older)


@pytest.mark.parametrize("kind", MODELS)
def test_a_refit_times_nothing(target, kind, tmp_path):
    old, new = Case(kind, tmp_path), Case(kind, tmp_path, seed=1)
    precision = precision_for(target)
    engine = tempra.build(old.path, device=target, precision=precision, effort=1)
    engine.save(tmp_path / "m.tempra")
    refitted = tempra.refit(tmp_path / "m.tempra", new.model, progress=forbid_timing)
    assert refitted.inspect()["layers"] == engine.inspect()["layers"]
    new.check(refitted.run(new.inputs), precision)
    refitted.save(tmp_path / "m.tempra")
    tempra.refit(tmp_path / "m.tempra", old.path, retune=False).save(tmp_path / "m.tempra")
    old.check(tempra.load(tmp_path / "m.tempra", retune=False).run(old.inputs), precision)


def test_a_refit_keeps_the_plans_of_absent_devices(tmp_path):
    old, new = (Case("transformer", tmp_path, seed=seed, batch="n") for seed in (0, 1))
    fake, path = require_fake(), tmp_path / "m.tempra"
    tempra.build(old.path, device="cpu", shapes={"x": "1x64x128:1x64x128:2x64x128"}).save(path)
    command("build", path, "--device", "fake", "--effort", 0, "-o", path, **fake)
    assert (
        "tuning"
        not in command("build", path, "--refit", new.path, "-o", path, "--device=cpu").stderr
    )
    assert "on fake" in run(new, path, "fp32", "--no-retune", **fake)


@pytest.mark.parametrize("kind", MODELS)
def test_an_untrained_engine_takes_trained_weights(kind, tmp_path, capfd):
    untrained, trained = Case(kind, tmp_path), Case(kind, tmp_path, seed=1)
    norms = [node for node in untrained.model.graph.node if node.op_type == "LayerNormalization"]
    for weight in untrained.model.graph.initializer:
        if len(weight.dims) == 1 and weight.data_type == onnx.TensorProto.FLOAT:
            is_gain = any(weight.name == node.input[1] for node in norms)
            weight.raw_data = np.full(weight.dims, is_gain, np.float32).tobytes()
    tempra.build(untrained.model, device="cpu").save(tmp_path / "m.tempra")
    with pytest.raises(tempra.InvalidArgumentError, match="all zeros"):
        tempra.refit(tmp_path / "m.tempra", trained.path, retune=False)
    engine = tempra.refit(tmp_path / "m.tempra", trained.path)
    assert capfd.readouterr().err.count("tuning the layers that have changed") == 1
    trained.check(engine.run(trained.inputs), "fp32")


def test_another_architecture_is_refused(tmp_path):
    case, path = Case("transformer", tmp_path), tmp_path / "m.tempra"
    tempra.build(case.path, device="cpu", shapes={"x": (2, 64, 128)}).save(path)
    other_activation, other_skip = small_models.transformer(), small_models.transformer()
    next(node for node in other_activation.graph.node if node.name == "relu").op_type = "Tanh"
    next(node for node in other_skip.graph.node if node.name == "skip_again").input[0] = "x"
    for model, words in [
        (other_activation, "has relu of .* it has tanh of .* in node 'relu'"),
        (other_skip, "connected otherwise in node 'skip_again'"),
        (small_models.mlp(), "shapes"),
    ]:
        with pytest.raises(tempra.InvalidArgumentError, match=f"another architecture.*{words}"):
            tempra.refit(path, model)


def test_a_file_is_little_more_than_its_weights(tmp_path):
    weights = {f"w{i}": small_models.random(2048, 2048, seed=i) for i in range(4)}
    names = ["x", "a", "b", "c", "y"]
    nodes = [small_models.node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(4)]
    ends = ([small_models.value(name, small_models.FLOAT, [1, 2048])] for name in "xy")
    model = small_models.model(nodes, *ends, **weights)
    path = tmp_path / "m.tempra"
    tempra.build(model, device="cpu", precision="fp16", effort=0).save(path)
    stored = sum(weight.size * 2 for weight in weights.values())
    assert stored < path.stat().st_size < stored + 2**16


def test_profiles_from_python_and_the_command_line(mlp_file, tmp_path):
    ranges = ["1x24:2x24:4x24", "16x24:16x24:32x24"]
    engine = tempra.build(mlp_file, device="cpu", shapes=[{"x": it} for it in ranges])
    flags = [f"--shape=x={it}" for it in ranges]
    command("build", mlp_file, "--device", "cpu", *flags, "-o", tmp_path / "m.tempra")
    refitted = tempra.refit(tmp_path / "m.tempra", mlp_file)
    assert [profile["x"]["max"] for profile in engine.inspect()["profiles"]] == [[4, 24], [32, 24]]
    assert refitted.inspect()["profiles"] == engine.inspect()["profiles"]
    for each in (engine, refitted):
        for batch in (1, 4, 16, 32):
            inputs = {"x": small_models.random(batch, 24)}
            Oracle(mlp_file).check(inputs, each.run(inputs))
        with pytest.raises(tempra.InvalidArgumentError, match="profile"):
            each.run({"x": small_models.random(8, 24)})
