"""Tempra turns an ONNX model into an engine tuned for a device, and runs it."""

from typing import Any

from tempra import _core, _options
from tempra._engine import Context, Dim, Engine, Event, LayerTime, TensorInfo, build, load, refit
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
from tempra._tactics import LayerInfo, TacticCandidate, TacticChoice, TacticSelector, TensorFormat
from tempra._tensors import DeviceTensor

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
    "build",
    "devices",
    "load",
    "load_operators",
    "refit",
    "set_setting",
    "settings",
]


def devices() -> list[dict[str, Any]]:
    """The usable devices, best first, as `tempra devices --json` lists them."""
    return _core.devices()


def load_operators(library: _options.PathLike) -> None:
    """Registers the custom operators of a shared library, for every later build and load."""
    _core.load_operators(_options.path("library", library))


def settings() -> dict[str, dict[str, str]]:
    """Every process-wide setting, as `tempra config --json` lists them."""
    return {
        name: {"value": value, "source": source, "description": description}
        for name, value, source, description in _core.settings()
    }


def set_setting(name: str, value: object) -> None:
    """Changes a setting to `str(value)`. This takes precedence over `TEMPRA_<NAME>`."""
    _core.set_setting(_options.text("name", name), _options.text(name, str(value)))
