"""Sequences and optionals, inside a model and at its edge."""

import numpy as np
import pytest
from text_models import agree, assert_same, build, floats, ints, parse

import tempra

RAGGED = [floats(2, 3), floats(0, 3), floats(4, 3), floats(1, 3)]
EVEN = [floats(2, 3), floats(2, 3) + 1, floats(2, 3) - 1]
MIXED = [floats(), floats(2, 3), floats(4), floats(1, 0, 2)]

EDITS = """({} s, float[2, 3] x, int64 at) => (seq(float[]) more, seq(float[]) fewer,
        seq(float[]) ends, float[] item, int64 count) {{
    more = SequenceInsert(s, x, at)
    fewer = SequenceErase(s, at)
    longer = SequenceInsert(s, x)
    zero = Constant<value_int = 0>()
    rest = SequenceErase(longer, zero)
    both = SequenceInsert(rest, x, zero)
    ends = SequenceErase(both)
    picked = SequenceAt(s, at)
    item = Neg(picked)
    count = SequenceLength(more)
}}"""


@pytest.mark.parametrize(
    ("kind", "items"),
    [("seq(float[2, 3])", EVEN), ("seq(float[n, 3])", RAGGED), ("seq(float[])", MIXED)],
    ids=["even", "ragged", "mixed"],
)
def test_editing_a_sequence_that_is_an_input(device, kind, items):
    feeds = [{"s": items, "x": floats(2, 3) * 7, "at": ints(at)} for at in (0, 1, 2, -1, -3)]
    engine = agree(EDITS.format(kind), device, *feeds)
    for at in (len(items), -len(items) - 1, 2**40):
        with pytest.raises(tempra.InvalidArgumentError, match=r"position|index"):
            engine.run({**feeds[0], "at": ints(at)})


def test_a_list_of_known_length_takes_positions_from_data(device):
    model = """(float[n, 3] a, float[2, 3] b, int64 at) => (float[] item, seq(float[]) fewer) {
        s = SequenceConstruct(a, b, a)
        item = SequenceAt(s, at)
        fewer = SequenceErase(s, at)
    }"""
    agree(
        model, device, *({"a": a, "b": EVEN[1], "at": ints(at)} for a in RAGGED for at in (1, -1))
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_joining_items_of_different_lengths(device, axis):
    model = f"(seq(float[a, b, c]) s) => (float[] y) {{ y = ConcatFromSequence<axis = {axis}>(s) }}"

    def item(length):
        shape = [2, 3, 4]
        shape[axis] = length
        return floats(*shape)

    feeds = [{"s": [item(n) for n in lengths]} for lengths in ([1], [0, 2, 0, 0, 5, 1, 0], [0, 0])]
    engine = agree(model, device, *feeds)
    with pytest.raises(tempra.InvalidArgumentError, match="only along the axis"):
        engine.run({"s": [floats(2, 3, 4), floats(3, 4, 5)]})
    with pytest.raises(tempra.InvalidArgumentError, match="must not be empty"):
        engine.run({"s": []})


@pytest.mark.parametrize("kind", ["seq(float[2, 3])", "seq(float[n, m])", "seq(float[])"])
def test_stacking_and_joining_items_of_one_shape(device, kind):
    model = f"""({kind} s) => (float[] first, float[] last, float[] along) {{
        first = ConcatFromSequence<axis = 0, new_axis = 1>(s)
        last = ConcatFromSequence<axis = -1, new_axis = 1>(s)
        along = ConcatFromSequence<axis = 1>(s)
    }}"""
    agree(model, device, {"s": EVEN}, {"s": EVEN[:1]})


@pytest.mark.parametrize("axis", [0, -1])
def test_splitting(device, axis):
    model = f"""(float[n, m] x, int64 each, int64[k] lengths, int64[2] pair) => (seq(float[]) a,
            seq(float[]) b, seq(float[]) c, seq(float[]) d, seq(float[]) e, seq(float[]) f) {{
        a = SplitToSequence<axis = {axis}>(x)
        b = SplitToSequence<axis = {axis}, keepdims = 0>(x)
        c = SplitToSequence<axis = {axis}>(x, each)
        d = SplitToSequence<axis = {axis}>(x, lengths)
        e = SplitToSequence<axis = {axis}>(x, pair)
        two = Constant<value_int = 2>()
        f = SplitToSequence<axis = {axis}>(x, two)
    }}"""
    feed = {"x": floats(5, 5), "each": ints(3), "lengths": ints([1, 0, 4]), "pair": ints([2, 3])}
    other = {"x": floats(2, 2), "each": ints(9), "lengths": ints([2]), "pair": ints([0, 2])}
    engine = agree(model, device, feed, other)
    for wrong in ({"lengths": ints([1, 1])}, {"lengths": ints([7, -2])}, {"pair": ints([5, 5])}):
        with pytest.raises(tempra.InvalidArgumentError, match="add up"):
            engine.run(feed | wrong)


@pytest.mark.parametrize(
    "item",
    ["item = Mul(x, scale)", "item = Slice(x, zero, end)"],
    ids=["of_one_shape", "of_growing_shapes"],
)
def test_a_sequence_is_filled_in_a_loop_and_then_concatenated(device, item):
    model = f"""(float[n, 3] x, int64 trips) => (float[] joined, seq(float[]) all) {{
        empty = SequenceEmpty()
        start = SequenceInsert(empty, x)
        all = Loop(trips, "", start) <body = b (int64 i, bool go, seq(float[]) s)
                => (bool again, seq(float[]) longer) {{
            again = Identity(go)
            zero = Constant<value_ints = [0]>()
            end = Unsqueeze(i, zero)
            scale = Cast<to = 1>(i)
            {item}
            longer = SequenceInsert(s, item)
        }}>
        joined = ConcatFromSequence<axis = 0>(all)
    }}"""
    agree(
        model, device, *({"x": floats(n, 3), "trips": ints(t)} for n, t in [(4, 6), (2, 0), (0, 2)])
    )


def test_a_loop_reads_the_sequence_that_it_fills(device):
    model = """(float[2] x, int64 trips) => (seq(float[]) all) {
        empty = SequenceEmpty()
        all = Loop(trips, "", empty) <body = b (int64 i, bool go, seq(float[]) s)
                => (bool again, seq(float[]) longer) {
            again = Identity(go)
            zero = Constant<value_int = 0>()
            later = Greater(i, zero)
            item = If(later) <then_branch = t () => (float[2] twice) {
                last = SequenceAt(s, zero)
                twice = Add(last, last)
            }, else_branch = e () => (float[2] same) { same = Identity(x) }>
            longer = SequenceInsert(s, item, zero)
        }>
    }"""
    agree(model, device, *({"x": floats(2), "trips": ints(trips)} for trips in (5, 0, 1)))


def test_branches_give_sequences_of_different_lengths_and_ranks(device):
    model = """(bool flag, float[n] a, float[2, 2] b) => (seq(float[]) s, float[] last) {
        s = If(flag) <then_branch = t () => (seq(float[]) one) { one = SequenceConstruct(a) },
                      else_branch = e () => (seq(float[]) two) { two = SequenceConstruct(a, b) }>
        end = Constant<value_int = -1>()
        picked = SequenceAt(s, end)
        last = Relu(picked)
    }"""
    agree(
        model,
        device,
        *({"flag": np.array(f), "a": floats(3), "b": floats(2, 2)} for f in (True, False)),
    )


@pytest.mark.parametrize("source", ["t = Identity(s)", "t = SequenceConstruct(x, x)"])
def test_mapping_over_sequences(device, source):
    model = f"""(seq(float[n, 3]) s, float[1, 3] x) => (seq(float[]) sums, seq(int64[]) shapes) {{
        {source}
        sums, shapes = SequenceMap(t, t, x) <body = b (float[a, 3] p, float[c, 3] q, float[1, 3] r)
                => (float[a, 3] sum, int64[2] shape) {{
            sum = Sum(p, q, r, x)
            shape = Shape(p)
        }}>
    }}"""
    agree(model, device, {"s": RAGGED, "x": floats(1, 3)}, {"s": EVEN[:1], "x": floats(1, 3)})


OPTIONALS = """(optional(float[n]) bias, float[m] x) => (float[m] y,
        optional(float[m]) kept, bool has) {
    has = OptionalHasElement(bias)
    y, kept = If(has) <then_branch = t () => (float[m] sum, optional(float[m]) some) {
        b = OptionalGetElement(bias)
        sum = Add(x, b)
        some = Optional(x)
    }, else_branch = e () => (float[m] same, optional(float[m]) nothing) {
        same = Identity(x)
        nothing = Optional<type = float[m]>()
    }>
}"""


def test_optionals_come_and_go_as_none(device, tmp_path):
    feeds = [{"x": floats(3), "bias": bias} for bias in (floats(3), None, floats(1))]
    agree(OPTIONALS, device, *feeds, {"x": floats(2)}).save(tmp_path / "optional.tempra")
    engine = tempra.load(tmp_path / "optional.tempra", device=device)
    assert [info.optional for info in engine.inputs + engine.outputs] == [1, 0, 0, 1, 0]
    assert_same(list(engine.run({"x": floats(3)}).values()), [floats(3), None, np.array(False)])
    unwrap = build("(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }", device)
    with pytest.raises(tempra.InvalidArgumentError, match="must have a value"):
        unwrap.run({"x": None})


def test_an_initializer_is_an_input_only_where_it_is_fed(device):
    model = parse("(float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }")
    feeds = [{"x": floats(2)}, {"x": floats(2), "w": floats(2)}]
    engine = agree(model, device, *feeds, feed=["w"])
    assert [(info.name, info.optional) for info in engine.inputs] == [("x", False), ("w", True)]
    with pytest.raises(tempra.InvalidArgumentError, match="option to feed it"):
        agree(model, device, feeds[0]).run(feeds[1])
    with pytest.raises(tempra.InvalidArgumentError, match="not both an input and an initializer"):
        build(model, device, feed=["x"])


def test_wrong_values_are_refused_by_name():
    model = "(seq(float[n, 3]) s, float[1] x) => (seq(float[]) t) { t = Identity(s) }"
    engine = build(model, "cpu")
    assert engine.inputs[0].sequence
    assert engine.inputs[0].shape[1] == 3
    good = {"s": RAGGED, "x": floats(1)}
    for wrong, message in [
        ({"s": floats(2, 3)}, "input 's': expected a sequence, found a tensor"),
        ({"s": None}, "input 's': expected a sequence, found nothing"),
        ({"s": [floats(2, 4)]}, r"input 's': expected items of shape \[\?,3\], found \[2,4\]"),
        ({"s": [ints([[1, 2, 3]])]}, "input 's': expected float32, found int64"),
        ({"s": [floats(1, 3), ints(1)]}, "input 's': .* item 1 is int64"),
        ({"s": [[1.0]]}, "input 's': expected a NumPy array"),
        ({"x": [floats(1)]}, "input 'x': expected a tensor, found a sequence"),
        ({"z": floats(1)}, "no input 'z'; its inputs are 's', 'x'"),
    ]:
        with pytest.raises(tempra.InvalidArgumentError, match=message):
            engine.run(good | wrong)
    with pytest.raises(tempra.UnsupportedError, match=r"output 't' .* use run"):
        engine.context().enqueue(good, {"t": floats(1)})


def test_splits_as_pytorch_exports_them(device):
    model = """(float[n, 3] x) => (seq(float[]) unbound, seq(float[]) rows) <int64 one = {1}> {
        unbound = SplitToSequence<keepdims = 0>(x, one)
        count = Shape<end = 1>(x)
        ones = ConstantOfShape<value = int64[1] {1}>(count)
        rows = SplitToSequence(x, ones)
    }"""
    engine = agree(model, device, {"x": floats(2, 3)}, {"x": floats(1, 3)})
    assert [info.shape for info in engine.outputs] == [(3,), (1, 3)]
