"""Models in ONNX's text form, and their comparison with ONNX Runtime on values of any kind."""

import numpy as np
import onnx
from oracle import Oracle

import tempra


def parse(graph, opset=20, **domains):
    """`graph` starts at its signature. A domain's dots are written as underscores."""
    imports = "".join(f', "{name.replace("_", ".")}": {n}' for name, n in domains.items())
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{imports}]> g {graph}'
    )


def build(model, device, **options):
    model = parse(model) if isinstance(model, str) else model
    return tempra.build(model, device=device, effort=0, **options)


def assert_same(found, expected):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for item, wanted in zip(found, expected, strict=True):
            assert_same(item, wanted)
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(found, expected)


def agree(model, device, *feeds, **options):
    """Runs each feed twice, since a device replays what it has seen. Gives the engine."""
    model = parse(model) if isinstance(model, str) else model
    engine = build(model, device, **options)
    session = Oracle(model, optimize=False).session
    for feed in feeds * 2:
        assert_same(list(engine.run(feed).values()), session.run(None, feed))
    return engine


def floats(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def ints(values):
    return np.array(values, np.int64)


def strings(values):
    return np.array(values, object)
