"""The `tempra` command: hands over to the program that lies beside the library."""

import os
import signal
import sys
from typing import NoReturn

from tempra import _core


def main() -> NoReturn:
    program = _core.library_path().resolve().parent.parent / "bin" / "tempra"
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(program, ["tempra", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"tempra: cannot start {program}: {error.strerror}")


if __name__ == "__main__":
    main()
