"""Other projects' own tests, each given a bare marker: which of them does measuring break?

Each project's source package is downloaded, and its tests are run plainly, under prediction, and
with CUDA redirected. It needs `pip install` of those packages' dependencies, which it does not do.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from tabulate import tabulate

#: By requirement, the tests that run: those that need no network and take seconds.
#: `gradcheck` is left out: following its millions of tiny operators takes minutes.
PROJECTS = {
    "entmax==1.0": ["entmax/test_topk.py", "entmax/test_mask.py"],
    "skorch==1.4.0": [
        *("skorch/tests/test_net.py", "skorch/tests/test_utils.py"),
        *("skorch/tests/test_classifier.py", "skorch/tests/test_regressor.py"),
    ],
    "opacus==1.6.0": [
        *("opacus/tests/grad_sample_module_test.py", "opacus/tests/module_validator_test.py"),
        *("opacus/tests/validators", "opacus/tests/schedulers"),
        *("opacus/tests/gradient_accumulation_test.py", "opacus/tests/randomness_test.py"),
    ],
    "accelerate==1.16.0": [
        *("tests/test_hooks.py", "tests/test_modeling_utils.py", "tests/test_big_modeling.py"),
        *("tests/test_offload.py", "tests/test_data_loader.py", "tests/test_optimizer.py"),
        "tests/test_memory_utils.py",
    ],
    "peft==0.22.0": ["tests/test_initialization.py", "tests/test_low_level_api.py"],
    "stable_baselines3==2.9.2": [
        *("tests/test_distributions.py", "tests/test_buffers.py", "tests/test_preprocessing.py"),
        "tests/test_predict.py",
    ],
}
MODES = {
    "plain": [],
    "predicted": ["--gpu-budget"],
    "redirected": ["--gpu-budget", "--gpu-budget-redirect-cuda"],
}
MARKING = """
def pytest_itemcollected(item):
    item.add_marker("gpu_budget")
"""


def unpacked(requirement: str, folder: Path) -> Path:
    target = folder / requirement
    if not target.exists():
        name = requirement.partition("=")[0]
        options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-binary", name]
        pip = [sys.executable, "-m", "pip", "download", *options, "--dest", str(target)]
        subprocess.run([*pip, requirement], check=True)
        with tarfile.open(next(target.glob("*.tar.gz"))) as archive:
            archive.extractall(target, filter="data")
    return next(path for path in target.iterdir() if path.is_dir())


def outcomes(project: Path, tests: list[str], mode: str) -> dict[str, str]:
    """By test: passed, skipped, or the first line of its failure."""
    (project / "marking.py").write_text(MARKING)
    if (project / "tests").is_dir():  # One source package lacks it.
        (project / "tests/__init__.py").touch()
    (project / "empty.ini").write_text("[pytest]\n")
    report = project / f"{mode}.xml"
    plugins = ["-p", "pytest_gpubudget.plugin", "-p", "marking", "-p", "pytest_timeout"]
    options = ["-c", "empty.ini", "--timeout=60", f"--junitxml={report}", "--tb=short", "-q"]
    # A marked test that keeps a graph in each step fails by design, and that is no breakage.
    options += ["-o", "gpubudget_leaks=none", "--continue-on-collection-errors"]
    environ = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(project), str(project / "src")]),
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    with (project / f"{mode}.log").open("w") as log:
        command = [sys.executable, "-m", "pytest", *plugins, *options, *MODES[mode], *tests]
        subprocess.run(command, cwd=project, env=os.environ | environ, stdout=log, stderr=log)
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        problem = next((e for e in case if e.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if problem is None else "skipped" if problem.tag == "skipped" else None
        message = "" if problem is None else problem.get("message", "").partition("\n")[0]
        found[f"{case.get('classname')}::{case.get('name')}"] = outcome or f"failed: {message}"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the packages and the logs")
    parser.add_argument("only", nargs="*", help="names of projects")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(tempfile.mkdtemp(prefix="gpubudget-suites-"))
    rows = []
    for requirement, tests in PROJECTS.items():
        if arguments.only and requirement.partition("=")[0] not in arguments.only:
            continue
        project = unpacked(requirement, folder)
        plain, predicted, redirected = (outcomes(project, tests, mode) for mode in MODES)
        passing = [test for test, outcome in plain.items() if outcome == "passed"]
        if not passing:
            sys.exit(f"No test of {requirement} passes: see {project / 'plain.log'}")
        for_gpus = [
            test
            for test, outcome in redirected.items()
            if outcome != "skipped" and plain.get(test, "skipped") == "skipped"
        ]
        failed = [
            [test for test in group if run.get(test, "missing") not in ("passed", "skipped")]
            for run, group in ((predicted, passing), (redirected, passing), (redirected, for_gpus))
        ]
        labels = ("predicted", "redirected", "GPU only")
        for label, run, names in zip(
            labels, (predicted, redirected, redirected), failed, strict=True
        ):
            for test in names:
                print(f"{label}: {test}: {run.get(test, 'missing')[:200]}", flush=True)
        broken, broken_too, lacking = map(len, failed)
        rows.append([requirement, len(passing), broken, broken_too, len(for_gpus), lacking])
    rows.append(["all", *map(sum, list(zip(*rows, strict=True))[1:])])
    headers = ["project", "pass", "broken", "broken, redirected", "GPU only", "of those, fail"]
    print(tabulate(rows, headers))


if __name__ == "__main__":
    main()
