"""Run a command on a new virtual machine. Without a command, only build the libraries."""

import argparse
import ast
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import Machine, Unavailable


def _knob(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.virtual_gpu", description=__doc__)
    parser.add_argument(
        "--set",
        type=_knob,
        action="append",
        default=[],
        metavar="KNOB=VALUE",
        help="such as cards=2 or kernel_us=1000; may be repeated",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        try:
            variables = Machine.create(Path(directory), **dict(options.set)).environment()
        except (TypeError, Unavailable) as error:
            parser.error(str(error))
        if not options.command:
            return 0
        status = subprocess.call(options.command, env=os.environ | variables)
        return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
