"""The verdicts on known regressions and harmless changes, and whether the culprit is named.

    python benchmarks/regressions.py [FOLDER...]    # about eight minutes

The folders are regressions and gpu-regressions in ../shared/data unless given. The README of the
first has the contract of a case.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from harness import ROOT, run_gate, share
from tabulate import tabulate


def rank_of_culprit(path, messages):
    """Among the lines of the case that the failure names, in order. None if none is marked."""
    lines = path.read_text().splitlines()
    marked = next((str(n) for n, line in enumerate(lines, 1) if "# culprit" in line), None)
    named = list(dict.fromkeys(re.findall(rf"{path.name}:(\d+)", "\n".join(messages))))
    return marked and (named.index(marked) + 1 if marked in named else 0)


def main():
    shared = (ROOT.parent / "shared/data" / name for name in ("regressions", "gpu-regressions"))
    folders = [Path(name) for name in sys.argv[1:]] or list(shared)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        suite, rows = Path(folder), []
        for path in (path for each in folders for path in each.glob("test_*.py")):
            shutil.copy(path, suite)
        recorded = run_gate(suite, suite, "--update-baselines")
        unchanged = run_gate(suite, suite, "--gpu-budget", "--gpu-budget-strict")
        for test in run_gate(suite, suite, "--gpu-budget", CHANGED=1)["tests"]:
            path = suite / test["nodeid"].partition("::")[0]
            expected = re.search(r'^EXPECT = "?(\w+)', path.read_text(), re.MULTILINE)[1]
            failed = [check for check in test["checks"] if check["verdict"] == "fail"]
            kinds = [check["kind"] for check in failed]
            messages = [check["message"] for check in failed if check["kind"] == expected]
            is_right = expected in kinds or (expected == "None" and test["outcome"] == "passed")
            rank = rank_of_culprit(path, messages)
            rows.append((path.stem, expected, ", ".join(kinds), is_right, rank))
            print(test["nodeid"], *messages, sep="\n", end="\n\n")
    print(tabulate(rows, ("case", "expected", "failed", "right", "rank of the culprit")))
    named = [0 < row[4] <= 2 for row in rows if row[4] is not None]
    is_green = recorded["status"] == unchanged["status"] == 0
    for test in (*recorded["tests"], *unchanged["tests"]):
        if test["outcome"] != "passed":
            print(f"Unchanged, {test['nodeid']}: {test['reason']}")
    print(f"Unchanged, all pass: {is_green}. Culprit first or second: {share(named)}")
    is_met = is_green and all(row[3] for row in rows) and sum(named) >= 0.9 * len(named)
    sys.exit(0 if is_met else "A target was missed")


if __name__ == "__main__":
    main()
