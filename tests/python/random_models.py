"""Seeded random ONNX models.

A model grows step by step. Each step is proposed blindly and tried in ONNX Runtime at every set of
sizes; one that is invalid, too large or magnifies rounding errors is dropped.
"""

import random

import numpy as np
from onnx import TensorProto, helper
from oracle import Oracle, relative_error
from small_models import BOOL, INT64, model, value

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 32, 49, 64, 96]
LAST = 2**63 - 1
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


class RandomModel:
    """`onnx` is the model. At each set of sizes, `feeds` has its inputs and `exact` its tensors."""

    def __init__(self, seed, steps=12):
        self.rng, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.names = [], {}, 0
        rank = self.pick(2, 3, 3, 4, 4, 4)
        dynamic = self.pick([], [], [0], [0, rank - 1], [0, rank - 2], list(range(2, rank)))
        first = [self.pick(1, 2, 3)] + [
            self.pick(*SIZES[2 : 18 - 2 * rank]) for _ in range(rank - 1)
        ]
        shapes = [first] + [
            [self.pick(1, 2, n + 1, 3 * n) if i in dynamic else n for i, n in enumerate(first)]
            for _ in range(2 if dynamic else 0)
        ]
        self.dtype = self.pick(*[np.float32] * 7, np.float64)
        whole = self.pick(*INTEGERS, np.int32, np.int64, np.bool_)
        self.feeds = [
            {"i": self.normal(shape, 4, whole), "x": self.normal(shape), "y": self.normal(shape)}
            for shape in shapes
        ]
        # Each tensor's values at each set of sizes: exact, and rounded to fp16 at every step.
        self.exact = {name: [feed[name] for feed in self.feeds] for name in "ixy"}
        self.rounded = {name: list(map(to_half, self.exact[name])) for name in "ixy"}
        while len(self.exact) < steps + 3:
            self.try_step()
        used = names_read(self.nodes)
        outputs = [name for name in list(self.exact)[3:] if name not in used or self.chance(0.1)]
        declared = [f"n{i}" if i in dynamic else n for i, n in enumerate(first)]
        self.onnx = self.assemble(self.nodes, [self.declare(n, declared) for n in "ixy"], outputs)

    def declare(self, name, shape=None):
        return value(name, element_type(self.exact[name][0].dtype), shape)

    def assemble(self, nodes, inputs, outputs):
        used = names_read(nodes)
        constants = {name: data for name, data in self.constants.items() if name in used}
        return model(
            nodes, inputs, list(map(helper.make_empty_tensor_value_info, outputs)), **constants
        )

    def try_step(self):
        x = self.pick(*self.exact) if self.chance(0.25) else list(self.exact)[-1]
        self.step = []
        self.dtype = self.exact[x][0].dtype
        steps = STEPS if self.dtype.kind == "f" else WHOLE_STEPS
        y = self.pick(*steps)(self, x, self.exact[x][0].shape)
        if y is None:
            return
        reads = sorted(names_read(self.step) & set(self.exact))
        alone = self.assemble(self.step, list(map(self.declare, reads)), [y])
        try:
            exact = self.results(alone, self.exact)
            round_products(alone.graph)
            rounded = self.results(alone, self.rounded)
        except Exception:  # ONNX Runtime's errors have no common base.
            return
        if not all(a.ndim and 0 < a.size < 200_000 and is_moderate(a) for a in exact):
            return
        rounded = list(map(to_half, rounded))
        if all(relative_error(a, b) < 2e-3 for a, b in zip(rounded, exact, strict=True)):
            self.nodes += self.step
            self.exact[y], self.rounded[y] = exact, rounded

    def results(self, step, values):
        session = Oracle(step, optimize=False).session
        reads = [given.name for given in step.graph.input]
        return [session.run(None, {n: values[n][i] for n in reads})[0] for i in self.runs()]

    def runs(self):
        return range(len(self.feeds))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, shape):
        return self.rng.randrange(-len(shape), len(shape))

    def some_axes(self, shape):
        return self.rng.sample(range(len(shape)), self.rng.randint(1, min(len(shape), 3)))

    def normal(self, shape, scale=1.0, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        values = np.asarray(self.noise.normal(size=shape) * scale)
        if dtype.kind != "f":
            values = {"i": values * 3, "u": abs(values) * 3, "b": values > 0}[dtype.kind]
        return np.asarray(values).astype(dtype)

    def other(self):
        return self.pick(*self.exact)

    def op(self, kind, *inputs, **attributes):
        """Adds a node. An input that is not a name becomes a constant."""
        names = []
        for data in inputs:
            self.names += 1
            names.append(data if isinstance(data, str) else f"c{self.names}")
            if not isinstance(data, str):
                is_number = isinstance(data, float)
                self.constants[names[-1]] = self.dtype.type(data) if is_number else data
        name = f"{kind}{self.names}"
        self.step.append(helper.make_node(kind, names, [name], name, **attributes))
        return name


def names_read(nodes):
    inner = (names_read(attribute.g.node) for node in nodes for attribute in node.attribute)
    return {name for node in nodes for name in node.input}.union(*inner)


def to_half(array):
    return array.astype(np.float16).astype(array.dtype) if array.dtype.kind == "f" else array


def round_products(graph):
    """Rounds each product's operands to fp16, since a sharp softmax magnifies their errors."""
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                round_products(attribute.g)
        for index, name in enumerate(node.input if node.op_type == "MatMul" else []):
            half = f"{node.name}_half{index}"
            node.input[index] = half + "_wide"
            nodes.append(helper.make_node("Cast", [name], [half], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("CastLike", [half, name], [half + "_wide"]))
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def is_moderate(array):
    return 0.02 < abs(array.astype(float)).max() < (100 if array.dtype.kind == "f" else 2**15)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def window(m, shape):
    kernel = [m.pick(1, 2, 3, 3, 5) for _ in shape[2:]]
    pads = (
        [m.rng.randrange(k) for k in kernel * 2] if m.chance(0.5) else [k // 2 for k in kernel * 2]
    )
    return {"kernel_shape": kernel, "pads": pads, "strides": [m.pick(1, 1, 2, 3) for _ in kernel]}


def conv(m, x, shape):
    if len(shape) < 3:
        return None
    group = m.pick(1, 1, shape[1], *[g for g in (2, 4) if shape[1] % g == 0])
    filters = group * m.pick(*(SIZES if group == 1 else [1, 1, 2, 4]))
    options = window(m, shape) | {"group": group, "dilations": [m.pick(1, 1, 2) for _ in shape[2:]]}
    kind, channels = "Conv", [filters, shape[1] // group]
    if m.chance(0.15):
        kind, channels = "ConvTranspose", [shape[1], filters // group]
    taps = shape[1] // group * np.prod(options["kernel_shape"])
    weights = m.normal(channels + options["kernel_shape"], taps**-0.5)
    return m.op(kind, x, weights, *m.pick([], [m.normal(filters)]), **options)


def pool(m, x, shape):
    if len(shape) < 3:
        return None
    options = window(m, shape)
    if any(min(a.shape[2:]) < max(options["kernel_shape"]) for a in m.exact[x]):
        return m.op(m.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    if m.chance(0.5):
        return m.op("MaxPool", x, ceil_mode=m.pick(0, 1), **options)
    return m.op("AveragePool", x, count_include_pad=m.pick(0, 1), **options)


def product(m, x, shape):
    k, n = shape[-1], m.pick(*SIZES)
    if len(shape) == 2 and m.chance(0.5):
        return m.op(
            "Gemm", x, m.normal([n, k], k**-0.5), m.normal(n), transB=1, alpha=0.5, beta=2.0
        )
    if len(shape) > 1 and m.chance(0.2):
        return m.op("MatMul", m.normal([n, shape[-2]], 0.3), x)
    if len(shape) > 1 and m.chance(0.3):
        return m.op("MatMul", x, m.pick(m.other(), flipped(m, x, shape)))
    y = m.op("MatMul", x, m.normal([k, n] if m.chance(0.9) else [k], k**-0.5))
    return m.op("Add", y, m.normal(n)) if m.chance(0.5) else y


def flipped(m, x, shape):
    rank = len(shape)
    return m.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def attention(m, x, shape):
    if len(shape) < 2:
        return None
    size = m.pick(4, 8, 32, 64)
    q, k, v = (m.op("MatMul", x, m.normal([shape[-1], size], shape[-1] ** -0.5)) for _ in "qkv")
    scores = m.op("Mul", m.op("MatMul", q, flipped(m, k, shape)), size**-0.5)
    if m.chance(0.3):
        scores = m.op("Add", scores, flipped(m, m.op("ReduceMax", x, axes=[-1]), shape))
    elif m.chance(0.5):
        everywhere = m.op("Expand", np.True_, m.op("Shape", scores, start=-2))
        scores = m.op("Where", m.op("Trilu", everywhere, upper=0), scores, -np.inf)
    return m.op("MatMul", m.op("Softmax", scores), v)


def norm(m, x, shape):
    kind = m.pick("Batch", "Layer", "Instance", "spelled", "Softmax", "LogSoftmax")
    if kind.endswith("Softmax"):
        return m.op(kind, x, axis=m.axis(shape))
    if kind == "spelled":
        axes = m.some_axes(shape)
        x = m.op("Sub", x, m.op("ReduceMean", x, axes=axes)) if m.chance(0.7) else x
        variance = m.op("ReduceMean", m.op("Pow", x, 2.0), axes=axes)
        return m.op("Div", x, m.op("Sqrt", m.op("Add", variance, 1e-3)))
    if kind == "Layer":
        axis = m.pick(-1, -1, m.axis(shape))
        scale, bias = m.normal(shape[axis:]), m.normal(shape[axis:])
        return m.op("LayerNormalization", x, scale, bias, axis=axis, epsilon=1e-3)
    scale, bias, mean, deviation = m.normal([4, *shape[1:2]])
    statistics = [mean, abs(deviation) + 0.5] if kind == "Batch" else []
    return m.op(kind + "Normalization", x, scale, bias, *statistics, epsilon=1e-3)


def reduction(m, x, shape):
    if m.chance(0.15):
        return m.op("CumSum", x, m.axis(shape), exclusive=m.pick(0, 1), reverse=m.pick(0, 1))
    kind = "Reduce" + m.pick("Mean", "Mean", "Max", "Min", "L2", "LogSumExp")
    return m.op(kind, x, axes=m.some_axes(shape), keepdims=m.pick(0, 1, 1))


def unary(m, x, shape):
    if m.chance(0.15):
        gate = m.op("Add", m.op("Erf", m.op("Div", x, 2**0.5)), 1.0)
        return m.op("Mul", m.op("Mul", x, gate), 0.5)
    if m.chance(0.15):
        return m.op("Clip", x, -0.5, 1.0)
    return m.op(m.pick("Relu", "Relu", "Sigmoid", "Tanh", "Neg", "Abs", "HardSwish", "Elu"), x)


def binary(m, x, shape):
    small = [m.pick(1, n) for n in shape][m.axis(shape) :]
    operands = [x, m.normal(small) if m.chance(0.3) else m.other()]
    m.rng.shuffle(operands)
    if m.chance(0.1):
        return m.op("Where", np.asarray(m.normal(small) > 0), *operands)
    return m.op(m.pick("Add", "Add", "Sub", "Mul", "Max"), *operands)


def transpose(m, x, shape):
    return m.op("Transpose", x, perm=m.rng.sample(range(len(shape)), len(shape)))


def reshape(m, x, shape):
    at = m.rng.randrange(len(shape))
    if m.chance(0.2):
        return m.op("Reshape", x, m.op("Shape", m.other()))
    if m.chance(0.15):
        return m.op("Flatten", x, axis=at)
    middle, end = m.pick(([-1], at + 2), ([m.pick(1, 2, 3, 4), -1], at + 1), ([-1, 2], at + 2))
    before, after = m.op("Shape", x, end=at), m.op("Shape", x, start=end)
    return m.op("Reshape", x, m.op("Concat", before, middle, after, axis=0)) if at < 4 else None


def movement(m, x, shape):
    axis, kind = m.axis(shape), m.pick("slice", "slice", "concat", "pad", "gather", "repeat")
    if kind == "slice":
        step = m.pick(1, 1, 2, 3, -1, -2)
        ends = m.pick(LAST, -1, 4) if step > 0 else m.pick(-LAST, 0)
        start = m.pick(0, 1, 2, -3) if step > 0 else m.pick(-1, -2, 3)
        return m.op("Slice", x, [start], [ends], [axis], [step])
    if kind == "concat":
        return m.op("Concat", m.pick(x, m.other()), x, *m.pick([], [m.op("Neg", x)]), axis=axis)
    if kind == "pad":
        mode = m.pick("constant", "constant", "edge", "reflect")
        if mode == "reflect" and any(min(a.shape[-2:]) < 3 for a in m.exact[x]):
            return None
        pads = [m.pick(0, 1, 2) * (i >= len(shape) - 2) for _ in "ab" for i in range(len(shape))]
        return m.op("Pad", x, pads, m.pick(0.0, 0.5), mode=mode)
    if kind == "gather":
        indices = m.noise.integers(-shape[axis], shape[axis], m.pick((), (1,), (5,), (2, 2)))
        return m.op("Gather", x, indices, axis=axis)
    return m.op(m.pick("Tile", "Expand"), x, [m.pick(1, 1, 2) for _ in shape])


def indexing(m, x, shape):
    axis = m.axis(shape)
    if m.chance(0.3):
        best = m.op(m.pick("ArgMax", "ArgMin"), x, axis=axis, select_last_index=m.pick(0, 1))
        return m.op("Sub", x, m.op("GatherElements", x, best, axis=axis))
    if m.chance(0.4):
        rows = m.noise.permutation(min(len(a) for a in m.exact[x]))[:2]
        updates = m.op("Neg", m.op("Gather", m.pick(x, m.other()), rows))
        return m.op("ScatterND", x, rows[:, None], updates, reduction=m.pick("none", "add"))
    size = m.op("Gather", m.op("Shape", x), -1)
    positions = m.op("Range", 0, size, 1)
    if m.chance(0.5):
        return m.op("Add", x, m.op("Sin", m.op("Cast", positions, to=element_type(m.dtype))))
    moved = m.op(m.pick("Add", "Mul", "Div", "Sub"), positions, m.pick(1, 2, 3))
    return m.op("Gather", x, m.op("Mod", moved, size), axis=-1)


def control(m, x, shape):
    def body(result, inputs, conditions):
        nodes, m.step = m.step, []
        return helper.make_graph(nodes, "body", inputs, [*conditions, value(result, real, None)])

    def work(start):
        return m.pick(unary, norm, attention)(m, start, shape)

    real = element_type(m.dtype)
    if len(shape) < 3:
        return None
    if m.chance(0.5):
        then, otherwise = body(work(x), [], []), body(work(x), [], [])
        odd = m.op("Equal", m.op("Mod", m.op("Size", x), 2), 1)
        test = m.pick(odd, m.op("Greater", m.op("ReduceMax", x), m.pick(-200.0, 200.0)))
        return m.op("If", test, then_branch=then, else_branch=otherwise)
    trip, going, state = (f"{name}{m.names}" for name in ("trip", "going", "state"))
    inputs = [value(trip, INT64, []), value(going, BOOL, []), value(state, real, None)]
    result = m.op("Add", m.op("Tanh", m.pick(unary, norm)(m, state, shape)), x)
    loop = body(result, inputs, [value(m.op("Identity", going), BOOL, [])])
    return m.op("Loop", m.pick(0, 1, 3), np.True_, x, body=loop)


def retyped(m, x, shape):
    """Integers meet floats without ever being made from them, which rounding would upset."""
    if m.dtype.kind != "f":
        return m.op("Cast", x, to=element_type(m.pick(*INTEGERS, np.bool_, *[np.float32] * 4)))
    whole = m.pick(*(name for name, runs in m.exact.items() if runs[0].dtype.kind != "f"))
    return m.pick(
        lambda: m.op("Cast", x, to=element_type(m.pick(np.float32, np.float64))),
        lambda: m.op("Where", m.op("Cast", whole, to=BOOL), x, m.pick(m.other(), 0.5)),
        lambda: m.op(m.pick("Add", "Mul"), x, m.op("CastLike", whole, x)),
        lambda: m.op("Neg", whole) if m.chance(0.5) else m.op("Identity", whole),
    )()


def arithmetic(m, x, shape):
    other = m.normal([m.pick(1, n) for n in shape][m.axis(shape) :]) if m.chance(0.5) else m.other()
    if m.dtype.kind == "b":
        return m.op(m.pick("And", "Or", "Xor", "Equal"), m.pick(x, m.op("Not", x)), other)
    if m.chance(0.25):
        divisor = m.dtype.type(m.pick(2, 3, 7) * (m.pick(1, -1) if m.dtype.kind == "i" else 1))
        return m.op("Div", x, divisor) if m.chance(0.4) else m.op("Mod", x, divisor)
    if m.chance(0.15):
        return m.op("BitShift", x, m.dtype.type(m.pick(1, 3)), direction=m.pick("LEFT", "RIGHT"))
    if m.chance(0.15):
        kind = "Reduce" + m.pick("Sum", "Max", "Min")
        axes = m.some_axes(shape)
        return m.op(kind, x, axes) if kind == "ReduceSum" else m.op(kind, x, axes=axes)
    return m.op(m.pick("Add", "Sub", "Mul", "Min", "Less", "Equal", "GreaterOrEqual"), x, other)


def resampling(m, x, shape):
    if m.chance(0.4):
        least = min(a.shape[-1] for a in m.exact[x])
        values = m.op("TopK", x, [m.rng.randint(1, least)], largest=m.pick(0, 1))
        m.step[-1].output.append(values + "_places")
        return values
    if len(shape) != 4 or m.dtype.kind != "f":
        return None
    scales = np.float32([1, 1, m.pick(0.5, 1, 1.5, 2), m.pick(0.5, 2, 3)])
    coordinates = m.pick("half_pixel", "asymmetric")
    mode = m.pick("nearest", "linear", "cubic")
    return m.op("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates)


def late_axes(m, x, shape):
    """Axes that the importer cannot know: a constant plus a zero that depends on data."""
    zero = m.op(
        "Cast",
        m.op("Greater", m.op("ReduceMax", "x", keepdims=0), m.feeds[0]["x"].dtype.type(99)),
        to=INT64,
    )
    axes = m.some_axes(shape)
    late = m.op("Add", axes, zero)
    return m.pick(
        lambda: m.op("ReduceSum", x, late, keepdims=m.pick(0, 1)),
        lambda: m.op("CumSum", x, m.op("Add", axes[0], zero)),
        lambda: m.op("Squeeze", m.op("Unsqueeze", x, late), m.pick(late, axes)),
        lambda: m.op("Slice", x, [-1] * len(axes), [-LAST] * len(axes), late, [-2] * len(axes)),
    )()


SHARED_STEPS = [transpose, reshape, reshape, movement, movement, movement, resampling]
WHOLE_STEPS = [*SHARED_STEPS, *[arithmetic] * 6, *[retyped] * 4]
STEPS = [*SHARED_STEPS, indexing, control, pool, attention, reduction, late_axes]
STEPS += [conv, product, norm, unary, binary, binary, retyped] * 2
