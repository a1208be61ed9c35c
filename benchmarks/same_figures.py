"""Whether another revision of the plugin gives the same exact figures, verdicts and messages.

python benchmarks/same_figures.py REF    # about 5 minutes; needs ../shared/data
"""

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ROOT, plugin_at, run_gate

DATA = Path(os.environ.get("SHARED_DATA", ROOT.parent / "shared/data"))
EXACT = (
    "-p",
    "pytest_gpubudget.plugin",
    "-o",
    "gpubudget_rerun=false",
    "-o",
    "gpubudget_slowdown=none",
)
EXACT += ("--continue-on-collection-errors",)
CHANGES = [DATA / "regressions", DATA / "gpu-regressions"]
OTHERS = [ROOT / "examples", DATA / "faults/device"]


def figures(test):
    """All of a test's record that does not depend on the clock or on the host's memory."""
    for each in test["measurements"]:
        leak = each["leak"] if each["leak"] and each["leak"]["where"] == "device" else None
        work = each["work"] and {k: v for k, v in each["work"].items() if k != "largest_lines"}
        series = [
            {k: v for k, v in s.items() if k not in ("host_bytes", "heap_bytes")}
            for s in each["series"]
        ]
        found = {"composition": each["composition"], "work": work, "leak": leak, "series": series}
        # A field that is new, and null, is no other figure.
        said = {k: v for k, v in (each["memory"]["prediction"] or {}).items() if v is not None}
        yield from (each["memory"] | found | {"prediction": said}).items()
    for check in test["checks"]:
        yield check["kind"], (check["verdict"], check["message"], check["line"])
    yield from ((key, test[key]) for key in ("outcome", "warnings", "not_checked"))


def side(plugin, folder):
    found = {}
    for card in ("A100", "none"):
        for source in (*CHANGES, *OTHERS):
            if card == "none" and source.name in ("device", "gpu-regressions"):
                continue
            suite = Path(folder, card, source.name)
            shutil.copytree(source, suite, ignore=shutil.ignore_patterns("huggingface"))
            runs = [("--update-baselines", 0), ("--gpu-budget", 1)][: 1 + (source in CHANGES)]
            for option, changed in runs:
                environ = {"PYTHONPATH": plugin} | ({"CHANGED": 1} if changed else {})
                report = run_gate(
                    suite, suite, *EXACT, option, f"--gpu-budget-gpu={card}", **environ
                )
                found |= {(card, option, t["nodeid"]): list(figures(t)) for t in report["tests"]}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref")
    ref = parser.parse_args().ref
    os.environ.update(OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONHASHSEED="0")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        plugins = ROOT, plugin_at(ref, folder)
        new, old = pool.map(side, plugins, (Path(folder, "new"), Path(folder, "old")))
    differing = [key for key in new | old if new.get(key) != old.get(key)]
    for key in differing:
        for (name, now), (_, then) in zip(new.get(key, ()), old.get(key, ()), strict=False):
            if now != then:
                print(*key, name, f"\n  then {then}\n  now  {now}")
    print(f"{len(new) - len(differing)} of {len(new)} runs of a test are the same as with {ref}")
    return bool(differing)


if __name__ == "__main__":
    raise SystemExit(main())
