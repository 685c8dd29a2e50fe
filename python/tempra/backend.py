"""The `onnx.backend` interface. This module needs the onnx package, and may itself be the backend.

A device is "CPU", "CUDA" or "CUDA:1" as in ONNX, or any that Tempra knows. Further keyword
arguments are the options of `tempra.build`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tempra

__all__ = ["Backend", "BackendRep", "prepare", "run_model", "run_node", "supports_device"]


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise tempra.InvalidArgumentError(
            f"expected {len(names)} inputs ({', '.join(map(repr, names))}), found {len(values)}"
        )
    return dict(zip(names, values, strict=True))


def _describe(name: str, value: Any) -> Any:
    is_sequence = isinstance(value, list)
    if is_sequence and not value:
        raise tempra.InvalidArgumentError(f"input {name!r}: an empty sequence shows no type")
    array = np.asarray(value[0] if is_sequence else value)
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return helper.make_tensor_sequence_value_info(name, dtype, [None] * array.ndim)
    return helper.make_tensor_value_info(name, dtype, array.shape)


class BackendRep(base.BackendRep):
    """A built model. `engine` is its tempra.Engine."""

    def __init__(self, engine: tempra.Engine) -> None:
        self.engine = engine

    def run(self, inputs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or a sole input. Results index by name too."""
        outputs = self.engine.run(_by_name([info.name for info in self.engine.inputs], inputs))
        names = [info.name for info in self.engine.outputs]
        result: tuple[Any, ...] = base.namedtupledict("Outputs", names)(*map(outputs.get, names))
        return result


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        wanted = device.lower().removesuffix(":0")
        return any(found["id"].removesuffix(":0") == wanted for found in tempra.devices())

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> BackendRep:
        # ONNX's test runner passes a test's tolerances on.
        options = {key: value for key, value in options.items() if key not in ("rtol", "atol")}
        return BackendRep(tempra.build(model, device=device.lower(), **options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: Any,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        opset_version: int | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, by default at the newest opset. The outputs' types are inferred."""
        values = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            "node",
            [_describe(name, value) for name, value in values.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opsets = {node.domain: 1, "": onnx.defs.onnx_opset_version()}
        if opset_version is not None:
            opsets[node.domain] = opset_version
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports)
        return cls.run_model(model, values, device, **options)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
