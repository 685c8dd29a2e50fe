"""Random models, from ONNX through an engine file to a device's results.

`--graphs 0:10000` chooses the seeds.
"""

import subprocess

import numpy as np
import onnx
import pytest
from oracle import relative_error
from random_models import RandomModel

import tempra

COMMAND = tempra._core.library_path().resolve().parents[1] / "bin" / "tempra"
# A model's own rounding to fp16 gives up to 2e-3.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--graphs")
    usual = [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 30)) for seed in range(120)]
    metafunc.parametrize("seed", range(*map(int, chosen.split(":"))) if chosen else usual)


def errors_against_the_reference(model, folder, *options):
    onnx.save(model.onnx, folder / "random.onnx")
    command = [COMMAND, "check", folder / "random.onnx", *options]
    for name, array in model.feeds[-1].items():
        np.save(folder / f"{name}.npy", array)
        command += ["--input", f"{name}={folder / name}.npy"]
    result = subprocess.run(command, capture_output=True, text=True)
    table = result.stdout.rpartition("\n\n")[2].splitlines()[1:]
    rows = [line.split() for line in table[: len(model.onnx.graph.output)]]
    assert len(rows) == len(model.onnx.graph.output), result.stderr
    return {name: float(error) for name, error, _ in rows}


def test_random_graph(seed, device, tmp_path, monkeypatch, request):
    option = request.config.getoption
    if device == "opencl" and not option("--graphs") and seed >= (12 if option("--full") else 1):
        pytest.skip("OpenCL compiles too slowly for every seed")
    model = RandomModel(seed)
    precision = list(TOLERANCES)[seed % 2]
    # Tactics take turns, so that the losers run too. One build in five is tuned.
    if seed % 5 < 4:
        monkeypatch.setenv("TEMPRA_FIXED_TACTIC", str(seed % 5))
    sizes = list(zip(*(feed["x"].shape for feed in model.feeds), strict=True))
    limits = tuple(tuple(map(choose, sizes)) for choose in (min, lambda axis: axis[0], max))
    shapes = dict.fromkeys(model.feeds[0], limits) if seed % 3 else None

    path = tmp_path / "random.tempra"
    tempra.build(model.onnx, device=device, precision=precision, shapes=shapes).save(path)
    engine = tempra.load(path, device=device)
    for run in [*model.runs()] * 2:  # The second round replays what the first captured.
        outputs = engine.run(model.feeds[run])
        assert list(outputs) == [output.name for output in model.onnx.graph.output]
        for name, found in outputs.items():
            expected = model.exact[name][run]
            assert (name, found.dtype, found.shape) == (name, expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                assert relative_error(found, expected) <= TOLERANCES[precision], name
            else:
                np.testing.assert_array_equal(found, expected, name)

    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", str(seed % 4))
    options = ["--device", device, "--precision", precision]
    for name, error in errors_against_the_reference(model, tmp_path, *options).items():
        assert error <= TOLERANCES[precision], name
