"""The memory that an engine states, the limits on it, and giving it back."""

import gc
import re

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle
from small_models import random
from text_models import parse

import tempra


def encoder():
    """x[batch, length, 64] through attention, a norm and two products."""
    model = parse("""(float[batch, length, 64] x) => (y)
        <int64[4] split = {0, 0, 2, 32}, int64[3] merge = {0, 0, 64}> {
        p = MatMul(x, w)  h = Reshape(p, split)
        q = Transpose<perm = [0, 2, 1, 3]>(h)  k = Transpose<perm = [0, 2, 3, 1]>(h)
        s = MatMul(q, k)  a = Softmax(s)  o = MatMul(a, q)
        t = Transpose<perm = [0, 2, 1, 3]>(o)  m = Reshape(t, merge)  r = Add(m, x)
        n = LayerNormalization(r, scale)  u = MatMul(n, up)  g = Gelu(u)  y = MatMul(g, down)
    }""")
    for name, shape in {"w": (64, 64), "scale": (64,), "up": (64, 256), "down": (256, 64)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random(*shape) / 8, name))
    return model


RANGES = {
    "encoder": (encoder, ((1, 1, 64), (2, 32, 64), (6, 150, 64))),
    "convnet": (small_models.convnet, ((1, 3, 8, 8), (2, 3, 32, 32), (5, 3, 90, 70))),
}


@pytest.fixture(scope="module", params=RANGES)
def ranged(request, target, tmp_path_factory):
    make, shapes = RANGES[request.param]
    path = tmp_path_factory.mktemp("ranged") / "m.tempra"
    tempra.build(make(), device=target, shapes={"x": shapes}).save(path)
    return path, make(), shapes


def test_runs_never_pass_the_stated_memory(ranged):
    path, model, (least, _, most) = ranged
    stated = tempra.inspect(path)["memory"]
    assert stated["total"] == stated["weights"] + stated["arena"] + stated["buffers"]
    gc.collect()
    tempra.trim()
    engine, oracle = tempra.load(path), Oracle(model)
    before = tempra.memory_stats(engine.device)["in_use"] - stated["weights"]
    context = engine.context()
    sizes = np.random.default_rng(0).integers(least, most, size=(1000, len(most)), endpoint=True)
    for turn, shape in enumerate([*sizes, most, least]):
        inputs = {"x": random(*shape)}
        outputs = context.run(inputs)
        if turn % 50 == 0:
            for event in [
                context.enqueue(inputs, {"y": np.empty_like(outputs["y"])}) for _ in range(4)
            ]:
                event.wait()
            oracle.check(inputs, outputs)
    assert stated["weights"] + stated["arena"] <= engine.memory_stats()["peak"] <= stated["total"]
    assert tempra.memory_stats(engine.device)["peak"] - before <= stated["total"]


def test_a_limit_that_is_too_small_says_what_is_needed(ranged, target):
    path, model, shapes = ranged
    total = tempra.inspect(path)["memory"]["total"]
    attempts = [
        lambda limit: tempra.load(path, memory_limit=limit, retune=False),
        lambda limit: tempra.load(path, memory_limit=limit),
        lambda limit: tempra.build(
            model, device=target, shapes={"x": shapes}, memory_limit=limit, effort=0
        ),
    ]
    for attempt in attempts:
        with pytest.raises(tempra.OutOfMemoryError, match=r"needs .* for its weights"):
            attempt(4096)
    with pytest.raises(tempra.OutOfMemoryError) as refusal:
        attempts[0](4096)
    assert attempts[0](int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1]))
    inputs = {"x": random(*shapes[2])}
    Oracle(model).check(inputs, attempts[0](total).run(inputs))


def test_a_devices_limit_says_so_too(ranged, target, fresh, tmp_path):
    def load_and_build(path, device, setting, shapes):
        tempra.set_setting(setting, "100K")
        with pytest.raises(tempra.OutOfMemoryError, match=r"needs .* bytes.* is 100\.0 KiB"):
            tempra.load(path, retune=False)
        with pytest.raises(tempra.OutOfMemoryError, match=r"needs .* for its weights"):
            tempra.build("m.onnx", device=device, shapes={"x": shapes})
        assert tempra.memory_stats(device)["in_use"] == 0
        tempra.set_setting(setting, tempra.inspect(path)["memory"]["total"] * 105 // 100)
        tempra.load(path, retune=False).run({"x": random(*shapes[2])})
        x = {"x": random(3, 24)}
        tempra.set_setting(setting, "64M")
        Oracle("mlp.onnx").check(x, tempra.build("mlp.onnx", device=device).run(x))

    path, model, shapes = ranged
    onnx.save(model, tmp_path / "m.onnx")
    fresh(
        load_and_build,
        str(path),
        target,
        "max_host_bytes" if target == "cpu" else "max_device_bytes",
        shapes,
    )


def test_trim_gives_memory_back_after_a_large_run(target, fresh):
    def grow_and_trim(device):
        def held():
            """By the driver's count, or the system's."""
            if device != "cpu":
                it = tempra.memory_stats(device)
                return it["reserved"] + it["external"]
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * 4096

        model = parse(
            "(float[n, 256] x) => (y) { a = Softmax(x) b = Softmax<axis=0>(a) y = ReduceMax(b) }"
        )
        engine = tempra.build(model, device=device, effort=0)
        context = engine.context()
        small, large = {"x": random(4, 256)}, {"x": np.ones((100_000, 256), np.float32)}
        for runner, trim in [(engine, engine.trim), (context, context.trim), (engine, tempra.trim)]:
            runner.run(large)
            runner.run(small)
            before = held()
            assert tempra.memory_stats(device)["reserved"] > 100e6
            trim()
            after = tempra.memory_stats(device)
            assert max(after["reserved"], after["peak"]) <= 8 << 20
            assert held() < before - 90e6
            Oracle(model).check(small, runner.run(small))

    fresh(grow_and_trim, target)


def test_sizes_with_no_range_have_no_total(mlp_engine):
    assert set(mlp_engine.inspect()["memory"]) == {"weights", "arena"}


def test_a_context_works_in_the_callers_memory(mlp_file):
    engine, x = tempra.build(mlp_file, device="cpu", effort=0), {"x": random(300, 24)}
    weights = engine.memory_stats()["in_use"]
    arena, given = np.zeros(1 << 20, np.uint8), []

    def allocator(size):
        given.append(np.empty(size, np.uint8))
        return given[-1]

    outputs = engine.context(arena=arena, allocator=allocator).run(x)
    assert arena.any()
    assert any(np.shares_memory(outputs["scores"], memory) for memory in given)
    given.clear()
    Oracle(mlp_file).check(x, outputs)
    assert engine.memory_stats()["peak"] == weights
    with pytest.raises(tempra.OutOfMemoryError, match="ZeroDivisionError"):
        engine.context(allocator=lambda size: size // 0).run(x)
