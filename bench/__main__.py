"""python -m bench {gpu,cpu,report}"""

import argparse
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from bench import cpu, gpu, report, suite


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--cases", nargs="+", default=[], metavar="CASE", help="such as bert-b1, bert or b1")
    add("--json", type=Path, metavar="FILE", help="write the results there after each case")
    add("--exporter", choices=["dynamo", "legacy"], default="dynamo")
    add("--profile", action="store_true", help="print each layer's tactic and time")
    add("--work", type=Path, metavar="DIR", help="keep the exported models there, and reuse them")

    parser = argparse.ArgumentParser("python -m bench", description="Time Tempra and its peers.")
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("gpu", parents=[common], help="against PyTorch").add_argument
    add("--precision", choices=list(suite.TOLERANCES), default="fp16")
    add("--no-peers", action="store_true", help="time no peer but eager PyTorch")
    add("--timeout", type=float, default=240, metavar="S", help="for each step of a case")
    add = commands.add_parser("cpu", parents=[common], help="against ONNX Runtime").add_argument
    add("--threads", type=int, nargs="+", metavar="N", help="default: one, then all cores")
    add("--timeout", type=float, default=1800, metavar="S", help="for each case")
    add = commands.add_parser("report", help="merge JSON results into tables").add_argument
    add("files", type=Path, nargs="+", metavar="FILE")
    return parser


def _measure(cases: list[suite.Case], options: argparse.Namespace) -> list[suite.Row]:
    import tempra

    kind = "cuda" if options.command == "gpu" else "cpu"
    if not any(device["kind"] == kind for device in tempra.devices()):
        sys.exit(f"bench: Tempra finds no {kind} device; `tempra devices` says why")

    rows: list[suite.Row] = []
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    run = gpu.run if options.command == "gpu" else cpu.run
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        options.work = options.work or Path(scratch)
        with closing(run(cases, options, Path(scratch))) as results:
            for row in results:
                if not rows:
                    print(report.header(options.command), file=sys.stderr)
                print(report.line(row), file=sys.stderr, flush=True)
                if "profile" in row:
                    print(report.profile(row), end="\n\n", flush=True)
                rows.append(row)
                if options.json:
                    report.save(rows, options.json)
    return rows


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the workers are ended too.
    try:
        if options.command == "report":
            rows = report.load(options.files)
        else:
            batches = gpu.BATCHES if options.command == "gpu" else cpu.BATCHES
            rows = _measure(suite.select_cases(options.cases, batches), options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(report.tables(rows))
    return 0 if all(map(report.passed, rows)) else 1


if __name__ == "__main__":
    sys.exit(main())
