"""Checks the arguments of `build` and `load`, so that a wrong one raises a `tempra.Error`."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from tempra import _core, _tactics
from tempra._errors import InvalidArgumentError

PathLike = str | os.PathLike[str]
Shape = Sequence[int]
Shapes = Mapping[str, Shape | tuple[Shape, Shape, Shape] | str]


class Options(TypedDict, total=False):
    """What `build`, `load` and `refit` all take. None stands for the default."""

    device: str | None
    threads: int | None
    memory_limit: int | str | None
    timing_cache: PathLike | None
    require_cache: bool | None
    effort: int | None
    time_limit: float | None
    tactics: PathLike | None
    tactic_sources: str | None
    deterministic: bool | None
    workspace: int | str | None
    selector: _tactics.TacticSelector | _tactics.Select | None
    progress: Callable[[str, int, int], bool | None] | None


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


def shape_range(name: str, value: Any) -> list[list[int]]:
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


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, "True or False", value)
    return value


def _size(name: str, value: object, least: int) -> int:
    size = _core.parse_size(text(name, value)) if isinstance(value, str) else value
    return integer(name, size, least, 64)


def above_zero(name: str, value: object, what: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 2**63:
        raise wrong(name, f"{what} above zero", value)
    return float(value)


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "device": text,
    "threads": partial(integer, least=1, bits=31),
    "memory_limit": partial(_size, least=1),
    "timing_cache": path,
    "require_cache": flag,
    "effort": partial(integer, least=0, bits=2),
    "time_limit": partial(above_zero, what="a number of seconds"),
    "tactics": path,
    "tactic_sources": text,
    "deterministic": flag,
    "workspace": partial(_size, least=0),
}


def make(given: Options) -> tuple[_core.Options, tuple[object, object, object]]:
    """The core's options, and its callbacks."""
    options = _core.Options()
    for name, value in given.items():
        if name not in Options.__annotations__:
            raise wrong("options", "one of " + ", ".join(Options.__annotations__), name)
        if name in _CHECKS and value is not None:
            setattr(options, name, _CHECKS[name](name, value))
    progress = given.get("progress")
    if progress is not None and not callable(progress):
        raise wrong("progress", "a function", progress)
    return options, (progress, *_tactics.adapt(given.get("selector")))


def limits(given: Options) -> Options:
    """Those that hold for a loaded engine, and that its file does not keep."""
    return {"threads": given.get("threads"), "memory_limit": given.get("memory_limit")}


def set_graph(
    options: _core.Options,
    precision: str | None,
    shapes: Shapes | Sequence[Shapes] | None,
    feed: Sequence[str] | None,
) -> None:
    if feed is not None:
        if not isinstance(feed, list | tuple):
            raise wrong("feed", "a list of names", feed)
        options.feed = [text("feed", name) for name in feed]
    if precision is not None:
        options.precision = text("precision", precision)
    if shapes is None:
        return
    for profile in shapes if isinstance(shapes, list | tuple) else [shapes]:
        if not isinstance(profile, Mapping):
            raise wrong("shapes", "a dict of shapes by input name, or a list of such", shapes)
        options.add_profile()
        for name, value in profile.items():
            options.add_shape(text("an input's name", name), *shape_range(name, value))
