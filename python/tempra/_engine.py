"""Engines, and the contexts that run them."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from tempra import _core, _options, _precision
from tempra._errors import InvalidArgumentError
from tempra._options import Options, PathLike, Shapes
from tempra._tensors import convert, dtype_of, wrap_outputs

if TYPE_CHECKING:
    from onnx import ModelProto

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Dim:
    """A dimension that varies. The engine was tuned at `opt`; `max` is None without a bound."""

    name: str
    min: int
    opt: int
    max: int | None


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A sequence has its items' shape, or None if even the rank varies."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | Dim, ...] | None
    sequence: bool = False
    optional: bool = False


class LayerTime(NamedTuple):
    name: str
    tactic: str
    time_us: float


def _describe(
    name: str,
    dtype: int,
    dims: list[tuple[str, int, int, int | None]],
    ranked: bool,
    sequence: bool,
    optional: bool,
) -> TensorInfo:
    shape = (dim.min if dim.min == dim.max else dim for dim in (Dim(*fields) for fields in dims))
    return TensorInfo(name, dtype_of(dtype), tuple(shape) if ranked else None, sequence, optional)


def _as_dict(tensors: Tensors) -> dict[str, Any]:
    if isinstance(tensors, dict):
        return tensors
    if not isinstance(tensors, Mapping):
        found = type(tensors).__name__
        raise InvalidArgumentError(f"expected a dict of tensors by name, found {found}")
    return dict(tensors)


class Event:
    """The end of one enqueued run."""

    __slots__ = ("_event",)

    def __init__(self, event: _core.Event) -> None:
        self._event = event

    def wait(self) -> None:
        """Blocks until the run is complete, and raises any error found on the device."""
        self._event.wait()


class Context:
    """One caller's stream and arena. Calls from several threads take turns."""

    def __init__(self, context: _core.Context) -> None:
        self._context = context

    def run(self, inputs: Tensors) -> dict[str, Any]:
        """As `Engine.run`."""
        return wrap_outputs(self._context.run(_as_dict(inputs), convert))

    def enqueue(self, inputs: Tensors, outputs: Tensors) -> Event:
        """Starts a run into the caller's tensors, which the context keeps alive meanwhile."""
        return Event(self._context.enqueue(_as_dict(inputs), _as_dict(outputs), convert))

    def profile(self, inputs: Tensors) -> list[LayerTime]:
        """Runs layer by layer, and gives each layer's time in the order of the plan."""
        return [LayerTime(*layer) for layer in self._context.profile(_as_dict(inputs), convert)]

    def trim(self) -> None:
        """Waits for its runs, and gives its memory back. Later runs take what they need."""
        self._context.trim()


class Engine:
    """A model tuned for a device, from `build` or `load`. It is immutable, and it pickles."""

    def __init__(self, engine: _core.Engine, options: Options | None = None) -> None:
        self._engine = engine
        self._limits = _options.limits(options or {})

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._engine.device

    @property
    def inputs(self) -> list[TensorInfo]:
        return [_describe(*fields) for fields in self._engine.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return [_describe(*fields) for fields in self._engine.outputs]

    def run(self, inputs: Tensors) -> dict[str, Any]:
        """Runs on NumPy arrays or DLPack tensors, and waits. Many threads may call it at once.

        The outputs, in the model's order, are NumPy arrays, or DeviceTensors if any input was on
        the GPU. A sequence is a list, an empty optional is None, and strings are object arrays.
        """
        return wrap_outputs(self._engine.run(_as_dict(inputs), convert))

    def context(
        self,
        stream: int | None = None,
        *,
        graph_mode: str | None = None,
        arena: object = None,
        allocator: Callable[[int], object] | None = None,
    ) -> Context:
        """A context on a stream of its own, or on `stream`, a `cudaStream_t` as an int.

        `graph_mode` stands in for the setting. `arena` is a tensor on the engine's device to work
        in, which contexts that take turns may share. `allocator(bytes)` gives such a tensor for
        each buffer, and for each output that `run` leaves on the device.
        """
        handle = None if stream is None else _options.integer("stream", stream, 0, 64)
        mode = "" if graph_mode is None else _options.text("graph_mode", graph_mode)
        if allocator is not None and not callable(allocator):
            raise _options.wrong("allocator", "a function", allocator)
        return Context(self._engine.context(handle, mode, arena, allocator, convert))

    def memory_stats(self) -> dict[str, Any]:
        """As `tempra.memory_stats`, for this engine with its contexts. Outputs do not count."""
        return self._engine.memory_stats()

    def trim(self) -> None:
        """Gives the device back what `run` has kept for later calls."""
        self._engine.trim()

    def save(self, path: PathLike) -> None:
        """Writes the engine file. A failure leaves any file already at `path` whole."""
        self._engine.save(_options.path("path", path))

    def inspect(self) -> dict[str, Any]:
        """What `tempra inspect --json` prints: the layers, their tactics and the memory."""
        report: dict[str, Any] = json.loads(self._engine.inspect())
        return report

    def pinning_policy(self) -> str:
        """The text of a policy file that pins each layer to its tactic and layouts."""
        return self._engine.pinning_policy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (to_bytes(self), self.device, self._limits)

    def __deepcopy__(self, memo: object) -> "Engine":
        return self

    def __repr__(self) -> str:
        inputs, outputs = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return f"<tempra.Engine on {self.device}: {inputs} -> {outputs}>"


def to_bytes(engine: Engine) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        engine.save(Path(folder, "engine.tempra"))
        return Path(folder, "engine.tempra").read_bytes()


def from_bytes(content: bytes, **options: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "engine.tempra").write_bytes(content)
        return load(Path(folder, "engine.tempra"), **options)


def _unpickle(content: bytes, device: str, limits: Options) -> Engine:
    """Saved pickles name this function, so its name and arguments stay."""
    present = any(it["id"] == device for it in _core.devices())
    return from_bytes(content, device=device if present else None, **limits)


def _source(model: "PathLike | bytes | ModelProto") -> Path | bytes:
    if hasattr(model, "SerializeToString"):
        try:
            model = model.SerializeToString()
        except Exception as error:
            raise InvalidArgumentError(
                f"model: cannot be serialized ({error}); pass a file with external data"
            ) from error
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    return _options.path("model", model)


def build(
    model: "PathLike | bytes | ModelProto",
    *,
    precision: str | None = None,
    tolerance: float | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    calibration: _precision.Calibration | None = None,
    save_calibration: PathLike | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    feed: Sequence[str] | None = None,
    hardware_compatible: bool = False,
    data_folder: PathLike | None = None,
    **options: Unpack[Options],
) -> Engine:
    """Tunes an ONNX model for `device`, by default the best one present.

    `calibration` gives sample inputs: a dict of tensors, a .npz file, a folder of them, the ranges
    that `save_calibration` wrote, or an iterable of any of these. The precisions "int8", "fp8" and
    "auto" need it, and "auto" a `tolerance`. `layer_precisions` maps patterns of nodes' names to
    precisions; the last that matches holds.

    `shapes` gives an input one shape, or a range (min, opt, max); a list of such dicts gives
    several profiles. `feed` names inputs that have an initializer and are to stay inputs.
    `hardware_compatible` takes only code that runs on any NVIDIA GPU from capability 8.0.
    `data_folder` holds the external data of a model that is not given as a path. The other options
    are those of `load`. Given the path of an engine file, it adds a plan for the device.
    """
    core, callbacks = _options.make(options)
    _options.set_graph(core, precision, shapes, feed)
    if tolerance is not None:
        core.tolerance = _options.above_zero("tolerance", tolerance)
    if layer_precisions is not None:
        _precision.set_layers(core, layer_precisions)
    if calibration is not None:
        _precision.set_calibration(core, calibration)
    if save_calibration is not None:
        core.save_calibration = _options.path("save_calibration", save_calibration)
    core.hardware_compatible = _options.flag("hardware_compatible", hardware_compatible)
    if data_folder is not None:
        core.data_folder = _options.path("data_folder", data_folder)
    return Engine(_core.build(_source(model), core, callbacks), options)


def load(path: PathLike, *, retune: bool = True, **options: Unpack[Options]) -> Engine:
    """Opens an engine file. With no plan for the device it is tuned anew, if `retune` allows.

    The options are `device`, `threads`, `memory_limit`, `timing_cache`, `require_cache`, `effort`,
    `time_limit`, `tactics`, `tactic_sources`, `deterministic` and `workspace`, as on the command
    line; `selector`, a TacticSelector or its `select`; and `progress(stage, done, total)`, which is
    called while tuning, and cancels by returning False.
    """
    core, callbacks = _options.make(options)
    core.retune = _options.flag("retune", retune)
    return Engine(_core.load(_options.path("path", path), core, callbacks), options)


def refit(
    path: PathLike,
    model: "PathLike | bytes | ModelProto",
    *,
    retune: bool = True,
    data_folder: PathLike | None = None,
    **options: Unpack[Options],
) -> Engine:
    """As `load`, with the weights of an ONNX model of the same architecture in place of its own."""
    core, callbacks = _options.make(options)
    core.retune = _options.flag("retune", retune)
    if data_folder is not None:
        core.data_folder = _options.path("data_folder", data_folder)
    return Engine(
        _core.refit(_options.path("path", path), _source(model), core, callbacks), options
    )


def inspect(path: PathLike) -> dict[str, Any]:
    """`Engine.inspect` for an engine file, which is not loaded. It needs no device."""
    report: dict[str, Any] = json.loads(_core.inspect(_options.path("path", path)))
    return report
