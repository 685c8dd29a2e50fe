"""Random models, from ONNX through an engine file to a device's results."""

import pytest
from oracle import Oracle
from random_models import RandomModel

import tempra

# A model's own rounding to fp16 gives up to 2e-3.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def seeds(quick, full):
    return [pytest.param(n, marks=[pytest.mark.full] * (n >= quick)) for n in range(full)]


def check(seed, device, folder, monkeypatch):
    model = RandomModel(seed)
    precision = list(TOLERANCES)[seed % 2]
    # Tactics take turns, so that the losers run too. One build in five is tuned.
    if seed % 5 < 4:
        monkeypatch.setenv("TEMPRA_FIXED_TACTIC", str(seed % 5))
    sizes = list(zip(*(feed["x"].shape for feed in model.feeds), strict=True))
    limits = tuple(tuple(map(choose, sizes)) for choose in (min, lambda axis: axis[0], max))
    shapes = {"x": limits, "y": limits} if seed % 3 else None

    path = folder / "random.tempra"
    tempra.build(model.onnx, device=device, precision=precision, shapes=shapes).save(path)
    engine = tempra.load(path, device=device)
    oracle = Oracle(model.onnx, optimize=False)
    for feed in model.feeds * 2:  # The second round replays what the first captured.
        oracle.check(feed, engine.run(feed), TOLERANCES[precision])


@pytest.mark.parametrize("seed", seeds(30, 120))
def test_random_graph(seed, device, tmp_path, monkeypatch):
    check(seed, device, tmp_path, monkeypatch)


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_random_graph_on_generated_kernels(seed, tmp_path, monkeypatch):
    if not any(device["kind"] == "opencl" for device in tempra.devices()):
        pytest.skip("no opencl device")
    check(seed, "opencl", tmp_path, monkeypatch)
