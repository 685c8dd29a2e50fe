"""Reproducible builds, the policy and the selector, on real back ends."""

import json
import signal
import subprocess
import sys
from hashlib import sha1

import numpy as np
import pytest
import small_models
from oracle import Oracle
from tuning_support import (
    MODELS,
    TOLERANCES,
    Case,
    assert_same_bytes,
    choices,
    command,
    forbid_timing,
    policy,
    precision_for,
)

import tempra

REPEAT = """
import hashlib, sys, numpy, tempra
engine, inputs = tempra.load(sys.argv[1], retune=False), {"x": numpy.load(sys.argv[2])}
for _ in range(50):
    print(hashlib.sha1(b"".join(it.tobytes() for it in engine.run(inputs).values())).hexdigest())
"""


@pytest.fixture(params=MODELS)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """For the tests in which it does not matter who timed what."""
    return tmp_path_factory.mktemp("times") / "times.json"


@pytest.fixture
def build(target, shared_cache):
    """Builds a case, and checks the engine's outputs."""

    def run(case, precision=None, **options):
        precision = precision or precision_for(target)
        options = {"timing_cache": shared_cache, "effort": 1, **options}
        engine = tempra.build(case.path, device=target, precision=precision, **options)
        case.check(engine.run(case.inputs), precision)
        return engine

    return run


def test_rebuilds_and_runs_give_the_same_bits(target, case, tmp_path):
    cache, first, second = (tmp_path / name for name in ["times.json", "1.tempra", "2.tempra"])
    precision = precision_for(target)
    flags = ["--device", target, "--precision", precision, "--deterministic"]
    flags += ["--timing-cache", cache]
    command("build", case.path, "-o", first, *flags)
    times = cache.read_bytes()
    flags.append("--require-cache")
    command("build", case.path, "-o", second, *flags, TEMPRA_CACHE_DIR=str(tmp_path / "empty"))
    assert_same_bytes(first, second)
    assert cache.read_bytes() == times

    # In fresh processes, as this one may have other libraries loaded.
    np.save(tmp_path / "x.npy", case.inputs["x"])
    script = [sys.executable, "-c", REPEAT, first, tmp_path / "x.npy"]
    digests = subprocess.check_output(script, text=True).split()
    command("run", second, "-i", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "out.npz")
    outputs = np.load(tmp_path / "out.npz")
    case.check(outputs, precision)
    assert digests == [sha1(b"".join(it.tobytes() for it in outputs.values())).hexdigest()] * 50


def test_a_ranged_engine_rebuilds_the_same(target, build, tmp_path):
    case = Case("transformer", tmp_path, batch="batch")
    options = {"shapes": {"x": "1x64x128:2x64x128:4x64x128"}, "timing_cache": tmp_path / "t.json"}
    build(case, **options).save(tmp_path / "1.tempra")
    build(case, progress=forbid_timing, **options).save(tmp_path / "2.tempra")
    assert_same_bytes(tmp_path / "1.tempra", tmp_path / "2.tempra")


def sweep_tactics(capfd, make_engine, check, start=0, step=1):
    """Builds with each fixed tactic until past the longest list, and gives the tactics that ran."""
    ran, index, longest = set(), start, start + 1
    try:
        while index < longest + step:
            tempra.set_setting("fixed_tactic", index)
            engine = make_engine()
            log = capfd.readouterr().err
            assert "fixed_tactic is" in log and "the fixed tactic" not in log, log
            layers = engine.inspect()["layers"]
            try:
                check(engine)
            except AssertionError as error:
                raise AssertionError(f"at fixed_tactic {index}: {choices(engine)}") from error
            ran |= {layer["tactic"] for layer in layers}
            for layer in layers:
                reasons = [candidate["rejected"] or "" for candidate in layer["candidates"]]
                longest = max(longest, sum("slower on their own" not in why for why in reasons))
            index += step
    finally:
        tempra.set_setting("fixed_tactic", "")
    return ran


@pytest.mark.parametrize("half", [0, 1])
def test_every_fixed_tactic_is_right(target, case, half, capfd):
    precision = precision_for(target)
    ran = sweep_tactics(
        capfd,
        lambda: tempra.build(case.path, device=target, precision=precision),
        lambda engine: case.check(engine.run(case.inputs), precision),
        half,
        2,
    )
    assert len(ran) > 3


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv3", "vit", "bert", "minilm", "whisper"])
def test_every_fixed_tactic_is_right_on_the_suite(target, name, model_folder, capfd):
    from bench import models

    inputs, path = models.make_inputs(name, 1), model_folder / f"{name}-b1-dynamo.onnx"
    if not path.exists():
        models.export(models.make_model(name), inputs, path)
    arrays = {key: tensor.numpy() for key, tensor in inputs.items()}
    oracle, precision = Oracle(path), precision_for(target)
    sweep_tactics(
        capfd,
        lambda: tempra.build(path, device=target, precision=precision),
        lambda engine: oracle.check(arrays, engine.run(arrays), TOLERANCES[precision]),
    )


def test_written_pins_decide_a_build_with_no_cache(case, build, tmp_path):
    def slowest_first(layer, candidates):
        timed = [candidate for candidate in candidates if candidate.time_us is not None]
        return sorted(timed, key=lambda candidate: -candidate.time_us)[:2]

    engine = build(case, selector=slowest_first)
    engine.save(tmp_path / "m.tempra")
    pins = command("inspect", tmp_path / "m.tempra", "--pins").stdout
    assert pins == engine.pinning_policy()
    (tmp_path / "pins.json").write_text(pins)
    pinned = build(case, tactics=tmp_path / "pins.json", timing_cache=None)
    assert choices(pinned) == choices(engine)
    assert pinned.pinning_policy() == pins


def test_each_candidate_has_a_time_or_a_reason(case, build, tmp_path):
    name, tactic = next(
        (layer["name"], layer["tactic"])
        for layer in build(case).inspect()["layers"]
        if len(layer["candidates"]) > 1
    )
    engine = build(case, tactics=policy(tmp_path, {"ban": tactic, "layer": name}))
    assert (name, tactic) not in choices(engine)
    for layer in engine.inspect()["layers"]:
        for candidate in layer["candidates"]:
            assert candidate["time_us"] is not None or candidate["rejected"]
    engine.save(tmp_path / "m.tempra")
    listing = command("inspect", tmp_path / "m.tempra", "--candidates").stdout
    assert listing.count("chosen") == len(choices(engine))


def test_without_its_own_tensor_core_kernels(cuda, case, tmp_path):
    rules = policy(tmp_path, {"ban": "hopper.*"}, {"ban": "attention.hopper.*"})
    engine = tempra.build(case.path, device=cuda, precision="fp16", tactics=rules, effort=1)
    case.check(engine.run(case.inputs), "fp16")
    assert not [tactic for _, tactic in choices(engine) if "hopper" in tactic]


def test_the_edges_of_a_version_range(target, build, tmp_path):
    device = next(device for device in tempra.devices() if device["kind"] == target)
    library = {"cuda": "cudnn", "cpu": "oneDNN"}[target]
    if library not in device["libraries"]:
        pytest.skip(f"no {library}")
    parts = [*device["libraries"][library].split("."), "0", "0"]
    at, above = ".".join(parts[:3]), ".".join([*parts[:3], "1"])
    case = Case("convolutional", tmp_path)
    for edges, holds in [
        ({"from": at}, True),
        ({"from": above}, False),
        ({"before": at}, False),
        ({"before": above}, True),
    ]:
        rule = {"ban": "*", "source": library, "library": library, **edges}
        report = json.dumps(build(case, "fp32", tactics=policy(tmp_path, rule)).inspect()["layers"])
        assert ("banned by rule 1" in report) == holds, edges


def test_a_banned_conversion_is_avoided(build, tmp_path):
    case = Case("convolutional", tmp_path)
    stem = {
        "pin": "*",
        "layer": "stem",
        "layout": ["channels_last", "plain", "plain", "channels_last"],
    }
    assert "x to channels-last" in dict(
        choices(build(case, "fp32", tactics=policy(tmp_path, stem)))
    )
    ban = {"ban": "*", "layer": "* to channels-*"}
    names = dict(choices(build(case, "fp32", tactics=policy(tmp_path, ban))))
    assert not [name for name in names if "to channels" in name]
    with pytest.raises(tempra.UnsupportedError, match=r"x to channels-last.*rule 2"):
        build(case, "fp32", tactics=policy(tmp_path, stem, ban))


def test_banning_every_candidate_names_the_layer_and_the_rule(build, tmp_path):
    rules = policy(tmp_path, {"ban": "*", "node": "softmax"})
    with pytest.raises(tempra.UnsupportedError, match=r"rule 1 of the policy \(a trial\)") as error:
        build(Case("transformer", tmp_path), tactics=rules)
    assert f"layer '{error.value.node}'" in str(error.value)


def test_a_selector_in_python(build, tmp_path):
    class LastTimed:
        def __init__(self):
            self.allowed, self.told = [], None

        def select(self, layer, candidates):
            if " .. " in layer.name:
                return []
            timed = [candidate for candidate in candidates if candidate.time_us is not None]
            self.allowed.append((layer.name, timed[-1]))
            return timed[-1:]

        def report(self, told):
            self.told = told

    selector = LastTimed()
    engine = build(Case("convolutional", tmp_path), selector=selector)
    assert [(layer.name, chosen.tactic) for layer, chosen in selector.told] == choices(engine)
    for layer, chosen in selector.told:
        assert (layer.name, chosen) in selector.allowed
    layer, chosen = next(choice for choice in selector.told if choice.layer.name == "spatial")
    assert "spatial" in layer.nodes
    assert (layer.outputs[0].shape, layer.outputs[0].strides) == ((2, 64, 8, 8), (4096, 64, 8, 1))
    strides = {"plain": (4096, 64, 8, 1), "channels_last": (4096, 1, 512, 64)}
    assert chosen.outputs[0].strides == strides[chosen.outputs[0].layout]


def test_a_selectors_mistakes_reach_the_caller(mlp_file):
    def raises(layer, candidates):
        raise KeyError(layer.name)

    for selector, error, words in [
        (raises, KeyError, "first"),
        (lambda layer, candidates: [], tempra.UnsupportedError, "'first'.*selector"),
        (lambda layer, candidates: None, tempra.InvalidArgumentError, "some of the candidates"),
        (lambda layer, candidates: [0], tempra.InvalidArgumentError, "some of the candidates"),
        ("fastest", tempra.InvalidArgumentError, "selector"),
    ]:
        with pytest.raises(error, match=words):
            tempra.build(mlp_file, device="cpu", selector=selector)


def test_libraries_and_workspace_can_be_withheld(case, build):
    engine = build(case, tactic_sources="own", workspace="1M", threads=1)
    for layer in engine.inspect()["layers"]:
        assert not layer["tactic"].startswith(("cudnn", "cublas", "onednn"))
        chosen = next(it for it in layer["candidates"] if it["tactic"] == layer["tactic"])
        assert chosen["workspace"] <= 2**20
    constraints = engine.inspect()["plans"][0]["constraints"]
    assert constraints == {"workspace": 2**20, "tactic_sources": "own"}


def test_the_workspace_is_capped_at_the_top_of_a_range():
    ends = ([small_models.value(name, small_models.FLOAT, [1, "n"])] for name in "xy")
    model = small_models.model([small_models.node("Softmax", ["x"], ["y"])], *ends)

    def layers(most, workspace):
        shapes = {"x": f"1x1:1x64:1x{most}"}
        engine = tempra.build(model, device="cpu", threads=1, shapes=shapes, workspace=workspace)
        return len(choices(engine))

    # The one kernel for a softmax keeps a whole row.
    assert layers(128, "1M") == layers(2**20, None) == 1 < layers(2**20, "1M")


def test_ctrl_c_keeps_what_was_timed(mlp_file, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("timing", 1):
            signal.raise_signal(signal.SIGINT)

    totals = []
    options = {"device": "cpu", "timing_cache": tmp_path / "times.json"}
    with pytest.raises(KeyboardInterrupt):
        tempra.build(mlp_file, progress=interrupt, **options)
    assert len(json.loads(options["timing_cache"].read_text())["entries"]) == 1
    tempra.build(mlp_file, progress=lambda stage, _, n: totals.append((stage, n)), **options)
    entries = json.loads(options["timing_cache"].read_text())["entries"]
    assert {n for stage, n in totals if stage == "timing"} == {len(entries) - 1}


@pytest.mark.parametrize(
    "options",
    [{"effort": 4}, {"time_limit": 0}, {"workspace": -1}, {"deterministic": "yes"}, {"efort": 1}],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_option_is_named(mlp_file, options):
    with pytest.raises(tempra.InvalidArgumentError, match=next(iter(options))):
        tempra.build(mlp_file, device="cpu", **options)
