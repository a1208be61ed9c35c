"""The gate's verdicts without a GPU, against what the edits in card_changes.py did on a card.

    python benchmarks/card_verdicts.py [--rows] RECORD.json.gz    # about three minutes

The record is from `card_timing.py changes`. Needs torchvision, and best the record's torch.
An edit is *slower* if the card's work or the step grew by 15%, and *no slower* if neither grew
by 5%. In between, either verdict is right.
"""

import argparse
import gzip
import json
import shutil
import tempfile
from pathlib import Path

from card_changes import before
from card_errors import busy_ms
from harness import ROOT, run_gate, share
from tabulate import tabulate

SLOWER, NO_SLOWER = 0.15, 0.05


def checked(card, names):
    """By name: the test's part of the report."""
    with tempfile.TemporaryDirectory() as folder:
        for path in (ROOT / "benchmarks").glob("card_*"):
            shutil.copy(path, folder)
        (listed := Path(folder, "names.json")).write_text(json.dumps(names))
        options = (folder, folder, "card_suite.py", "-n2", f"--gpu-budget-gpu={card}")
        run_gate(*options, "--update-baselines", NAMES=listed, OMP_NUM_THREADS=1, BEFORE=1)
        report = run_gate(*options, "--gpu-budget", NAMES=listed, OMP_NUM_THREADS=1)
    return {test["measurements"][0]["name"]: test for test in report["tests"]}


def row(name, steps, test):
    now, then = steps[name], steps[before(name)]
    work, step = busy_ms(now) / busy_ms(then) - 1, now["wall_ms"] / then["wall_ms"] - 1
    checks = {check["kind"]: check for check in test["checks"]}
    failed = [kind for kind in ("gpu_time", "work") if checks[kind]["verdict"] == "fail"]
    return name, work, step, checks["gpu_time"]["change"], " ".join(failed)


def main(path, shows_rows):
    saved = json.loads(gzip.decompress(path.read_bytes()))
    steps = saved["steps"]
    names = [name for name in steps if before(name) != name and before(name) in steps]
    names = [name for name in names if "compile" not in name]  # Without data, it runs eagerly.
    tests = checked(saved["card"], names)
    rows = [row(name, steps, tests[name]) for name in names]
    slower = [each for each in rows if max(each[1:3]) >= SLOWER]
    no_slower = [each for each in rows if max(each[1:3]) < NO_SLOWER]
    wrong = [each for each in slower if not each[4]] + [each for each in no_slower if each[4]]
    headers = ("", "card's work", "step", "predicted step", "failed")
    print(tabulate(rows if shows_rows else wrong, headers, floatfmt="+.1%"))
    for label, own in (("slower", slower), ("no slower", no_slower)):
        timed, either = ["gpu_time" in each[4] for each in own], [bool(each[4]) for each in own]
        print(f"Of those {label}, gpu_time fails {share(timed)}; it or work, {share(either)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("--rows", action="store_true")
    arguments = parser.parse_args()
    main(arguments.record, arguments.rows)
