"""The arguments of `build` that give sample inputs and layers' precisions."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tempra import _core, _options
from tempra._errors import FileError, InvalidArgumentError
from tempra._options import PathLike
from tempra._tensors import convert

Calibration = PathLike | Mapping[str, Any] | Iterable[Any]

_ARRAYS = (".npz", ".npy")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.suffix in _ARRAYS)
    if not files:
        raise InvalidArgumentError(f"calibration: '{path}' has no .npz or .npy files")
    return files


def _read(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            found = np.load(stream)
            return found if isinstance(found, np.ndarray) else dict(found)
    except OSError as error:
        raise FileError(f"cannot read '{file}': {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgumentError(f"cannot read '{file}': {error}") from error


def _items(calibration: object) -> Iterator[Any]:
    """Samples, and the paths of saved ranges."""
    is_one = isinstance(calibration, str | os.PathLike | Mapping) or hasattr(calibration, "shape")
    items = [calibration] if is_one else calibration
    if not isinstance(items, Iterable):
        raise _options.wrong("calibration", "a path, a sample, or an iterable of them", items)
    for item in items:
        if not isinstance(item, str | os.PathLike):
            yield item
            continue
        for file in _files(_options.path("calibration", item)):
            yield _read(file) if file.suffix in _ARRAYS else file


def set_calibration(options: _core.Options, calibration: Calibration) -> None:
    count = saved = 0
    for item in _items(calibration):
        count += 1
        if isinstance(item, Path):
            options.calibration = item
            saved += 1
        else:
            options.add_sample(dict(item) if isinstance(item, Mapping) else {"": item}, convert)
    if count == 0:
        raise InvalidArgumentError("calibration: expected samples, found none")
    if saved > 1:
        raise InvalidArgumentError("calibration: expected one file of saved ranges at most")


def set_layers(options: _core.Options, precisions: Mapping[str, str]) -> None:
    name = "layer_precisions"
    if not isinstance(precisions, Mapping):
        raise _options.wrong(name, "a dict of precisions by pattern", precisions)
    for pattern, precision in precisions.items():
        options.add_layer_precision(_options.text(name, pattern), _options.text(name, precision))
