"""The throughput of `tempra serve` on MiniLM, with and without batches."""

import argparse
import http.client
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from bench import suite

CLIENTS, MOST_BATCH = 32, 32
WARM_SECONDS, SECONDS = 2, 4


def _client(address: str, head: bytes, data: bytes, start: float) -> tuple[list[float], bytes]:
    """Asks again as soon as it has its answer. Gives the latencies, and the last output."""
    link = http.client.HTTPConnection(address)
    headers, latencies = {"Inference-Header-Content-Length": str(len(head))}, []
    while (now := time.time()) < start + SECONDS:
        link.request("POST", "/v2/models/minilm/infer", head + data, headers)
        response = link.getresponse()
        body = response.read()
        if response.status != 200:
            raise RuntimeError(body.decode())
        if now >= start:
            latencies.append(time.time() - now)
    link.close()
    return latencies, body[int(response.headers["Inference-Header-Content-Length"]) :]


def _load(
    engine: Path, max_batch: int, head: bytes, data: bytes
) -> tuple[list[float], list[bytes]]:
    command = [sys.executable, "-m", "tempra", "serve", str(engine), "--port", "0"]
    with (
        subprocess.Popen([*command, f"--max-batch={max_batch}"], stdout=subprocess.PIPE) as server,
        ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as pool,
    ):
        try:
            assert server.stdout is not None
            address = server.stdout.readline().decode().partition("//")[2].strip()
            list(pool.map(time.sleep, [1] * CLIENTS))  # So that all have started.
            start = time.time() + WARM_SECONDS
            jobs = [pool.submit(_client, address, head, data, start) for _ in range(CLIENTS)]
            results = [job.result() for job in jobs]
        finally:
            server.terminate()
    return [it for latencies, _ in results for it in latencies], [last for _, last in results]


def table(options: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    """Lines of Markdown, each with whether its answers were right."""
    import tempra
    from bench import models

    model, tensors = models.make_model("minilm"), models.make_inputs("minilm", 1)
    expected = model(*tensors.values()).detach().numpy().ravel()
    inputs = [
        {
            "name": name,
            "datatype": "INT64",
            "shape": it.shape,
            "parameters": {"binary_data_size": it.nbytes},
        }
        for name, it in tensors.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    data = b"".join(it.numpy().tobytes() for it in tensors.values())
    shapes = dict.fromkeys(tensors, ":".join(f"{n}x{models.TOKENS}" for n in (1, 8, MOST_BATCH)))

    yield (
        "| Precision | `--max-batch` | Requests/s | Ratio | Median, ms | 99th percentile | Error |",
        True,
    )
    yield "|---|--:|--:|--:|--:|--:|--:|", True
    with tempfile.TemporaryDirectory() as folder:
        path, engine = Path(folder, "minilm.onnx"), Path(folder, "minilm.tempra")
        models.export(model, models.make_inputs("minilm", 2), path, "legacy", ("batch", "length"))
        for precision in options.precision:
            tempra.build(path, precision=precision, shapes=shapes).save(engine)
            rates = []
            for max_batch in (1, MOST_BATCH):
                latencies, outputs = _load(engine, max_batch, head, data)
                error = max(
                    suite.relative_error(np.frombuffer(it, np.float32), expected) for it in outputs
                )
                rates.append(len(latencies) / SECONDS)
                cuts = statistics.quantiles(latencies, n=100)
                yield (
                    f"| {precision} | {max_batch} | {rates[-1]:.0f} | {rates[-1] / rates[0]:.2f} "
                    f"| {cuts[49] * 1e3:.1f} | {cuts[98] * 1e3:.1f} | {error:.1e} |",
                    error <= suite.TOLERANCES[precision],
                )
