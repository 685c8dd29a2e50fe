"""Operators that draw random numbers. Statistics are held to six standard errors."""

import numpy as np
import pytest
from text_models import build, floats, ints

import tempra

N = 40_000
NOISE = f"""() => (float[{N}] uniform, double[{N}] normal, float[{N}] other, float16[{N}] half) {{
    uniform = RandomUniform<shape = [{N}], low = 2.0, high = 6.0>()
    normal = RandomNormal<shape = [{N}], mean = 1.0, scale = 3.0, dtype = 11>()
    other = RandomNormalLike(uniform)
    half = RandomUniformLike<dtype = 10>(normal)
}}"""
MARGIN = 6 / np.sqrt(N)


def test_distributions_and_independence(device):
    engine = build(NOISE, device)
    runs = [engine.run({}) for _ in range(3)]
    uniform, normal, other, half = (x.astype(float) for x in runs[2].values())
    assert 2 <= uniform.min() < 2.01
    assert 5.99 < uniform.max() <= 6
    standard = [(uniform - 4) / np.sqrt(4 / 3), (normal - 1) / 3, other, (half - 0.5) * np.sqrt(12)]
    for values in standard:
        assert abs(values.mean()) < MARGIN
        assert abs(values.std() - 1) < MARGIN
    assert abs(np.mean(np.abs(other) < 1) - 0.6827) < MARGIN / 2
    others = [np.roll(other, 1), runs[0]["other"], runs[1]["other"]]
    assert np.abs(np.corrcoef(standard + others) - np.eye(7)).max() < MARGIN


def test_a_seed_or_determinism_repeats_the_stream_on_every_device(device, tmp_path):
    model = "() => (float[64] a, float[64] b) {{ a = RandomUniform<shape = [64]{}>() b = Neg(a) }}"

    def stream(engine):
        return np.array([engine.run({})["a"] for _ in range(3)])

    for seed, options in [(", seed = 5.0", {}), ("", {"deterministic": True})]:
        engine = build(model.format(seed), device, **options)
        engine.save(tmp_path / "noise.tempra")
        expected = stream(build(model.format(seed), "cpu", **options))
        assert len(np.unique(expected)) > 190
        np.testing.assert_array_equal(stream(engine), expected)
        np.testing.assert_array_equal(stream(tempra.load(tmp_path / "noise.tempra")), expected)
    free = [stream(build(model.format(""), device)) for _ in range(2)]
    assert np.mean(free[0] == free[1]) < 0.1


def test_each_trip_and_each_enqueued_run_draws_anew(device):
    model = """(int64 trips) => (float[t, 4] all) {
        all = Loop(trips, "") <body = b (int64 i, bool go) => (bool again, float[4] noise) {
            again = Identity(go)
            noise = RandomNormal<shape = [4], seed = 1.0>()
        }>
    }"""
    context = build(model, device).context()
    outputs = np.zeros((40, 5, 4), np.float32)
    events = [context.enqueue({"trips": ints(5)}, {"all": row}) for row in outputs]
    events[-1].wait()
    assert len(np.unique(outputs)) > 0.99 * outputs.size


def test_bernoulli_and_multinomial(device):
    model = f"""(float[3, n] p, float[2, 4] logits) => (bool[3, n] coins, int32[2, {N}] classes) {{
        coins = Bernoulli<dtype = 9>(p)
        classes = Multinomial<sample_size = {N}>(logits)
    }}"""
    weights = np.array([[0.1, 0.0, 0.6, 0.3], [0.0, 0.5, 0.5, 0.0]])
    with np.errstate(divide="ignore"):
        logits = np.log(weights).astype(np.float32) + 100
    p = np.float32([[0], [0.3], [1]]).repeat(N, 1)
    coins, classes = build(model, device).run({"p": p, "logits": logits}).values()
    assert (coins[0].any(), coins[2].all()) == (False, True)
    assert abs(coins[1].mean() - 0.3) < MARGIN / 2
    shares = np.array([np.bincount(row, minlength=4) / N for row in classes])
    np.testing.assert_allclose(shares, weights, atol=MARGIN / 2)
    np.testing.assert_array_equal(shares == 0, weights == 0)


@pytest.mark.parametrize(("ratio", "training"), [(0.25, True), (0.25, False), (0, True)])
def test_dropout(device, ratio, training):
    model = """(float[n] x, float ratio, bool training) => (float[n] y, bool[n] mask) {
        y, mask = Dropout<seed = 3>(x, ratio, training)
    }"""
    feed = {"x": floats(N), "ratio": np.float32(ratio), "training": np.array(training)}
    y, mask = build(model, device).run(feed).values()
    dropped = ratio * training
    assert abs(mask.mean() - (1 - dropped)) <= (MARGIN / 2 if dropped else 0)
    np.testing.assert_allclose(y, feed["x"] * mask / (1 - dropped), rtol=1e-6)
