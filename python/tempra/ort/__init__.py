"""ONNX Runtime's Python interface, over Tempra: `import tempra.ort as ort`."""

import sys
import types

from tempra import _errors, _process
from tempra.ort._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tempra.ort._providers import get_all_providers, get_available_providers, get_device
from tempra.ort._session import InferenceSession, IOBinding, ModelMetadata, NodeArg
from tempra.ort._values import OrtValue

__version__ = "1.22.0"  # The release of ONNX Runtime that this stands in for.
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
]


def disable_telemetry_events() -> None:
    """Tempra has no telemetry."""


def preload_dlls(*args: object, **kwargs: object) -> None:
    """Tempra finds NVIDIA's libraries itself."""


def set_default_logger_severity(level: int) -> None:
    """From 0, verbose, to 4, fatal."""
    _process.set_setting("log_level", {0: "debug", 1: "info", 2: "warning"}.get(level, "error"))


def install() -> None:
    """Makes every later `import onnxruntime` in this process give this module."""
    own = sys.modules[__name__]
    if sys.modules.setdefault("onnxruntime", own) is not own:
        raise _errors.InvalidArgumentError("onnxruntime is imported already; call install() first")
    errors = types.ModuleType("onnxruntime.capi.onnxruntime_pybind11_state")
    vars(errors).update(
        Fail=_errors.Error,
        RuntimeException=_errors.Error,
        InvalidArgument=_errors.InvalidArgumentError,
        InvalidGraph=_errors.InvalidModelError,
        InvalidProtobuf=_errors.InvalidModelError,
        NoSuchFile=_errors.FileError,
        NotImplemented=_errors.UnsupportedError,
    )
    capi = types.ModuleType("onnxruntime.capi")
    vars(capi).update(onnxruntime_pybind11_state=errors, __path__=[])
    sys.modules.update({capi.__name__: capi, errors.__name__: errors})
    vars(own)["capi"] = capi
