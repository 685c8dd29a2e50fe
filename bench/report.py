"""Results as Markdown tables and JSON files."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from bench.suite import TOLERANCES, Row

# The peers with a column of their own. Any other is listed at the end of its row.
PEERS = {
    "gpu": {"eager": "Eager graph", "compile": "torch.compile"},
    "cpu": {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"},
}


def passed(row: Row) -> bool:
    return "failure" not in row and row["error"] <= TOLERANCES[row["precision"]]


def ratio(row: Row) -> float | None:
    """How many times faster than its best peer Tempra ran. None where the case does not count."""
    ratios = [peer["ratio"] for peer in row.get("peers", {}).values() if "ratio" in peer]
    return min(ratios) if ratios and passed(row) else None


def _cells(cells: list[str], notes: str) -> str:
    columns = [cells[0].ljust(19), *(cell.rjust(13) for cell in cells[1:4])]
    return "| " + " | ".join([*columns, *(cell.rjust(7) for cell in cells[4:]), notes]) + " |"


def header(suite: str) -> str:
    titles = ["Case", "Tempra, ms", *PEERS[suite].values(), "Ratio", "Error", "Build s", "Layers"]
    return _cells(titles, "Notes") + "\n|---|" + "--:|" * (len(titles) - 1) + "---|"


def line(row: Row) -> str:
    def number(source: Row, key: str, spec: str) -> str:
        return "-" if source.get(key) is None else format(source[key], spec)

    peers = row.get("peers", {})
    notes = []
    if "failure" in row:
        notes.append(f"FAILED: {row['failure']}")
    elif not passed(row):
        notes.append(f"FAILED: the error is above {TOLERANCES[row['precision']]:g}")
    for name, peer in peers.items():
        if "failure" in peer:
            notes.append(f"{name} failed: {peer['failure']}")
            continue
        if name not in PEERS[row["suite"]]:
            notes.append(f"{name} {peer['ms']:.3f} ms")
        if peer["error"] > TOLERANCES[row["precision"]]:
            notes.append(f"{name}'s error is {peer['error']:.1e}")
    cells = [
        row["case"] + (f" t{row['threads']}" if "threads" in row else ""),
        number(row, "ms", ".3f"),
        *(number(peers.get(name, {}), "ms", ".3f") for name in PEERS[row["suite"]]),
        number({"ratio": ratio(row)}, "ratio", ".2f"),
        number(row, "error", ".1e"),
        number(row, "build_s", ".1f"),
        number(row, "layers", "d"),
    ]
    return _cells(cells, " ".join("; ".join(notes).split())[:300].replace("|", "/"))


def profile(row: Row) -> str:
    lines = [f"{row['case']}: microseconds by layer"]
    for layer in row["profile"]:
        lines.append(f"{layer['time_us']:10.1f}  {layer['tactic']}  {layer['name']}")
    return "\n".join(lines)


def _summary(rows: list[Row]) -> str:
    ratios = [value for value in map(ratio, rows) if value is not None]
    if not ratios:
        return "No case counts."
    text = (
        f"Geometric mean of {len(ratios)} of {len(rows)} cases: "
        f"{statistics.geometric_mean(ratios):.3f} times the best peer's speed."
    )
    for name, title in PEERS[rows[0]["suite"]].items():
        missing = sum("ms" not in row["peers"].get(name, {}) for row in rows if ratio(row))
        if missing:
            text += f" {title} was not timed in {missing} of them."
    return text


def tables(rows: list[Row]) -> str:
    """One table for each suite, precision, exporter and hardware. A case's last row wins."""
    known = {row["suite"]: row["hardware"] for row in rows if "hardware" in row}
    groups: dict[str, dict[tuple[str, int], Row]] = defaultdict(dict)
    for row in rows:
        hardware = row.get("hardware", known.get(row["suite"], row["suite"]))
        title = f"{hardware}, {row['precision']}, {row['exporter']} exporter"
        groups[title][row["case"], row.get("threads", 0)] = row
    parts = []
    for title, group in groups.items():
        members = list(group.values())
        versions = sorted({row["versions"] for row in members if "versions" in row})
        table = "\n".join([header(members[0]["suite"]), *map(line, members)])
        parts += [", ".join([title, *versions]), table, _summary(members)]
    return "\n\n".join(parts)


def save(rows: list[Row], path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(rows, indent=1) + "\n")
    partial.replace(path)


def load(paths: list[Path]) -> list[Row]:
    return [row for path in paths for row in json.loads(path.read_text())]
