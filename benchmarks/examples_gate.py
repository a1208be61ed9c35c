"""The examples against their committed baselines: unchanged, 50% slower, and with twice the batch.

    python benchmarks/examples_gate.py    # about 20 minutes on two cores

On other hardware, record the timing baselines first with `make baselines`.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from harness import ROOT, checks_of, run_gate

EXAMPLES = ("examples", "--ignore=examples/huggingface", "--gpu-budget", "--gpu-budget-strict")

# A plugin that makes each step compute for half as long again, without another operator.
SLOWER = """
import time
from pytest_gpubudget.profiler.profiler import Profiler
call = Profiler.__call__

def slowed(self, step, **options):
    def slower():
        began = time.perf_counter()
        loss = step()
        end = time.perf_counter() + (time.perf_counter() - began) / 2
        while time.perf_counter() < end:
            pass
        return loss
    return call(self, slower, **options)

Profiler.__call__ = slowed
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--slowed", default="", help="a -k expression for the slowed run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        reports = []
        for _ in range(arguments.runs):
            reports.append(report := run_gate(ROOT, scratch, *EXAMPLES))
            changes = [f"{c['change']:+.1%} {c['verdict']}" for c in checks_of(report, "time")]
            print(f"status {report['status']}, {report['seconds']:.0f} s: {changes}", flush=True)
        if reports:
            seconds = [report["seconds"] for report in reports]
            print(
                f"unchanged: {sum(report['status'] == 0 for report in reports)} of {len(reports)} "
                f"green, median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s",
                Counter(check["verdict"] for r in reports for check in checks_of(r, "time")),
            )

        Path(scratch, "slower.py").write_text(SLOWER)
        slowed = ("-p", "slower", "-k", arguments.slowed)
        for check in checks_of(
            run_gate(ROOT, scratch, *EXAMPLES, *slowed, PYTHONPATH=scratch), "time"
        ):
            print(
                "50% slower:", check["nodeid"], check["verdict"], check["message"].splitlines()[0]
            )

        doubled = run_gate(
            ROOT, scratch, *EXAMPLES, "--batch-scale=2", "-o", "gpubudget_rerun=false"
        )
        for check in checks_of(doubled, "budget"):
            print("twice the batch:", check["nodeid"], check["message"].splitlines()[0])


if __name__ == "__main__":
    main()
