"""Branches and loops that other engines get wrong."""

import numpy as np
import pytest
from text_models import agree, assert_same, build, floats, ints, parse

import tempra


def squeeze_if_one(source, result, axis):
    """As PyTorch exports `squeeze(axis)` for a size that varies."""
    return f"""
        {result}_shape = Shape({source})
        {result}_axis = Constant<value_ints = [{axis}]>()
        {result}_one = Constant<value_ints = [1]>()
        {result}_size = Gather({result}_shape, {result}_axis)
        {result}_flag = Equal({result}_size, {result}_one)
        {result} = If({result}_flag) <
            then_branch = t () => (float[] {result}_a) {{
                {result}_a = Squeeze({source}, {result}_axis) }},
            else_branch = e () => (float[] {result}_b) {{ {result}_b = Identity({source}) }}>
    """


def test_branches_of_different_ranks_as_an_output_and_as_an_operand(device):
    model = f"""(float[n, m] x) => (float[] y, float[] z, int64[] shape,
            float total, float[] same) {{
        {squeeze_if_one("x", "y", 1)}
        e = Exp(y)
        soft = Softmax(e)
        z = Add(soft, y)
        shape = Shape(z)
        total = ReduceSum<keepdims = 0>(z)
        same = Reshape(x, shape)
    }}"""
    feeds = [{"x": floats(*shape)} for shape in [(3, 1), (3, 2), (1, 1), (1, 4)]]
    engine = agree(model, device, *feeds)
    assert [info.shape is None for info in engine.outputs] == [True, True, False, False, True]


def test_ranks_that_depend_on_data(device):
    model = """(bool flag, float[2, 3] x) => (float[] y) {
        picked = If(flag) <then_branch = t () => (float[] a) { a = ReduceMax<keepdims = 0>(x) },
                           else_branch = e () => (float[] b) { b = Transpose(x) }>
        y = Mul(picked, picked)
    }"""
    agree(model, device, *({"flag": np.array(flag), "x": floats(2, 3)} for flag in (True, False)))


def test_a_rank_that_a_later_node_refuses_fails_only_the_runs_that_have_it(device):
    model = f"""(float[n, m, 3] x) => (float[] y) {{
        {squeeze_if_one("x", "rows", 1)}
        y = Gemm<transB = 1>(rows, rows)
    }}"""
    engine = agree(model, device, {"x": floats(4, 1, 3)})
    assert len(engine.outputs[0].shape) == 2
    with pytest.raises(tempra.InvalidArgumentError, match="Gemm"):
        engine.run({"x": floats(4, 2, 3)})


def test_many_such_branches_make_an_engine_of_linear_size():
    def layers(count):
        steps = "".join(
            squeeze_if_one(f"x{i}", f"s{i}", -1) + f"x{i + 1} = Mul(s{i}, x0)" for i in range(count)
        )
        model = f"(float[n, m] x0) => (float[] x{count}) {{ {steps} }}"
        engine = agree(model, "cpu", {"x0": floats(1, 1)}, {"x0": floats(2, 3)})
        return len(engine.inspect()["layers"])

    assert layers(12) <= 3 * layers(5)
    steps = "".join(squeeze_if_one(f"x{i}", f"x{i + 1}", 0) for i in range(4))
    shapes = [(1, 1, 1, 1, 2), (1, 1, 3, 1, 2), (2, 1, 1, 1, 2)]
    model = f"(float[a, b, c, d, 2] x0) => (float[] x4) {{ {steps} }}"
    agree(model, "cpu", *({"x0": floats(*shape)} for shape in shapes))


def test_a_loop_with_a_condition_and_no_trip_count(device):
    model = """(float[2] x) => (float[2] y, float[n] sums) {
        ten = Constant<value_float = 10.0>()
        first = ReduceSum<keepdims = 0>(x)
        start = Less(first, ten)
        y, sums = Loop("", start, x) <body = b (int64 i, bool go, float[2] v)
                => (bool again, float[2] next, float sum) {
            one = Constant<value_float = 1.0>()
            next = Add(v, one)
            sum = ReduceSum<keepdims = 0>(next)
            again = Less(sum, ten)
        }>
    }"""
    engine = build(model, device)
    for start, end, sums in [([2.2, 3.3], [5.2, 6.3], [7.5, 9.5, 11.5]), ([9, 9], [9, 9], [])]:
        outputs = engine.run({"x": np.float32(start)})
        assert_same(list(outputs.values()), [np.float32(end), np.float32(sums)])


COUNTED = """(float[n] x, int64 trips, bool start) => (float[n] y, float[t, n] all) {
    y, all = Loop(trips, start, x) <body = b (int64 i, bool go, float[n] v)
            => (bool again, float[n] next, float[n] seen) {
        again = Identity(go)
        step = Cast<to = 1>(i)
        next = Add(v, step)
        seen = Neg(v)
    }>
}"""


def test_loops_of_no_trips_and_of_a_thousand(device):
    engine = build(COUNTED, device)
    x = np.float32([1, 2, 3])
    for trips, start in [(0, True), (-3, True), (7, False), (1000, True), (1, True)]:
        made = max(trips, 0) * start
        rows = x + np.cumsum([0, *range(made)], dtype=np.float32)[:, None]
        outputs = engine.run({"x": x, "trips": ints(trips), "start": np.array(start)})
        assert_same(list(outputs.values()), [rows[-1], -rows[:-1]])


def test_a_carried_value_changes_rank(device):
    model = """(float[2, 3] x, int64 trips) => (float[] y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[] v)
                => (bool again, float[] next) {
            again = Identity(go)
            line = Constant<value_ints = [-1]>()
            flat = Reshape(v, line)
            next = Concat<axis = 0>(flat, flat)
        }>
    }"""
    agree(model, device, *({"x": floats(2, 3), "trips": ints(trips)} for trips in (0, 1, 3)))


@pytest.mark.parametrize("lengths", [None, [4, 1, 2]])
def test_scan_of_opset_8_has_a_batch_and_lengths(device, lengths):
    given = ("int64[b] lengths, ", "lengths") if lengths else ("", '""')
    model = f"""({given[0]}float[b, 2] start, float[b, t, 2] x, float[b, t, 2] z)
            => (float[b, 2] last, float[b, t, 2] all) {{
        last, all = Scan({given[1]}, start, x, z) <num_scan_inputs = 2, directions = [0, 1],
            body = b (float[2] sum, float[2] p, float[2] q) => (float[2] next, float[2] seen) {{
                product = Mul(p, q)
                next = Add(sum, product)
                seen = Neg(next)
            }}>
    }}"""
    feed = {"start": floats(3, 2), "x": floats(3, 4, 2), "z": floats(3, 4, 2) + 1}
    agree(parse(model, 8), device, feed | ({"lengths": ints(lengths)} if lengths else {}))


def test_a_squeeze_with_no_axes_drops_whichever_sizes_are_one(device):
    model = "(float[a, 1, b] x) => (float[] y) { s = Squeeze(x) y = Neg(s) }"
    agree(model, device, *({"x": floats(a, 1, b)} for a in (1, 3) for b in (0, 1, 2)))


def test_a_branch_that_is_invalid_at_these_sizes_fails_only_when_taken(device):
    model = """(bool flag, float[2, 3] x) => (float[] y) {
        y = If(flag) <then_branch = t () => (float[] a) { a = Neg(x) },
                      else_branch = e () => (float[] b) { b = MatMul(x, x) }>
    }"""
    engine, x = build(model, device), floats(2, 3)
    assert_same(engine.run({"flag": np.array(True), "x": x})["y"], -x)
    with pytest.raises(tempra.InvalidArgumentError, match="MatMul"):
        engine.run({"flag": np.array(False), "x": x})


@pytest.mark.parametrize(("trips", "again"), [('""', "Less(item, ten)"), ("many", "Identity(go)")])
def test_a_bad_index_ends_a_loop(target, trips, again):
    model = f"""(float[n] x, int64 many) => (float y) <bool start = {{1}}, float ten = {{10}}> {{
        y = Loop({trips}, start, ten) <body = b (int64 i, bool go, float last)
                => (bool again, float item) {{
            [lookup] item = Gather(x, i)
            again = {again}
        }}>
    }}"""
    engine = build(model, target)
    with pytest.raises(tempra.InvalidArgumentError, match=r"lookup.*out of range"):
        engine.run({"x": floats(2), "many": ints(2**30)})
    assert engine.run({"x": np.float32([1, 20]), "many": ints(2)})["y"] == 20


def test_fp16_keeps_what_ends_a_loop_exact(target):
    model = """(float x) => (float y) <bool start = {1}, float one = {1}, float end = {3000}> {
        y = Loop("", start, x) <body = b (int64 i, bool go, float v) => (bool again, float next) {
            next = Add(v, one)
            again = Less(next, end)
        }>
    }"""
    agree(model, target, {"x": np.array(2000, np.float32)}, precision="fp16")
