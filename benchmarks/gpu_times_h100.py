"""Predicted times against those that `gpubudget selfcheck` measured, by default on an H100.

    python benchmarks/gpu_times_h100.py [SELFCHECK.json]    # about a minute

The constants are not fitted to these, but several rules were written with them at hand.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import ROOT, run_gate, share
from tabulate import tabulate

SUITE = """
import json, os, pytest, torch
from pytest_gpubudget.cli.selfcheck.times import KERNELS, STEPS

@pytest.mark.gpu_budget(fake=True)
@pytest.mark.parametrize("name", json.loads(os.environ["NAMES"]))
def test_it(profiler, name):
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    profiler((KERNELS.get(name) or STEPS[name])(profiler.device), name=name, warmup=1, steps=2)
"""


def by_name(report):
    return {m["name"]: m["gpu_time"] for test in report["tests"] for m in test["measurements"]}


def main():
    recorded = ROOT / "tests/data/selfcheck-h100-torch-2.11.json"
    saved = json.loads(Path(sys.argv[1] if len(sys.argv) > 1 else recorded).read_text())
    names = [*saved["kernels"], *(n for n in saved["steps"] if not n.startswith("compiled"))]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(SUITE)
        options = ("--gpu-budget", f"--gpu-budget-gpu={saved['predicted_for']}")
        run = partial(run_gate, folder, folder, *options, NAMES=json.dumps(names))
        times, again = (by_name(run(OMP_NUM_THREADS=n, PYTHONHASHSEED=n)) for n in (1, 2))
    print("The same in a second process:", share([times[name] == again[name] for name in times]))
    print("Without a prediction:", ", ".join(name for name in names if not times.get(name)))
    for part in ("kernels", "steps"):
        rows, is_within, is_under = [], [], []
        for name, real in saved[part].items():
            if (time := times.get(name)) and "wall_ms" in real["plain"]:
                busy_ms = real["profiled"].get("busy_ms") or np.nan  # Time may have run out.
                wall_ms, ours = real["plain"]["wall_ms"], (time["busy_s"][1], time["step_s"][1])
                errors = ours[0] * 1e3 / busy_ms - 1, ours[1] * 1e3 / wall_ms - 1
                rows.append((name, busy_ms, errors[0], wall_ms, errors[1]))
                is_under.append(wall_ms / 1e3 < (time["least_s"] or 0))
                is_within.append(not is_under[-1] and wall_ms / 1e3 <= (time["most_s"] or np.inf))
        headers = (part, "card's work, ms", "error", "step, ms", "error")
        print(tabulate(rows, headers, floatfmt=("", ".3f", "+.0%", ".3f", "+.0%")))
        for title, column in (("card's work", 2), ("step", 4)):
            known = [abs(row[column]) for row in rows if not np.isnan(row[column])]
            median, high = np.percentile(known, [50, 90])
            print(f"{len(known)} {part}, {title}: median {median:.1%}, 90th percentile {high:.1%}")
        print(f"Within the range: {share(is_within)}. Under it: {share(is_under)}\n")


if __name__ == "__main__":
    main()
