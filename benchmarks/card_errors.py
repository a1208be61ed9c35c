"""Predicted peaks and times against the steps that were recorded on a real card.

    python benchmarks/card_errors.py [--rows] [RECORD.json.gz ...]    # a minute for each

Needs timm and transformers, best in the versions of the record.
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
from harness import ROOT, run_gate, share
from tabulate import tabulate


def busy_ms(step):
    return sum(op["calls"] * us for op in step["operators"] for _, _, us in op["kernels"]) / 1e3


def predicted(saved):
    options = ("card_suite.py", "-n2", "--gpu-budget", f"--gpu-budget-gpu={saved['card']}")
    with tempfile.TemporaryDirectory() as folder:
        names = Path(folder, "names.json")
        names.write_text(json.dumps(list(saved["steps"])))
        report = run_gate(ROOT / "benchmarks", folder, *options, NAMES=names, OMP_NUM_THREADS=1)
    return {m["name"]: m for test in report["tests"] for m in test["measurements"]}


def errors(real, measurement):
    """Of the peak, the card's work and the step. A sweep has no time for a step."""
    time = measurement["gpu_time"]
    return (
        measurement["memory"]["peak_allocated_bytes"] / real["allocated_bytes"] - 1,
        time["busy_s"][1] * 1e3 / busy_ms(real) - 1,
        time["step_s"][1] * 1e3 / real.get("wall_ms", np.nan) - 1,
    )


def compare(path, shows_rows):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    found = predicted(saved)
    # A card may lack an operator for a dtype, and some need values or launch no kernel.
    steps = {n: step for n, step in saved["steps"].items() if step.get("operators") and n in found}
    steps = {n: step for n, step in steps.items() if busy_ms(step) and found[n]["gpu_time"]}
    print(f"\n{path.name}: {saved['card']}, {saved['versions']}")
    rows = {name: errors(real, found[name]) for name, real in steps.items()}
    if shows_rows:
        table = [(name, *row) for name, row in rows.items()]
        print(tabulate(table, ("", "peak", "card's work", "step"), floatfmt="+.1%"))
    table = []
    for kind in dict.fromkeys(name.partition("/")[0] for name in rows):
        own = np.abs([row for name, row in rows.items() if name.startswith(kind)])
        pairs = np.percentile(own, [50, 90], axis=0).T
        cells = ("-" if np.isnan(median) else f"{median:.1%}, {high:.1%}" for median, high in pairs)
        table.append((kind, len(own), *cells))
    print(tabulate(table, ("median, 90th", "steps", "peak", "card's work", "step")))
    timed = [(s["wall_ms"] / 1e3, found[n]["gpu_time"]) for n, s in steps.items() if "wall_ms" in s]
    is_under = [real_s < (time["least_s"] or 0) for real_s, time in timed]
    is_over = [real_s > (time["most_s"] or np.inf) for real_s, time in timed]
    print(f"Real steps under the predicted range: {share(is_under)}; over it: {share(is_over)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="*", type=Path)
    parser.add_argument("--rows", action="store_true")
    arguments = parser.parse_args()
    for path in arguments.records or sorted((ROOT / "tests/data/cards").glob("*.json.gz")):
        compare(path, arguments.rows)
