"""Checks the arguments of `build` and `load`, so that a wrong one raises a `tempra.Error`."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tempra import _core
from tempra._errors import InvalidArgumentError

PathLike = str | os.PathLike[str]
Shape = Sequence[int]
Shapes = Mapping[str, Shape | tuple[Shape, Shape, Shape] | str]


def wrong(name: str, expected: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name}: expected {expected}, found {value!r:.80}")


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise wrong(name, "a path", value)
    return Path(os.fsdecode(value))


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a str", value)
    return value.encode(errors="backslashreplace").decode()


def integer(name: str, value: Any, least: int, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong(name, "an int", value) from None
    if isinstance(value, bool) or not least <= number < 2**bits:
        raise wrong(name, f"an int from {least} to 2**{bits} - 1", value)
    return number


def _shape_range(name: str, value: Any) -> list[list[int]]:
    label = f"shapes[{name!r}]"
    expected = "a shape, or three shapes (min, opt, max)"
    try:
        if isinstance(value, str):
            shapes = [[int(size) for size in part.split("x")] for part in value.split(":")]
        elif any(hasattr(item, "__len__") for item in value):
            shapes = [list(shape) for shape in value]
        else:
            shapes = [list(value)]
    except (TypeError, ValueError):
        raise wrong(label, expected, value) from None
    if len(shapes) not in (1, 3):
        raise wrong(label, expected, value)
    checked = [[integer(label, size, 0, 63) for size in shape] for shape in shapes]
    return checked * (3 // len(checked))


def make(
    device: str | None,
    threads: int | None,
    memory_limit: int | str | None,
    timing_cache: PathLike | None,
    progress: object,
    precision: str | None = None,
    shapes: Shapes | None = None,
) -> _core.Options:
    options = _core.Options()
    if device is not None:
        options.device = text("device", device)
    if threads is not None:
        options.threads = integer("threads", threads, 1, 31)
    if isinstance(memory_limit, str):
        memory_limit = _core.parse_size(text("memory_limit", memory_limit))
    if memory_limit is not None:
        options.memory_limit = integer("memory_limit", memory_limit, 1, 64)
    if timing_cache is not None:
        options.timing_cache = path("timing_cache", timing_cache)
    if progress is not None and not callable(progress):
        raise wrong("progress", "a function", progress)
    if precision is not None:
        options.precision = text("precision", precision)
    if shapes is not None and not isinstance(shapes, Mapping):
        raise wrong("shapes", "a dict of shapes by input name", shapes)
    for name, value in (shapes or {}).items():
        options.add_shape(text("an input's name", name), *_shape_range(name, value))
    return options
