"""The gate's verdicts on unchanged and on slowed code, against baselines that it records first."""

import json
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from pytest_gpubudget.cli.selfcheck import suite, times
from pytest_gpubudget.cli.selfcheck.runner import Job, Record, Runner, why_missing
from pytest_gpubudget.cli.selfcheck.workloads.loops import LOOPS, SLOWED

#: pytest's options in each run. Those that matter most come first, in case time runs out.
RUNS = {
    "unchanged-1": ["--gpu-budget"],
    "slowed": ["--gpu-budget"],
    "unchanged-full-runs": ["--gpu-budget", "--gpu-budget-full-runs"],
    "unchanged-2": ["--gpu-budget"],
    "unchanged-3": ["--gpu-budget"],
}
#: A slowdown of this much in a plain loop may not pass: twice the default `slowdown`.
PLAINLY_SLOWER = 0.2
_OF_A_CHECK = ("verdict", "change", "interval", "p", "is_noise", "message")

# One fresh run serves all of a test's measurements, so the three loops share a test.
_TESTS = """\
IS_SLOWED = os.environ["SELFCHECK_RUN"] == "slowed"

def test_time(profiler):
    for name, build in (loops.SLOWED if IS_SLOWED else loops.LOOPS).items():
        profiler(build(profiler.device), name=name)

@pytest.mark.gpu_budget(rerun=False)
def test_memory(profiler):
    size = (80 if IS_SLOWED else 64) * 2**18
    profiler(lambda: torch.ones(size, device=profiler.device).sum(), name="memory", steps=3)
"""


def run(runner: Runner, device: torch.device, _: Record, names: Sequence[str]) -> Record:
    folder = suite.write(runner.folder / "gate", _TESTS)
    plain: Record = {}
    runs: Record = {}
    runner.in_turn([Job(plain, partial(_plain_loops, device))])
    for name, options in {"record": ["--update-baselines"], **{n: RUNS[n] for n in names}}.items():
        runs[name] = {}
        if name != "record" and why_missing(runs["record"]):
            runs[name]["not_run"] = "no baselines were recorded"
            continue
        work = partial(_under_pytest, folder, f"--gpu-budget-device={device}", *options)
        # Threads that wait for a busy core would make the reference step take many times as long.
        environ = {"SELFCHECK_RUN": name, "OMP_NUM_THREADS": "1"}
        runner.in_turn([Job(runs[name], work, 240, environ)])
    baselines = [json.loads(path.read_text()) for path in folder.glob("baselines/time/*/*.json")]
    return {
        "plain": plain,
        "time_baselines": baselines,
        "runs": runs,
        "findings": [found for name in runs for found in judge(name, runs[name], plain)],
    }


def judge(name: str, run: Record, plain: Record) -> Iterator[Record]:
    """For each measurement of one pytest run: what the gate said, and whether that was right."""
    if why_missing(run):
        verdict = "fail" if "error" in run and "error" not in plain else "not run"
        yield {"run": name, "measurement": None, "said": None, "verdict": verdict}
        return
    for measurement, found in run["measurements"].items():
        kind = "memory" if measurement == "memory" else "time"
        check = found["checks"].get(kind, {})
        said = check.get("verdict")
        slowdown = plain.get(measurement, {}).get("slowdown") if name == "slowed" else None
        if said in (None, "no-baseline"):
            verdict = "fail"
        elif name != "slowed" and any(c["verdict"] == "fail" for c in found["checks"].values()):
            said, verdict = "fail", "fail"
        elif said == "inconclusive":  # Noise excuses the gate. Fresh runs that broke do not.
            is_noise = check["is_noise"] or found["fresh_runs"] or kind == "memory"
            verdict = "inconclusive" if is_noise else "fail"
        elif name != "slowed" or said == "fail":
            verdict = "pass"
        else:
            verdict = "fail" if kind == "memory" or (slowdown or 0) >= PLAINLY_SLOWER else "shown"
        yield {
            "run": name,
            "measurement": measurement,
            "said": said,
            "change": check.get("change"),
            "plain_change": slowdown,
            "verdict": verdict,
        }


def _plain_loops(device: torch.device) -> Record:
    """The truth about each slowdown. The two versions take turns, to feel the same machine."""
    found = {}
    for name in LOOPS:
        steps = [times.warmed(version[name], device) for version in (LOOPS, SLOWED)]
        pairs = [[times.block_ms(step, device, 20) for step in steps] for _ in range(5)]
        slowdown = statistics.median(slowed / unchanged for unchanged, slowed in pairs) - 1
        found[name] = {"pairs_ms": pairs, "slowdown": slowdown}
    return found


def _under_pytest(folder: Path, *options: str) -> Record:
    found = {}
    for test in suite.run(folder, "--gpu-budget-gpu=none", *options):
        for measurement in test["measurements"]:
            checks = {
                check["kind"]: {key: check[key] for key in _OF_A_CHECK}
                for check in test["checks"]
                if check["measurement"] == measurement["name"]
            }
            found[measurement["name"]] = {
                **{key: measurement[key] for key in ("step_ms", "run", "fresh_runs", "gpu")},
                "times_s": measurement["times_s"][:100],
                "peak_allocated_bytes": measurement["memory"]["peak_allocated_bytes"],
                "checks": checks,
            }
    return {"measurements": found}
