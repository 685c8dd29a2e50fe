"""Clocks and memory gauges of the GPU. All work goes on PyTorch's current stream."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda"
SAMPLES, RUNS_PER_SAMPLE = 15, 10
LONG_RUN_MS = 16  # A run that takes longer is a sample by itself.

Launch = Callable[[], object]


def start() -> dict[str, str]:
    """Makes a new stream current, and says what the machine is."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return {"hardware": torch.cuda.get_device_name(), "versions": f"PyTorch {torch.__version__}"}


def stream() -> Any:
    return torch.cuda.current_stream()


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def synchronize() -> None:
    torch.cuda.synchronize()


def rest() -> None:
    """Leaves the GPU idle, and its spare memory free, for the other cases."""
    synchronize()
    torch.cuda.empty_cache()


def pinned(tensor: Any) -> Any:
    return tensor.pin_memory()


def _median_ms(launch: Launch, samples: int, runs: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    synchronize()
    for _ in range(2 * runs):
        launch()
    events[0].record()
    for event in events[1:]:
        for _ in range(runs):
            launch()
        event.record()
    synchronize()
    times = [events[i].elapsed_time(events[i + 1]) for i in range(samples)]
    return float(statistics.median(times)) / runs


def time_ms(launch: Launch) -> float:
    """The median time of `launch` on the device, after two samples' worth of runs to warm up."""
    long = _median_ms(launch, samples=1, runs=1) > LONG_RUN_MS
    return _median_ms(launch, SAMPLES, 1 if long else RUNS_PER_SAMPLE)


def host_us(launch: Launch, wait: bool = True) -> float:
    """The median time that `launch` keeps its caller, who may first wait for the run before."""
    samples = []
    # A core that has waited runs slowly for a while.
    awake = time.perf_counter() + (0 if wait else 0.05)
    while time.perf_counter() < awake:
        pass
    for _ in range(SAMPLES):
        if wait:
            synchronize()
        begin = time.perf_counter()
        launch()
        samples.append(time.perf_counter() - begin)
    synchronize()
    return float(statistics.median(samples)) * 1e6


def as_graph(function: Launch) -> tuple[Launch, Any]:
    """What replays `function` as a CUDA graph, and the tensor that each replay writes."""
    for _ in range(3):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream()):
        output = function()
    return graph.replay, output


def free_bytes() -> int:
    """By the driver's count, which is of the whole device."""
    synchronize()
    return int(torch.cuda.mem_get_info()[0])


def run_bytes(function: Launch) -> tuple[int, int]:
    """What a PyTorch call needs beyond what is resident: by the allocator's peak, and by the
    driver's count. No captured graph may be alive, as cuBLAS's workspace is made anew."""
    function()
    synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    rest()
    torch.cuda.reset_peak_memory_stats()
    resident, free = torch.cuda.memory_allocated(), free_bytes()
    function()
    return int(torch.cuda.max_memory_allocated() - resident), free - free_bytes()
