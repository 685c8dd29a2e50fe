"""Runs a program with Tempra in ONNX Runtime's place.

usage: python -m tempra.ort (SCRIPT | -m MODULE) [ARGUMENT...]
"""

import runpy
import sys
from pathlib import Path

from tempra import ort


def main() -> None:
    as_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + as_module]
    if not sys.argv or sys.argv[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    ort.install()
    if as_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
