"""Models of one node, for tables of cases that are compared with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper
from oracle import Oracle

import tempra


@dataclass
class Weight:
    """An input that the model holds as an initializer."""

    array: np.ndarray


def normal(*shape):
    return np.random.default_rng([len(shape), *shape]).normal(size=shape).astype(np.float32)


def integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng([len(shape), *shape]).integers(low, high, shape, dtype, True)


class Node:
    """`kind` may start with "ms.". `outputs` is a count, or a flag for each output. An input's
    size that is a key of `dynamic` gets that name in the model. The first input's axes that
    are listed in `free` take any size."""

    def __init__(self, kind, *inputs, outputs=1, opset=21, dynamic=None, free=(), **attributes):
        self.kind = kind.removeprefix("ms.")
        names = ["" if given is None else f"x{i}" for i, given in enumerate(inputs)]
        self.feed, weights = {}, []
        for name, given in zip(names, inputs, strict=True):
            if isinstance(given, Weight):
                weights.append(numpy_helper.from_array(np.asarray(given.array), name))
            elif given is not None:
                self.feed[name] = np.asarray(given)
        declared = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [(dynamic or {}).get(size, size) for size in array.shape],
            )
            for name, array in self.feed.items()
        ]
        for axis in free:
            declared[0].type.tensor_type.shape.dim[axis].ClearField("dim_value")
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{i}" if flag else "" for i, flag in enumerate(wanted)]
        domain = "com.microsoft" if kind.startswith("ms.") else ""
        node = helper.make_node(self.kind, names, results, domain=domain, **attributes)
        ends = [helper.make_empty_tensor_value_info(name) for name in results if name]
        self.model = helper.make_model(
            helper.make_graph([node], "test", declared, ends, weights),
            opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )

    def run(self, device, **options):
        return tempra.build(self.model, device=device, **options).run(self.feed)

    def check(self, device, tolerance=2e-5, **options):
        oracle = Oracle(self.model, optimize=False)
        oracle.check(self.feed, self.run(device, **options), tolerance)


def kind(case):
    """A name for a test of `case`."""
    return getattr(case, "kind", None)
