"""What holds for the whole process: devices, memory, settings and diagnostics."""

import atexit
import json
from collections.abc import Callable
from typing import Any

from tempra import _core, _options


def devices() -> list[dict[str, Any]]:
    """The usable devices, best first, as `tempra devices --json` lists them."""
    return _core.devices()


def gpu_by_ordinal(ordinal: int) -> str:
    """Tempra's name for the GPU that other libraries know by this number."""
    return _core.Buffer.on_gpu(0, 1, [0], ordinal).device


def backends() -> list[dict[str, Any]]:
    """Each back end's kind, path and problem, and the same of each library that it looks for."""
    return _core.backends()


def check_plugin(plugin: _options.PathLike) -> list[dict[str, str]]:
    """Tests a back end, given its file or its kind, as `tempra devices --check` does."""
    return _core.check_plugin(_options.path("plugin", plugin))


def load_operators(library: _options.PathLike) -> None:
    """Registers the custom operators of a shared library, for every later build and load."""
    _core.load_operators(_options.path("library", library))


def memory_stats(device: str | None = None) -> dict[str, Any]:
    """What Tempra holds on a device, or on all but the host together, in bytes.

    The keys are `in_use`, `peak`, `reserved`, `count`, `largest`, `limit` and `external`.
    """
    return _core.memory_stats("" if device is None else _options.text("device", device))


def trim() -> None:
    """Trims every engine, and gives the devices back all that is not in use."""
    _core.trim()


def settings() -> dict[str, dict[str, str]]:
    """Every process-wide setting, as `tempra config --json` lists them."""
    return {setting.pop("name"): setting for setting in _core.settings()}


def set_setting(name: str, value: object) -> None:
    """Changes a setting to `str(value)`. This takes precedence over `TEMPRA_<NAME>`."""
    _core.set_setting(_options.text("name", name), _options.text(name, str(value)))


def set_log_callback(callback: Callable[[str, str], object] | None) -> None:
    """Sends the log to `callback(level, message)` in place of stderr; None sends it back.

    Any thread may call it. It must not call Tempra.
    """
    if callback is not None and not callable(callback):
        raise _options.wrong("callback", "a function or None", callback)
    _core.set_log_callback(callback)


def tracking_report() -> dict[str, Any]:
    """What the `track` settings have recorded."""
    report: dict[str, Any] = json.loads(_core.tracking_report())
    return report


atexit.register(set_log_callback, None)  # The library logs after Python has ended.
