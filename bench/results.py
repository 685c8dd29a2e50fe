"""What the rows of a run amount to, and their JSON files."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.suite import MODELS, TOLERANCES, Row


def tolerance(row: Row) -> float:
    return float(row.get("tolerance", TOLERANCES[row["precision"]]))


def passed(row: Row) -> bool:
    return "failure" not in row and row["error"] <= tolerance(row)


def faults(part: Row, tolerance: float, path: str = "") -> Iterator[str]:
    """Each measurement within `part` that failed or gave a wrong answer."""
    if "failure" in part:
        yield f"{path}{part['failure']}"
    elif part.get("error", 0) > tolerance:
        yield f"{path}the error is {part['error']:.1e}, above {tolerance:g}"
    for key, inner in part.items():
        if isinstance(inner, dict) and key != "peers":
            yield from faults(inner, tolerance, f"{path}{key}: ")


def complete(row: Row) -> bool:
    """Whether all that was asked of Tempra was measured, and right."""
    return not any(faults(row, tolerance(row)))


def ratio(row: Row) -> float | None:
    """How many times faster than its best peer Tempra ran. None where the case does not count."""
    ratios = [peer["ratio"] for peer in row.get("peers", {}).values() if "ratio" in peer]
    return min(ratios) if ratios and passed(row) else None


def ratios(rows: list[Row]) -> list[float]:
    return [value for value in map(ratio, rows) if value is not None]


def mean_ratio(rows: list[Row]) -> float:
    return statistics.geometric_mean(ratios(rows))


def model_and_batch(row: Row) -> tuple[str, str]:
    model, found, batch = row["case"].rpartition("-b")
    return (MODELS.get(model, model), batch) if found else (MODELS.get(batch, batch), "")


def is_outside(row: Row) -> bool:
    return ":" in row["case"]


def grouped(rows: list[Row]) -> dict[str, list[Row]]:
    """The rows that belong in one table, by its title. A case's last row wins."""
    known = {row["suite"]: row["hardware"] for row in rows if "hardware" in row}
    groups: dict[str, dict[tuple[str, int], Row]] = defaultdict(dict)
    for row in rows:
        hardware = row.get("hardware", known.get(row["suite"], row["suite"]))
        title = f"{hardware}, {row['precision']}, {row['exporter']} exporter"
        title += f", tactics from {row['tactics']}" if "tactics" in row else ""
        title += ", outside the suite" if is_outside(row) else ""
        title += ", one engine for many shapes" if row["suite"] == "shapes" else ""
        title += ", decoding with a static cache" if row["suite"] == "decode" else ""
        title = f"{hardware}, tasks" if row["suite"] == "tasks" else title
        groups[title][row["case"], row.get("threads", 0)] = row
    return {title: list(group.values()) for title, group in groups.items()}


def write(text: str, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def save(rows: list[Row], path: Path) -> None:
    write(json.dumps(rows, indent=1) + "\n", path)


def load(paths: list[Path]) -> list[Row]:
    rows: list[Row] = []
    needed = {"suite", "case", "precision", "exporter"}
    for path in paths:
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from error
        if not isinstance(found, list) or not all(
            isinstance(row, dict) and needed <= row.keys() for row in found
        ):
            raise ValueError(f"{path} was not written by this benchmark's --json")
        rows += found
    return rows
