"""Tempra turns an ONNX model into an engine tuned for a device, and runs it."""

from typing import Any

from tempra import _core
from tempra._engine import (
    Context,
    Dim,
    Engine,
    Event,
    LayerTime,
    TensorInfo,
    build,
    inspect,
    load,
    refit,
)
from tempra._errors import (
    CancelledError,
    DeviceError,
    Error,
    FileError,
    InternalError,
    InvalidArgumentError,
    InvalidEngineError,
    InvalidModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from tempra._process import (
    backends,
    check_plugin,
    devices,
    load_operators,
    memory_stats,
    set_log_callback,
    set_setting,
    settings,
    tracking_report,
    trim,
)
from tempra._tactics import LayerInfo, TacticCandidate, TacticChoice, TacticSelector, TensorFormat
from tempra._tensors import DeviceTensor, copy, copy_to

__version__ = _core.version()
__all__ = [
    "CancelledError",
    "Context",
    "DeviceError",
    "DeviceTensor",
    "Dim",
    "Engine",
    "Error",
    "Event",
    "FileError",
    "InternalError",
    "InvalidArgumentError",
    "InvalidEngineError",
    "InvalidModelError",
    "LayerInfo",
    "LayerTime",
    "OutOfMemoryError",
    "TacticCandidate",
    "TacticChoice",
    "TacticSelector",
    "TensorFormat",
    "TensorInfo",
    "UnsupportedError",
    "backends",
    "build",
    "check_plugin",
    "copy",
    "copy_to",
    "devices",
    "inspect",
    "load",
    "load_operators",
    "memory_stats",
    "refit",
    "set_log_callback",
    "set_setting",
    "settings",
    "tracking_report",
    "trim",
]


def compile(module: Any, example_inputs: Any, **options: Any) -> Any:
    """`tempra.torch.compile`, which is imported only now."""
    from tempra import torch

    return torch.compile(module, example_inputs, **options)
