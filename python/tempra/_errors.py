"""The exceptions, one for each code of the C++ API."""


class Error(Exception):
    """The base of every failure in Tempra."""

    node: str = ""
    """The ONNX node at fault, or empty."""


class InvalidArgumentError(Error, ValueError):
    """A wrong option, setting, input name, dtype, shape or index."""


class InvalidModelError(Error):
    """The ONNX model is malformed."""


class UnsupportedError(Error):
    """The model is valid, but needs something that Tempra lacks."""


class InvalidEngineError(Error):
    """The engine file is damaged or from a newer release."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class DeviceError(Error):
    """The device is missing, unusable or has failed."""


class OutOfMemoryError(Error):
    """A memory limit, or the memory itself, ran out."""


class CancelledError(Error):
    """The progress callback stopped the build."""


class InternalError(Error):
    """A fault in Tempra."""


_BY_CODE: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: InvalidModelError,
    3: UnsupportedError,
    4: InvalidEngineError,
    5: FileError,
    6: DeviceError,
    7: OutOfMemoryError,
    8: CancelledError,
    9: InternalError,
}

for _kind in (Error, *_BY_CODE.values()):
    _kind.__module__ = "tempra"


def from_code(code: int, message: str, node: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.node = node
    return error
