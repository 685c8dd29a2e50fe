"""Settings as people give them, and those of threads, libraries and precision."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import small_models
from oracle import Oracle, relative_error
from text_models import floats, parse

import tempra


def test_every_setting_has_a_test_of_its_effect():
    """In C++ that is one that sets it through Harness::effect_of, and here one with the mark."""
    files = [
        path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".cpp", ".py")
    ]
    tested = {
        name for path in files for name in re.findall(r'effect_of\("(\w+)"', path.read_text())
    }
    assert tested == set(tempra.settings())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_THREADS", "abc"),
        ("MAX_THREADS", "0"),
        ("MAX_HOST_BYTES", "-5"),
        ("MEMORY_FRACTION", "nan"),
        ("DEBUG", "2"),
    ],
)
def test_a_bad_variable_is_named(name, value, fresh):
    for line in ("config", "build mlp.onnx -o m.tempra"):
        assert f"TEMPRA_{name} takes" in fresh(line, status=1, **{f"TEMPRA_{name}": value}).stderr


def test_values_are_read_as_people_mean_them(fresh):
    given = {
        "max_device_bytes": "4G",
        "pool_size": " 4 GiB",
        "debug": "TRUE",
        "asynchronous": "off",
    }
    variables = {f"TEMPRA_{name.upper()}": value for name, value in given.items()}
    settings = json.loads(fresh("config --json", **variables).stdout)
    assert [settings[name]["value"] for name in given] == [str(4 << 30), str(4 << 30), "1", "0"]
    assert {settings[name]["source"] for name in given} == {"environment"}


def count_workers(graph, policy=None):
    """Prints how many threads the pool has once a large model has been built and run."""
    model = parse(f"(float[128, 512] x, float[512, 512] w) => (y) {{ y = {graph} }}")
    model.graph.initializer.append(small_models.numpy_helper.from_array(floats(512, 512), "w"))
    if policy:
        Path("policy.json").write_text(json.dumps({"rules": [policy]}))
    engine = tempra.build(model, device="cpu", effort=0, tactics=policy and "policy.json")
    Oracle(model).check({"x": floats(128, 512)}, engine.run({"x": floats(128, 512)}))
    names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
    print(names.count("tempra-cpu\n"))


@pytest.mark.effect_of("max_threads")
@pytest.mark.effect_of("threads_per_run")
def test_threads_keep_to_their_settings(fresh):
    for most, each, workers in [(5, "", 4), (5, 3, 2), (2, 7, 1)]:
        found = fresh(
            count_workers, "MatMul(x, w)", TEMPRA_MAX_THREADS=most, TEMPRA_THREADS_PER_RUN=each
        )
        assert int(found.stdout) == workers


@pytest.mark.effect_of("elementwise_threshold")
@pytest.mark.effect_of("reduction_threshold")
@pytest.mark.parametrize(
    ("graph", "kind"), [("Tanh(x)", "ELEMENTWISE"), ("Softmax(x)", "REDUCTION")]
)
def test_work_below_its_threshold_is_not_split(graph, kind, fresh):
    for threshold, splits in [(128 * 512, True), (128 * 512 + 1, False)]:
        found = fresh(
            count_workers, graph, TEMPRA_MAX_THREADS=2, **{f"TEMPRA_{kind}_THRESHOLD": threshold}
        )
        assert int(found.stdout) == splits


@pytest.fixture
def onednn():
    cpu = next(backend for backend in tempra.backends() if backend["kind"] == "cpu")
    if cpu["libraries"][0]["problem"]:
        pytest.skip("no oneDNN")


@pytest.mark.effect_of("blas_threads")
def test_a_library_keeps_to_its_threads(fresh, onednn):
    ban = {"ban": "*", "source": "own", "reason": "to see the library alone"}
    for asked, workers in [("", 3), (2, 1)]:
        found = fresh(
            count_workers, "MatMul(x, w)", ban, TEMPRA_MAX_THREADS=4, TEMPRA_BLAS_THREADS=asked
        )
        assert int(found.stdout) == workers


@pytest.mark.effect_of("allow_helpers")
@pytest.mark.effect_of("blas_fallback")
@pytest.mark.parametrize(("name", "value"), [("ALLOW_HELPERS", "no"), ("BLAS_FALLBACK", "yes")])
def test_libraries_can_be_left_out(name, value, monkeypatch, onednn):
    def offers_onednn():
        shapes = {"x": (1, 3, 64, 64)}
        report = tempra.build(
            small_models.convnet(), device="cpu", shapes=shapes, effort=0
        ).inspect()
        return any(
            "onednn" in it["tactic"] for layer in report["layers"] for it in layer["candidates"]
        )

    assert offers_onednn()
    monkeypatch.setenv(f"TEMPRA_{name}", value)
    assert not offers_onednn()


@pytest.mark.effect_of("precision_boost")
def test_a_boost_keeps_intermediates_in_fp32(target, monkeypatch, tmp_path):
    """A small product joins a large value, and is what is left when that is taken away again."""
    model = parse(
        """(float[8, 8] x, float[8, 8] large) => (y) {
        small = MatMul(x, x)  sum = Add(small, large)  top = ReduceMax<axes = [1]>(sum)
        y = Sub(sum, top)
    }""",
        opset=17,
    )
    inputs = {"x": floats(8, 8), "large": np.full((8, 8), 4000, np.float32)}
    (expected,) = Oracle(model).session.run(None, inputs)

    def error(engine):
        return relative_error(engine.run(inputs)["y"], expected)

    assert error(tempra.build(model, device=target, precision="fp16")) > 2e-2
    monkeypatch.setenv("TEMPRA_PRECISION_BOOST", "on")
    boosted = tempra.build(model, device=target, precision="fp16")
    assert error(boosted) < 2e-3
    assert "fp16" in {layer["precision"] for layer in boosted.inspect()["layers"]}
    monkeypatch.delenv("TEMPRA_PRECISION_BOOST")
    boosted.save(tmp_path / "m.tempra")
    assert error(tempra.refit(tmp_path / "m.tempra", model)) < 2e-3


def test_some_settings_are_fixed_once_a_device_is_open(fresh):
    def change_late():
        tempra.set_setting("cuda_malloc_heap_size", "16M")
        tempra.devices()
        tempra.set_setting("device_count", "opencl=0")
        tempra.build("mlp.onnx", device="cpu", effort=0)
        tempra.set_setting("cuda_malloc_heap_size", "16 MiB")
        fixed = [
            name for name, it in tempra.settings().items() if "Fixed once" in it["description"]
        ]
        values = ["cpu", "cuda:0=1G", "opencl=1", "1M", "1M"]
        for name, value in zip(fixed, values, strict=True):
            with pytest.raises(tempra.InvalidArgumentError, match=f"{name} cannot change"):
                tempra.set_setting(name, value)
        os.environ["TEMPRA_VISIBLE_DEVICES"] = "cpu"
        with pytest.raises(tempra.InvalidArgumentError, match="TEMPRA_VISIBLE_DEVICES cannot"):
            tempra.devices()

    fresh(change_late)
