"""The peak under fake=True against the peak with data, on other projects' architectures.

    python benchmarks/fake_architectures.py [-k EXPRESSION]    # 5 minutes

Needs transformers, timm and diffusers, and no network. Each architecture is trained in float32
and under autocast. Exits with 1 unless every allocated and reserved peak is equal to the byte.
"""

import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import run_gate
from tabulate import tabulate

SUITE = Path(__file__).with_name("fake_architectures_suite.py")


def peaks(folder, fake):
    """By architecture and precision; None where the test failed."""
    # In one order: the test that is the first to import a model holds its locals for longer.
    options = ("--gpu-budget", "--gpu-budget-device=cpu", "-p", "no:randomly")
    args = (*options, "test_it.py", *sys.argv[1:])
    report = run_gate(folder, folder, *args, FAKE=fake, OMP_NUM_THREADS=1)
    found = {}
    for test in report["tests"]:
        case = tuple(test["nodeid"].partition("[")[2][:-1].rsplit("-", 1))
        memory = test["measurements"][0]["memory"] if test["outcome"] == "passed" else None
        found[case] = memory and (memory["peak_allocated_bytes"], memory["peak_reserved_bytes"])
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SUITE, Path(folder, "test_it.py"))
        fake, real = peaks(folder, 1), peaks(folder, 0)
    wrong = [case for case in real if real[case] is None or fake[case] != real[case]]
    names, unequal = {name for name, _ in real}, {name for name, _ in wrong}
    equal = Counter(name.partition("/")[0] for name in names - unequal)
    tried = Counter(name.partition("/")[0] for name in names)
    rows = [(library, count, equal[library]) for library, count in sorted(tried.items())]
    print(tabulate([*rows, ("all", len(names), equal.total())], ("", "architectures", "equal")))
    if wrong:
        rows = [(*case, real[case] or "failed", fake[case] or "failed") for case in wrong]
        print("\n" + tabulate(rows, ("allocated, reserved", "", "with data", "fake=True")))
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
