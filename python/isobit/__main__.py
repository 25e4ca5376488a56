"""The `isobit` command: runs the native program that the package carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import isobit

PROGRAM = Path(isobit.__file__).parent / "bin" / "isobit"


def main() -> NoReturn:
    # Python ignores SIGPIPE, which the program would inherit.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(PROGRAM, ["isobit", *sys.argv[1:]], os.environ | {"ISOBIT_PYTHON": sys.executable})


if __name__ == "__main__":
    main()
