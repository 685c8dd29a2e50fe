"""A model that a cluster builds once for each kind of device."""

import asyncio
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ray

from tempra import _engine, _onnx_file, _options, _process
from tempra._errors import DeviceError, FileError, InvalidModelError

_LEASE_SECONDS = 20.0


class _Registry:
    """Keeps the engine files. The right to build one lapses unless its holder renews it."""

    def __init__(self) -> None:
        self.engines: dict[str, bytes] = {}
        self.leases: dict[str, float] = {}
        self.builds: list[str] = []

    async def fetch(self, kind: str) -> bytes | None:
        """None tells the caller to build it."""
        while kind not in self.engines:
            if self.leases.get(kind, 0) < time.monotonic():
                await self.renew(kind, _LEASE_SECONDS)
                return None
            await asyncio.sleep(0.1)
        return self.engines[kind]

    async def renew(self, kind: str, seconds: float) -> None:
        self.leases[kind] = time.monotonic() + seconds

    async def publish(self, kind: str, content: bytes) -> None:
        self.engines.setdefault(kind, content)
        self.builds.append(kind)

    async def history(self) -> list[str]:
        return self.builds


def _files(model: Any) -> dict[str, bytes]:
    """The model, and its external data by their paths from it."""
    if isinstance(model, _engine.Engine):
        return {"": _engine.to_bytes(model)}
    source = _engine._source(model)
    description = _onnx_file.read(source)
    if isinstance(source, bytes):
        return {"": source}
    try:
        files = {"": source.read_bytes()}
        for name in _onnx_file.data_files(memoryview(files[""])) if description else ():
            if not name or Path(name).is_absolute() or ".." in Path(name).parts:
                raise InvalidModelError(f"the model's data {name!r} lies outside its folder")
            files[name] = (source.parent / name).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {error.filename!r}: {error.strerror}") from None
    return files


def _describe(name: str | None) -> dict[str, Any]:
    name = name or _process.settings()["device"]["value"]
    for device in _process.devices():
        if name in ("", device["id"], device["kind"]):
            return device
    raise DeviceError(f"this worker has no device {name!r}; `tempra devices` says why")


class SharedModel:
    """An ONNX model, an engine file or an Engine, which any worker can open with no shared disk.

    Make it on the driver, and pass it to workers. The options are those of `tempra.build`, or for
    an engine those of `tempra.load`.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        limits = model._limits if isinstance(model, _engine.Engine) else {}
        self._options: Any = {**limits, **options}
        files = _files(model)
        if files[""].startswith(_onnx_file.ENGINE_MAGIC):
            checked: Any = {name: it for name, it in options.items() if name != "retune"}
            _options.make(checked)
        self._files = ray.put(files)
        here = ray.get_runtime_context().get_node_id()
        placement = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(here, soft=True)
        self._registry = ray.remote(
            num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=placement
        )(_Registry).remote()

    def engine(self) -> _engine.Engine:
        """On this worker's device. The first worker with each kind builds, and the others wait."""
        device = _describe(self._options.get("device"))
        kind = f"{device['name']} ({device['architecture']}) {device['libraries']}"
        content = ray.get(self._registry.fetch.remote(kind))
        if content is not None:
            limits = _options.limits(self._options)
            return _engine.from_bytes(content, device=device["id"], **limits)
        done = threading.Event()

        def keep_lease() -> None:
            while not done.wait(_LEASE_SECONDS / 10):
                self._registry.renew.remote(kind, _LEASE_SECONDS)
            self._registry.renew.remote(kind, 0)

        threading.Thread(target=keep_lease, daemon=True).start()
        try:
            engine = self._build(device["id"])
            ray.get(self._registry.publish.remote(kind, _engine.to_bytes(engine)))
            return engine
        finally:
            done.set()

    def builds(self) -> list[str]:
        """The kind of device of each build so far."""
        return list(ray.get(self._registry.history.remote()))

    def _build(self, device: str) -> _engine.Engine:
        files, options = dict(ray.get(self._files)), {**self._options, "device": device}
        model = files.pop("")
        if model.startswith(_onnx_file.ENGINE_MAGIC):
            return _engine.from_bytes(model, **options)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            return _engine.build(model, **{"data_folder": folder, **options})
