"""Results as Markdown tables."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bench import results
from bench.suite import Row

# The peers with a column of their own. Any other is listed under the table.
PEERS = {
    "gpu": {"eager": "Eager graph", "compile": "`torch.compile`"},
    "cpu": {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"},
    "tasks": {"onnxruntime": "ONNX Runtime"},
}
PEERS["decode"] = PEERS["gpu"]
# Measured fp16 TFLOP/s, and TB/s from memory.
PEAKS = {"NVIDIA H100 80GB HBM3": (798.0, 3.0)}
MIB = 2**20

Peaks = Sequence[float] | None
Cells = list[tuple[str, str]]  # Each with the title of its column.


def _get(source: Any, *keys: str) -> Any:
    for key in keys:
        source = (source or {}).get(key)
    return source


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _quotient(a: float | None, b: float | None, decimals: int = 2) -> str:
    return _number(a / b if a is not None and b else None, decimals)


def _error(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1e3:.1f}e-3" if 1e-4 <= value < 1e-2 else f"{value:.1e}"


def _plain(text: str) -> str:
    return " ".join(text.split())[:300].replace("|", "/").replace("<", "&lt;")


def _table(lines: list[Cells]) -> str:
    titles = [title for title, _ in lines[0]]
    head = ["| " + " | ".join(titles) + " |", "|---|" + "--:|" * (len(titles) - 1)]
    body = ["| " + " | ".join(_plain(cell) for _, cell in line) + " |" for line in lines]
    return "\n".join(head + body)


def _case(row: Row) -> Cells:
    model, batch = results.model_and_batch(row)
    return [("Model", model), ("Batch", batch)]


def floor_ms(row: Row, peaks: Peaks = None) -> float | None:
    """The larger of the operations' time and the weights' time, at the GPU's peak rates."""
    peaks = peaks or PEAKS.get(row.get("hardware", ""))
    operations, weights = _get(row, "work", "operations"), _get(row, "work", "weights_read")
    if not peaks or operations is None or row["precision"] != "fp16":
        return None
    return float(max(operations / peaks[0], 2 * weights / peaks[1])) / 1e9


def _gpu_speed(row: Row, peaks: Peaks) -> Cells:
    floor = floor_ms(row, peaks)
    floors = [("Floor", _number(floor, 3)), ("Time / floor", _quotient(row.get("ms"), floor, 1))]
    return [
        *_case(row),
        ("Tempra", _number(row.get("ms"), 3)),
        *(
            (title, _number(_get(row, "peers", name, "ms"), 3))
            for name, title in PEERS["gpu"].items()
        ),
        ("Ratio", _number(results.ratio(row), 2)),
        *(floors if row["precision"] == "fp16" else []),
        ("Error", _error(row.get("error"))),
        ("Build, s", _number(row.get("build_s"), 1)),
    ]


def _cpu_speed(row: Row) -> Cells:
    cells = [*_case(row), ("Threads", str(row["threads"])), ("Tempra", _number(row.get("ms"), 1))]
    for name, title in PEERS["cpu"].items():
        peer = _get(row, "peers", name)
        cells += [(title, _number(_get(peer, "ms"), 1)), ("Ratio", _number(_get(peer, "ratio"), 2))]
    return [
        *cells,
        ("Peak, GFLOP/s", _number(row.get("peak_gflops"), 0)),
        ("Share", _number(row.get("peak_share"), 2)),
        ("Error", _error(row.get("error"))),
        ("Build, s", _number(row.get("build_s"), 1)),
    ]


def _task_speed(row: Row) -> Cells:
    def digits(ms: float | None) -> str:
        return "-" if ms is None else f"{ms:.3g}"

    return [
        ("Task", row["case"]),
        ("Threads", str(row["threads"])),
        ("Tempra", digits(row.get("ms"))),
        ("ONNX Runtime", digits(_get(row, "peers", "onnxruntime", "ms"))),
        ("Ratio", _number(results.ratio(row), 2)),
        ("Error", _error(row.get("error"))),
    ]


def _fresh(row: Row) -> Cells:
    load, build, peer = (_get(row, "fresh", side) for side in ("load", "build", "onnxruntime"))
    return [
        _case(row)[0],
        ("Peak memory, MiB", _quotient(_get(load, "peak_bytes"), MIB, 0)),
        ("ONNX Runtime's", _quotient(_get(peer, "peak_bytes"), MIB, 0)),
        ("First answer, s", _number(_get(load, "answer_s"), 3)),
        ("ONNX Runtime's", _number(_get(peer, "answer_s"), 3)),
        ("Build at effort 0, s", _number(_get(build, "open_s"), 3)),
        ("ONNX Runtime's opening", _number(_get(peer, "open_s"), 3)),
    ]


def _memory(row: Row) -> Cells:
    def lowest(key: str) -> float | None:
        found = [_get(peer, "memory", key) for peer in row.get("peers", {}).values()]
        return min((value for value in found if value is not None), default=None)

    own = row["memory"]
    return [
        *_case(row),
        ("Weights, MiB", _quotient(own["weights"], MIB, 1)),
        ("Arena", _quotient(own["arena"], MIB, 1)),
        ("Tempra's peak", _quotient(own["peak"], MIB, 1)),
        ("PyTorch's peak", _quotient(lowest("peak"), MIB, 1)),
        ("Share", _quotient(own["peak"], lowest("peak"))),
        ("Tempra, by the driver", _quotient(own["driver"], MIB, 0)),
        ("PyTorch, by the driver", _quotient(lowest("driver"), MIB, 0)),
        ("Call, µs", _number(row.get("queued_us"), 1)),
        ("After a wait", _number(row.get("host_us"), 1)),
        ("PyTorch's replay after a wait", _number(_get(row, "peers", "eager", "host_us"), 1)),
    ]


def _startup(row: Row) -> Cells:
    answers = {True: "yes", False: "no", None: "-"}
    return [
        *_case(row),
        ("Cold build, s", _number(row.get("build_s"), 1)),
        ("Warm build, s", _number(_get(row, "warm_build", "s"), 1)),
        ("Same bytes", answers[_get(row, "warm_build", "identical")]),
        ("Timed anew", answers[_get(row, "warm_build", "cache_changed")]),
        ("File, MiB", _quotient(row.get("file_bytes"), MIB, 1)),
        ("File / weights", _quotient(row.get("file_bytes"), _get(row, "memory", "weights"))),
        ("First answer, s", _number(_get(row, "first_answer", "s"), 2)),
    ]


def _host_arrays(row: Row) -> Cells:
    cells = [*_case(row), ("On the device", _number(row.get("ms"), 3))]
    for kind in ("pageable", "pinned"):
        cells += [
            (f"{kind.title()}: copies alone", _number(_get(row, kind, "copies_ms"), 3)),
            ("One at a time", _number(_get(row, kind, "alone_ms"), 3)),
            ("In flight", _number(_get(row, kind, "in_flight_ms"), 3)),
        ]
    return cells


# The further tables of a run, each for the rows that have its key.
_EXTRAS: dict[str, Callable[[Row], Cells]] = {
    "memory": _memory,
    "warm_build": _startup,
    "pageable": _host_arrays,
    "fresh": _fresh,
}


def _shapes(row: Row) -> Iterator[str]:
    if "range" in row:
        yield f"BERT-base for {row['range']}, built in {row['build_s']:.1f} s."
    lines = [
        [
            ("Shape", shape),
            ("One engine", _number(ranged.get("ms"), 3)),
            ("Fixed shape", _number(_get(row, "fixed", shape, "ms"), 3)),
            ("Time / fixed", _quotient(ranged.get("ms"), _get(row, "fixed", shape, "ms"))),
            ("Error", _error(ranged.get("error"))),
        ]
        for shape, ranged in row.get("ranged", {}).items()
    ]
    cycles = [
        [
            ("Shapes", shapes),
            ("In turn", _number(cycle.get("ms"), 3)),
            ("Each repeated", _number(cycle.get("repeating_ms"), 3)),
            ("Time / repeated", _quotient(cycle.get("ms"), cycle.get("repeating_ms"))),
        ]
        for shapes, cycle in row.get("cycles", {}).items()
    ]
    yield from map(_table, filter(None, [lines, cycles]))


def _notes(row: Row) -> Iterator[str]:
    tolerance = results.tolerance(row)
    yield from (f"FAILED: {fault}" for fault in results.faults(row, tolerance))
    for name, peer in row.get("peers", {}).items():
        yield from results.faults(peer, tolerance, f"{name}: ")
        if "ms" in peer and name not in PEERS[row["suite"]]:
            yield f"{name} took {peer['ms']:.3f} ms"


def _summary(rows: list[Row]) -> str:
    ratios = results.ratios(rows)
    if not ratios:
        return "No case counts."
    text = (
        f"Geometric mean of {len(ratios)} of {len(rows)} cases: "
        f"{results.mean_ratio(rows):.3f} times the best peer's speed. "
        f"The lowest is {min(ratios):.2f}."
    )
    for name, title in PEERS[rows[0]["suite"]].items():
        missing = sum(not _get(row, "peers", name, "ms") for row in rows if results.ratio(row))
        if missing:
            text += f" {title} was not timed in {missing} of them."
        elif rows[0]["suite"] == "cpu":
            own = [row["peers"][name]["ratio"] for row in rows if results.ratio(row)]
            text += f" Against {title}: {statistics.geometric_mean(own):.3f}, and {min(own):.2f}."
    if own := [_get(row, "own", "ratio") for row in rows if _get(row, "own", "ratio")]:
        peers = [row["peers"]["onnxruntime"]["ratio"] for row in rows if _get(row, "own", "ratio")]
        alone = [peer / time for peer, time in zip(peers, own, strict=True)]
        text += (
            " Without oneDNN, against ONNX Runtime: "
            f"{statistics.geometric_mean(alone):.3f}, and {min(alone):.2f}."
        )
    return text


def _section(rows: list[Row], peaks: Peaks) -> Iterator[str]:
    if rows[0]["suite"] == "shapes":
        yield from _shapes(rows[0])
    elif rows[0]["suite"] == "tasks":
        yield _table([_task_speed(row) for row in rows])
    else:
        gpu = rows[0]["suite"] != "cpu"
        yield _table([_gpu_speed(row, peaks) if gpu else _cpu_speed(row) for row in rows])
        yield _summary(rows)
    for key, cells in _EXTRAS.items():
        if lines := [cells(row) for row in rows if key in row]:
            yield _table(lines)
    if notes := [_plain(f"- {row['case']}: {note}") for row in rows for note in _notes(row)]:
        yield "\n".join(notes)


def tables(rows: list[Row], peaks: Peaks = None) -> str:
    """Times are in milliseconds unless a column says otherwise."""
    parts = []
    for title, members in results.grouped(rows).items():
        versions = sorted({row["versions"] for row in members if "versions" in row})
        parts += [_plain(", ".join([title, *versions])), *_section(members, peaks)]
    return "\n\n".join(parts)


def progress(row: Row) -> str:
    figures = [f"{row['ms']:.3f} ms"] if "ms" in row else []
    if ratio := results.ratio(row):
        figures.append(f"{ratio:.2f} times the best peer's speed")
    return f"{row['case']}: " + ("; ".join([*figures, *map(_plain, _notes(row))]) or "done")


def profile(row: Row) -> str:
    lines = [f"{row['case']} in {row['precision']}: microseconds by layer"]
    for layer in row["profile"]:
        lines.append(f"{layer['time_us']:10.1f}  {layer['tactic']}  {layer['name']}")
    return "\n".join(lines)
