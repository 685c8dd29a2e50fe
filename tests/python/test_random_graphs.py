"""Random models, from ONNX through an engine file to a device's results."""

import pytest
from oracle import relative_error
from random_models import RandomModel

import tempra

# A model's own rounding to fp16 gives up to 2e-3.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}
SEEDS = [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 30)) for seed in range(120)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, device, tmp_path, monkeypatch, request):
    if device == "opencl" and seed >= (12 if request.config.getoption("--full") else 1):
        pytest.skip("OpenCL compiles too slowly for every seed")
    model = RandomModel(seed)
    precision = list(TOLERANCES)[seed % 2]
    # Tactics take turns, so that the losers run too. One build in five is tuned.
    if seed % 5 < 4:
        monkeypatch.setenv("TEMPRA_FIXED_TACTIC", str(seed % 5))
    sizes = list(zip(*(feed["x"].shape for feed in model.feeds), strict=True))
    limits = tuple(tuple(map(choose, sizes)) for choose in (min, lambda axis: axis[0], max))
    shapes = {"x": limits, "y": limits} if seed % 3 else None

    path = tmp_path / "random.tempra"
    tempra.build(model.onnx, device=device, precision=precision, shapes=shapes).save(path)
    engine = tempra.load(path, device=device)
    for run in [*model.runs()] * 2:  # The second round replays what the first captured.
        outputs = engine.run(model.feeds[run])
        assert list(outputs) == [output.name for output in model.onnx.graph.output]
        for name, found in outputs.items():
            expected = model.exact[name][run]
            assert (name, found.dtype, found.shape) == (name, expected.dtype, expected.shape)
            assert relative_error(found, expected) <= TOLERANCES[precision], name
