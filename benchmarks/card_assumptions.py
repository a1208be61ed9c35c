"""Peaks under fake=True of other libraries' kernels, against those that an H100 had with data.

    python benchmarks/card_assumptions.py    # about a minute

Needs transformers, peft, trl, bitsandbytes and Triton. The record is of the same suite with FAKE=0.
"""

import json
import tempfile

from harness import ROOT, run_gate
from tabulate import tabulate


def peaks():
    with tempfile.TemporaryDirectory() as folder:
        options = ("card_assumptions_suite.py", "--gpu-budget")
        tests = run_gate(ROOT / "benchmarks", folder, *options, FAKE=1)["tests"]
    return {
        test["nodeid"].partition("::")[2]: measurement["memory"]["peak_allocated_bytes"]
        for test in tests
        for measurement in test["measurements"]
    }


if __name__ == "__main__":
    recorded = json.loads((ROOT / "tests/data/cards/h100-libraries.json").read_text())
    real = recorded["allocated_bytes"]
    rows = [(n, real[n] / 2**20, size / real[n] - 1) for n, size in peaks().items()]
    print(tabulate(rows, ("", "real MiB", "error"), floatfmt=("", ",.1f", "+.2%")))
