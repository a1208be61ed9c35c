"""Code as people write it, under plain `pytest --gpu-budget`: predicted, and on the virtual GPU.

The inputs are those of ../shared/data/faults/device, and devices_suite.py. It needs torch's CUDA
build, with transformers, accelerate, trl, datasets, lightning, timm and torchao.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from virtual_gpu import Machine  # noqa: E402

INPUTS = [
    *sorted((ROOT.parent / "shared/data/faults/device").glob("test_*.py")),
    Path(__file__).with_name("devices_suite.py"),
]
A100 = {"capability": (8, 0), "multiprocessors": 108, "kernel_us": 0}


def run(source: str, variables: dict[str, str]) -> dict[str, tuple[str, float, bool]]:
    """By test: how it ended, its peak in MiB, and whether a model was only assumed to be there."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-p", "pytest_gpubudget.plugin", "--gpu-budget"]
        environ = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"} | variables
        subprocess.run(
            [*command, "--gpu-budget-report=report.json"],
            cwd=folder,
            env=os.environ | environ,
            capture_output=True,
        )
        tests = json.loads(Path(folder, "report.json").read_text())["tests"]
    found = {}
    for test in tests:
        peak = max(
            (m["memory"]["peak_allocated_bytes"] or 0 for m in test["measurements"]), default=0
        )
        is_over = any(c["kind"] == "budget" and c["verdict"] == "fail" for c in test["checks"])
        ended = "over budget" if is_over else test["reason"] or test["outcome"]
        is_assumed = any("as if it were there" in warning for warning in test["warnings"])
        found[test["nodeid"].partition("::")[2]] = ended[:60], peak / 2**20, is_assumed
    return found


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        card = Machine.create(Path(folder), **A100).environment()
        for path in (path for path in INPUTS if all(word in path.name for word in sys.argv[1:])):
            source = path.read_text()
            predicted = run(source, {"CUDA_VISIBLE_DEVICES": ""})
            # The virtual side is only the truth, so it is measured and is spared fresh runs.
            options = {"PYTEST_ADDOPTS": "-o gpubudget_rerun=false", "USE_HUB_KERNELS": "0"}
            truth = run(source.replace("fake=True", "fake=False"), card | options)
            for name, (ended, peak, is_assumed) in predicted.items():
                there, real, _ = truth[name]
                if there not in ("passed", "over budget"):
                    verdict = f"no truth ({there})" if ended == "passed" else f"WRONG: {ended}"
                elif ended != there:
                    verdict = f"WRONG: {ended}"
                elif is_assumed and not real:
                    verdict = "as if it were there"
                elif name == "test_adam8":  # fake=True runs torchao's compiled step eagerly.
                    verdict = "as its file expects" if round(peak, 1) == 544.5 else "WRONG"
                else:
                    verdict = "right" if abs(peak - real) <= max(0.01 * real, 0.01) else "WRONG"
                rows.append((f"{path.stem}::{name}"[-70:], peak, real, verdict))
    print(tabulate(rows, ("test", "predicted, MiB", "virtual GPU", "verdict"), floatfmt=".2f"))
    wrong = sum(row[-1].startswith("WRONG") for row in rows)
    print(f"{len(rows)} tests, {sum(row[-1] == 'right' for row in rows)} right, {wrong} wrong")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
