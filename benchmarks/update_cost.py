"""How long --update-baselines takes, against another revision of the plugin. The two take turns.

python benchmarks/update_cost.py REF    # about 5 minutes
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from harness import ROOT, plugin_at, run_pytest

UPDATE = ("-p", "pytest_gpubudget.plugin", "--update-baselines", "-k", "test_gate and -6]")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref")
    ref = parser.parse_args().ref
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        suite, other = Path(folder, "suite"), plugin_at(ref, folder)
        suite.mkdir()
        shutil.copy(ROOT / "benchmarks/timing_suite.py", suite / "test_suite.py")
        for threads in ({}, {"OMP_NUM_THREADS": 1}):
            seconds = {ROOT: 0.0, other: 0.0}
            for side in (ROOT, other, other, ROOT):
                shutil.rmtree(suite / "baselines", ignore_errors=True)
                status, took_s = run_pytest(suite, *UPDATE, PYTHONPATH=side, **threads)
                assert status == 0
                seconds[side] += took_s / 2
            ratio = seconds[ROOT] / seconds[other]
            print(f"{threads or 'nothing set'}: {seconds[ROOT]:.1f} s, {ratio:.2f} times {ref}'s")


if __name__ == "__main__":
    main()
