"""The gpubudget command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pytest_gpubudget import __version__
from pytest_gpubudget.errors import SettingError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpubudget", description="Tools of pytest-gpubudget.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "run known workloads on the local GPU, and check each reading against its known value"
    selfcheck = commands.add_parser("selfcheck", help=about, description=about)
    selfcheck.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or cpu")
    selfcheck.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("gpubudget-selfcheck.json"),
        help="where the figures are saved (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    return _selfcheck(arguments.device, arguments.output)


def _selfcheck(device_name: str, output: Path) -> int:
    """0 if no reading is wrong, 1 if one is, and 2 if nothing could be checked or saved."""
    from tabulate import tabulate

    from pytest_gpubudget import environment, selfcheck
    from pytest_gpubudget.files import write_atomically
    from pytest_gpubudget.measure.backend import resolve_device
    from pytest_gpubudget.report import document, summary

    try:
        device = resolve_device(device_name)
    except SettingError as error:
        return _error(f"{error}. Nothing was checked; --device cpu checks the CPU back end.")
    readings, card = selfcheck.run(device), selfcheck.card_of(device).name
    saved = {
        "schema": 1,
        "date": document.now(),
        "environment": environment.describe(device),
        "predicted_for": card,
        "readings": [asdict(reading) | {"verdict": reading.verdict} for reading in readings],
    }
    rows = [
        (
            *(r.name, _figure(r.expected), _figure(r.measured), _figure(r.predicted)),
            f"{r.predicted / r.measured - 1:+.2%}" if r.predicted and r.measured else "",
            *(r.unit, r.verdict, r.error or r.hidden),
        )
        for r in readings
    ]
    print(summary.device_line(saved), end="\n\n")
    headers = ("reading", "expected", "measured", f"predicted for {card}", "off by")
    alignment = ("left", *["right"] * 4)
    print(
        tabulate(rows, (*headers, "unit", "verdict", ""), colalign=alignment, disable_numparse=True)
    )
    try:
        write_atomically(output, document.render(saved).encode())
    except OSError as error:
        return _error(f"cannot write {output}: {error.strerror}")
    print(f"\nSaved the figures in {output}")
    return int(any(reading.verdict == "fail" for reading in readings))


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{round(value, 2):,}"


def _error(message: str) -> int:
    print(f"gpubudget selfcheck: {message}", file=sys.stderr)
    return 2
