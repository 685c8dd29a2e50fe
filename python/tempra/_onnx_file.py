"""What an ONNX file says of itself, read without its weights and without the onnx package."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tempra._errors import FileError, InvalidModelError

ENGINE_MAGIC = b"TEMPRA\0\0"

# As ONNX spells them, by their numbers.
TYPE_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2"),
)


@dataclass
class Value:
    name: str
    type: str  # Such as "tensor(float)" or "seq(tensor(int64))".
    shape: list[int | str | None]


@dataclass
class Description:
    producer_name: str = ""
    domain: str = ""
    version: int = 2**63 - 1  # What ONNX Runtime gives for none.
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    initializers: dict[str, str] = field(default_factory=dict)  # The elements' types by name.


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for i in range(10):
        value |= (data[at + i] & 127) << 7 * i
        if data[at + i] < 128:
            return value - (value >> 63 << 64), at + i + 1
    raise ValueError


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        size, at = _varint(message, at) if key & 7 in (0, 2) else ({1: 8, 5: 4}[key & 7], at)
        if key & 7 == 0:
            yield key >> 3, size
            continue
        if not 0 <= size <= len(message) - at:
            raise ValueError
        yield key >> 3, message[at : at + size]
        at += size


def _last(message: memoryview | None) -> dict[int, Any]:
    return dict(_fields(message or memoryview(b"")))


def _all(message: memoryview | None, number: int) -> list[Any]:
    return [value for found, value in _fields(message or memoryview(b"")) if found == number]


def _text(value: memoryview | None) -> str:
    return str(value or b"", errors="replace")


def _pairs(message: memoryview, number: int) -> dict[str, str]:
    return {_text(it.get(1)): _text(it.get(2)) for it in map(_last, _all(message, number))}


def _type(message: memoryview | None) -> tuple[str, list[int | str | None]]:
    kinds = _last(message)
    for number, name in ((4, "seq"), (9, "optional")):
        if number in kinds:
            inner, shape = _type(_last(kinds[number]).get(1))
            return f"{name}({inner})", shape if name == "optional" else []
    tensor = _last(kinds.get(1))
    dims = map(_last, _all(tensor.get(2), 1))
    sizes = [dim[1] if dim.get(1, -1) >= 0 else _text(dim.get(2)) or None for dim in dims]
    return f"tensor({TYPE_NAMES[tensor.get(1, 0)]})", sizes


def _value(message: memoryview) -> Value:
    fields = _last(message)
    return Value(_text(fields.get(1)), *_type(fields.get(2)))


def _describe(data: memoryview) -> Description:
    model = _last(data)
    graph = _last(model[7])
    found = Description(
        producer_name=_text(model.get(2)),
        domain=_text(model.get(4)),
        version=model.get(5, Description.version),
        description=_text(model.get(6)),
        graph_name=_text(graph.get(2)),
        graph_description=_text(graph.get(10)),
        custom_metadata_map=_pairs(data, 14),
        inputs=[_value(it) for it in _all(model[7], 11)],
        outputs=[_value(it) for it in _all(model[7], 12)],
    )
    for tensor in _all(model[7], 5):
        fields = _last(tensor)
        found.initializers[_text(fields.get(8))] = TYPE_NAMES[fields.get(2, 0)]
    return found


def read(model: Path | bytes) -> Description | None:
    """None for an engine file."""
    try:
        if isinstance(model, bytes):
            data = memoryview(model)
        else:
            with model.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return None if data[: len(ENGINE_MAGIC)] == ENGINE_MAGIC else _describe(data)
    except OSError as error:
        raise FileError(f"cannot read {str(model)!r}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        from tempra import build

        build(model, device="cpu", effort=0)  # It names the cause.
        raise InvalidModelError("the model's description of itself is damaged") from None


# For each kind of message, the fields by which it leads to tensors, and their kinds.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


def data_files(message: memoryview, kind: str = "model") -> set[str]:
    """Where a model that `read` has taken keeps its external data."""
    if kind == "tensor":
        return {value for key, value in _pairs(message, 13).items() if key == "location"}
    inner = ((value, _PATHS[kind].get(number)) for number, value in _fields(message))
    return {name for value, its in inner if its for name in data_files(value, its)}
