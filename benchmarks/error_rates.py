"""False alarms, catches and inconclusive checks of the timing gate, beside two peers.

    python benchmarks/error_rates.py stored      # ten minutes a round; --rounds 0: the cost alone
    python benchmarks/error_rates.py revision    # about 30 minutes

Every figure comes from the real command in fresh processes, and only `time` checks count.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from harness import ROOT, checks_of, load, run_gate, run_pytest, share
from scipy.stats import ttest_ind
from tabulate import tabulate

GATE = ("-p", "pytest_gpubudget.plugin", "--gpu-budget-device=cpu")
PEER = ("-p", "pytest_benchmark.plugin", "-k", "test_peers")
CONDITIONS = {False: "idle", True: "loaded"}


class Tally:
    def __init__(self, log):
        self._hits = defaultdict(list)
        self._log = log

    def add(self, row, hits):
        self._hits[row] += hits

    def add_checks(self, report, is_changed, is_loaded, **facts):
        checks = checks_of(report, "time")
        verdicts = [check["verdict"] for check in checks]
        assert verdicts and "no-baseline" not in verdicts, report
        failed = [verdict == "fail" for verdict in verdicts]
        if is_changed:
            self.add("gate: caught", failed)
            long = [c["verdict"] == "fail" for c in checks if "long" in c["nodeid"]]
            self.add(f"gate: caught, long steps, {CONDITIONS[is_loaded]}", long)
        else:
            self.add("gate: false alarms, checks", failed)
            self.add("gate: false alarms, suite runs", [any(failed)])
        row = f"gate: inconclusive, {CONDITIONS[is_loaded]}"
        self.add(row, [verdict == "inconclusive" for verdict in verdicts])
        if self._log:
            facts |= {"changed": is_changed, "loaded": is_loaded, "seconds": report["seconds"]}
            runs = {
                test["nodeid"]: [each["run"], *each["fresh_runs"]]
                for test in report["tests"]
                for each in test["measurements"]
            }
            with self._log.open("a") as log:
                print(json.dumps(facts | {"checks": checks, "runs": runs}), file=log)

    def add_peers(self, new, old, is_changed):
        pairs = [(new[name], old[name]) for name in new]
        rules = {
            "pytest-benchmark median:10%": [a["median"] > 1.1 * b["median"] for a, b in pairs],
            "plain Welch, p < 0.05": [
                bool(
                    ttest_ind(a["data"], b["data"], equal_var=False, alternative="greater")[1]
                    < 0.05
                )
                for a, b in pairs
            ],
        }
        for rule, failed in rules.items():
            if is_changed:
                self.add(f"{rule}: caught", failed)
            else:
                self.add(f"{rule}: false alarms, checks", failed)
                self.add(f"{rule}: false alarms, suite runs", [any(failed)])

    def show(self):
        print(
            tabulate([(row, share(hits)) for row, hits in sorted(self._hits.items())]), flush=True
        )


def peer_times(suite, *args, **environ):
    """pytest-benchmark's statistics, to which its median:10% rule is applied."""
    run_pytest(suite, *PEER, "--benchmark-json=peer.json", *args, **environ)
    saved = json.loads((suite / "peer.json").read_text())
    return {entry["name"]: entry["stats"] for entry in saved["benchmarks"]}


def some_cases(turn, sizes, long_ones=False):
    """Each model at some of its small sizes, in rotation."""
    chosen = [f"-{4 + (turn * sizes + offset) % 6}]" for offset in range(sizes)]
    return f"test_gate and ({' or '.join(chosen + ['long'] * long_ones)})"


def calibrated(suite):
    """The variables that add 20% to each step, measured without the plugin."""
    run_pytest(suite, "-k", "test_calibrate")
    lines = (suite / "loops.jsonl").read_text().splitlines()
    return {"LOOPS": json.dumps(dict(map(json.loads, lines)))}


def stored(suite, tally, rounds, with_peers, unchanged):
    slowed = calibrated(suite)
    for turn in range(rounds):
        recorded_loaded = turn % 2 == 1
        shutil.rmtree(suite / "baselines", ignore_errors=True)
        with load(recorded_loaded):
            run_gate(suite, suite, *GATE, "-k", "test_gate", "--update-baselines")
            old = peer_times(suite) if with_peers else None
        (recorded,) = (json.loads(p.read_text()) for p in suite.glob("baselines/time/*/*.json"))
        facts = {"baseline": turn, "recorded": recorded["tests"]}
        # A slowed run and some unchanged ones. Over four baselines, each crosses both conditions.
        flipped = turn // 2 % 2 == 1
        with load(flipped):
            cases = some_cases(turn, 2, long_ones=True)
            report = run_gate(suite, suite, *GATE, "--gpu-budget", "-k", cases, **slowed)
            tally.add_checks(report, True, flipped, **facts)
            if old:
                tally.add_peers(peer_times(suite, **slowed), old, True)
        for index in range(unchanged):
            with load(is_loaded := (index % 2 == 1) != flipped):
                report = run_gate(suite, suite, *GATE, "--gpu-budget", "-k", "test_gate")
                tally.add_checks(report, False, is_loaded, **facts)
                if old and index < 2:
                    tally.add_peers(peer_times(suite), old, False)
        print(f"after baseline {turn + 1}")
        tally.show()
    cost(suite, ["--update-baselines"], "--gpu-budget")


def revision(suite, tally, rounds, with_peers, unchanged):
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "unchanged")):
        subprocess.run(["git", *identity, *command], cwd=suite, check=True)
    against = (*GATE, "--gpu-budget-against=HEAD", "-o", "gpubudget_slowdown=3%")
    path = suite / "test_suite.py"
    unchanged = path.read_text()
    slowed = unchanged.replace('os.environ.get("EXTRA", "0")', "0.05")
    for turn, is_loaded in zip(range(rounds), itertools.cycle(CONDITIONS)):
        with load(is_loaded):
            tally.add_checks(run_gate(suite, suite, *against, "-k", "test_gate"), False, is_loaded)
            path.write_text(slowed)
            report = run_gate(suite, suite, *against, "-k", some_cases(turn // 2, 1))
            tally.add_checks(report, True, is_loaded)
            path.write_text(unchanged)
        print(f"after round {turn + 1}")
        tally.show()
    cost(suite, None, *against[len(GATE) :])


def cost(suite, prepare, *args):
    """Seconds of a passing test whose step takes about 10 ms. A session's first has start-up."""
    os.environ["SIZE"] = "30"
    for _ in range(2):
        step_ms = median_step_ms(run_gate(suite, suite, *GATE, "-k", "ten_ms", "--gpu-budget"))
        os.environ["SIZE"] = str(round(int(os.environ["SIZE"]) * 10 / step_ms))
    seconds, steps_ms = [], []
    for turn in range(15 if prepare else 3):
        if prepare and turn % 3 == 0:
            shutil.rmtree(suite / "baselines", ignore_errors=True)
            run_gate(suite, suite, *GATE, "-k", "ten_ms", *prepare)
        report = run_gate(suite, suite, *GATE, "-k", "ten_ms", "--junitxml=junit.xml", *args)
        cases = list(ElementTree.parse(suite / "junit.xml").iter("testcase"))[1:]
        seconds += [float(case.get("time")) for case in cases]
        steps_ms.append(median_step_ms(report))
    print(
        f"a {statistics.median(steps_ms):.1f} ms step: median {statistics.median(seconds):.2f} s, "
        f"mean {statistics.fmean(seconds):.2f} s, of {sorted(seconds)}"
    )


def median_step_ms(report):
    return statistics.median(test["measurements"][0]["step_ms"] for test in report["tests"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["stored", "revision"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--unchanged", type=int, default=5, help="runs against each baseline")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--log", type=Path, help="append every check to this file, as JSON lines")
    arguments = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        suite = Path(folder)
        shutil.copy(ROOT / "benchmarks/timing_suite.py", suite / "test_suite.py")
        (suite / "pytest.ini").write_text("[pytest]\nmarkers = gpu_budget\n")
        is_stored = arguments.mode == "stored"
        run = partial(stored, unchanged=arguments.unchanged) if is_stored else revision
        run(suite, Tally(arguments.log), arguments.rounds, not arguments.no_peers)


if __name__ == "__main__":
    main()
