"""NumPy arrays and DLPack tensors, to and from the library's buffers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempra import _core, _options
from tempra._errors import InvalidArgumentError

# By their numbers in ONNX.
_DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    4: np.dtype(np.uint16),
    5: np.dtype(np.int16),
    6: np.dtype(np.int32),
    7: np.dtype(np.int64),
    8: np.dtype(object),
    9: np.dtype(np.bool_),
    10: np.dtype(np.float16),
    11: np.dtype(np.float64),
    12: np.dtype(np.uint32),
    13: np.dtype(np.uint64),
}
# Importing ml_dtypes can take seconds, so it waits until one of these is met.
_ML_DTYPES = {
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 1, 2, 13


def _add_ml_dtypes() -> None:
    import ml_dtypes

    for number, name in _ML_DTYPES.items():
        _DTYPES[number] = np.dtype(getattr(ml_dtypes, name))
        _NUMBERS[_DTYPES[number]] = number


def dtype_of(number: int) -> np.dtype[Any]:
    if number not in _DTYPES:
        _add_ml_dtypes()
    return _DTYPES[number]


def number_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind != "O" and not _is_known(dtype):
        raise InvalidArgumentError(f"Tempra has no type {dtype}")
    return _NUMBERS[dtype]


def _is_known(dtype: np.dtype[Any]) -> bool:
    """Whether Tempra has these numbers."""
    if dtype not in _NUMBERS:
        _add_ml_dtypes()
    return dtype in _NUMBERS and dtype.kind != "O"


class DeviceTensor:
    """An output in a GPU's memory. `torch.from_dlpack` and its like take it with no copy."""

    __module__ = "tempra"

    def __init__(self, buffer: _core.Buffer) -> None:
        self._buffer = buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._buffer.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self._buffer.dtype)

    @property
    def device(self) -> str:
        return self._buffer.device

    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""
        return _to_numpy(self._buffer.to_host())

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._buffer.physical_index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # The run that made the tensor is complete, so it is ready on every stream.
        if dl_device is not None and tuple(dl_device) == (_DLPACK_CPU, 0) and copy is not False:
            return self._buffer.to_host().capsule()
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"a tensor on {self.device} can be shared, or copied to the host")
        return self._buffer.capsule()

    def __repr__(self) -> str:
        return f"DeviceTensor(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def _to_numpy(buffer: _core.Buffer) -> NDArray[Any]:
    dtype = dtype_of(buffer.dtype)
    if dtype.kind == "O":
        strings = [text.decode(errors="surrogateescape") for text in buffer.strings()]
        return np.array(strings, dtype).reshape(buffer.shape)
    return np.ndarray(buffer.shape, dtype, buffer)  # type: ignore[arg-type]


def _wrap(value: _core.Buffer | list[_core.Buffer] | None) -> Any:
    if isinstance(value, _core.Buffer):
        return _to_numpy(value) if value.device == "cpu" else DeviceTensor(value)
    return None if value is None else [_wrap(item) for item in value]


def wrap_outputs(values: dict[str, _core.Buffer | list[_core.Buffer] | None]) -> dict[str, Any]:
    return {name: _wrap(value) for name, value in values.items()}


def _from_strings(label: str, array: NDArray[Any]) -> _core.Buffer:
    strings = []
    for item in array.flat:
        if not isinstance(item, str | bytes):
            found = type(item).__name__
            raise InvalidArgumentError(f"{label}: expected objects that are strings, found {found}")
        try:
            text = item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)
        except UnicodeError as error:
            raise InvalidArgumentError(f"{label}: {error}") from None
        strings.append(text)
    return _core.Buffer.from_strings(strings, array.shape)


def _from_numpy(label: str, array: NDArray[Any], writable: bool) -> _core.Buffer:
    if array.dtype.kind in "OSTU" and not writable:
        return _from_strings(label, array)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not _is_known(dtype):
        _add_ml_dtypes()
        names = ", ".join(str(known) for known in _NUMBERS if known.kind != "O")
        raise InvalidArgumentError(f"{label}: expected one of {names}, found {array.dtype}")
    flags = array.flags
    usable = flags.c_contiguous and flags.aligned and array.dtype.isnative
    if writable and not (usable and flags.writeable):
        raise InvalidArgumentError(
            f"{label}: expected a writable, aligned, C-contiguous array in native byte order"
        )
    if not usable:
        array = array.astype(dtype, order="C")
    return _core.Buffer(array.ctypes.data, _NUMBERS[dtype], array.shape, array)


def convert(name: str, value: Any, stream: int, writable: bool) -> object:
    """A Buffer or a DLPack capsule of `value`, which on a GPU is made ready for `stream`."""
    label = f"{'output' if writable else 'input'} {name!r}"
    if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and not writable):
        return _from_numpy(label, np.asarray(value), writable)
    if isinstance(value, DeviceTensor):
        return value._buffer
    if not hasattr(value, "__dlpack__"):
        raise InvalidArgumentError(
            f"{label}: expected a NumPy array or a DLPack tensor, found {type(value).__name__}"
        )
    try:
        on_gpu = value.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
        arguments = {"stream": stream} if on_gpu else {}
        try:
            return value.__dlpack__(max_version=(1, 0), **arguments)
        except TypeError:  # A library from before DLPack 1.
            return value.__dlpack__(**arguments)
    except Exception as error:
        raise InvalidArgumentError(f"{label}: its library cannot share it: {error}") from error


def _strided(name: str, value: Any, writable: bool) -> tuple[_core.Buffer, list[int]]:
    """A Buffer that starts at the first element, and the strides in elements, if it has any."""
    if isinstance(value, np.ndarray) and _is_known(value.dtype):
        whole = value.flags.aligned and all(step % value.itemsize == 0 for step in value.strides)
        if whole and (value.flags.writeable or not writable):
            buffer = _core.Buffer(value.ctypes.data, _NUMBERS[value.dtype], value.shape, value)
            return buffer, [step // value.itemsize for step in value.strides]
    found = convert(name, value, 1, writable)
    if isinstance(found, _core.Buffer):
        return found, []
    return _core.Buffer.from_capsule(found, writable)


def copy_to(tensor: object, device: str) -> Any:
    """A dense copy of an array or a DLPack tensor: in NumPy on the host, else a DeviceTensor."""
    source = _strided("tensor", tensor, False)
    return _wrap(_core.copy_to(*source, _options.text("device", device)))


def copy(to: object, source: object) -> None:
    """Copies between tensors of one dtype and shape, with any strides, on any two devices."""
    _core.copy(*_strided("to", to, True), *_strided("source", source, False))
