"""Other projects' own tests, each given a bare marker: which of them does measuring break?

Each project's source package is downloaded, and its tests are run plainly and with `--gpu-budget`.
What then fails is run on the virtual GPU, to see whether it fails there in the same words. It needs
torch's CUDA build and those packages' dependencies, which it does not install.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from virtual_gpu import Machine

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
    "gpytorch==1.15.2": [
        *("test/priors", "test/distributions", "test/utils/test_quadrature.py"),
        "test/examples/test_simple_gp_regression.py",
    ],
    "pytorch-ignite==0.5.5": [
        *("tests/ignite/engine/test_create_supervised.py", "-m", "not distributed"),
        *("tests/ignite/handlers/test_ema_handler.py", "tests/ignite/metrics/test_loss.py"),
        *("tests/ignite/metrics/test_confusion_matrix.py", "tests/ignite/metrics/test_fbeta.py"),
        *("tests/ignite/metrics/test_metric.py", "-k", "not distrib"),
    ],
    "timm==1.0.32": ["tests/test_layers.py", "tests/test_utils.py"],
}
MARKING = """
import json, os

def pytest_itemcollected(item):
    item.add_marker("gpu_budget")
    item.user_properties.append(("id", item.nodeid))

def pytest_collection_modifyitems(items):
    if "ONLY" in os.environ:
        items[:] = [item for item in items if item.nodeid in json.loads(os.environ["ONLY"])]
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


def outcomes(project: Path, tests: list[str], mode: str, only: list[str]) -> dict[str, str]:
    """By test: passed, skipped, or the first line of its failure."""
    (project / "marking.py").write_text(MARKING)
    if (project / "tests").is_dir():  # One source package lacks it.
        (project / "tests/__init__.py").touch()
    (project / "empty.ini").write_text("[pytest]\n")
    report = project / f"{mode}.xml"
    plugins = ["-p", "pytest_gpubudget.plugin", "-p", "marking", "-p", "pytest_timeout"]
    plugins += ["-p", "flaky.flaky_pytest_plugin"]  # skorch marks tests with it.
    options = ["-c", "empty.ini", "--timeout=60", f"--junitxml={report}", "--tb=short", "-q"]
    options.append("--continue-on-collection-errors")
    environ = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(project), str(project / "src")]),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", *plugins, *options, *tests]
    command += ["--gpu-budget"] if mode == "predicted" else []
    if mode == "virtual":
        card = Machine.create(Path(tempfile.mkdtemp(dir=project))).environment()
        environ |= card | {"PYTHONPATH": environ["PYTHONPATH"] + os.pathsep + card["PYTHONPATH"]}
    environ |= {"ONLY": json.dumps(only)} if only else {"CUDA_VISIBLE_DEVICES": ""}
    with (project / f"{mode}.log").open("w") as log:
        subprocess.run(command, cwd=project, env=os.environ | environ, stdout=log, stderr=log)
    found = {}
    for case in ElementTree.parse(report).iter("testcase"):
        problem = next((e for e in case if e.tag in ("failure", "error", "skipped")), None)
        message = "" if problem is None else problem.get("message", "").partition("\n")[0]
        # A test that is skipped because it cannot be stood in for counts as failed.
        is_skipped = problem is not None and problem.tag == "skipped" and "stand in" not in message
        outcome = "passed" if problem is None else "skipped" if is_skipped else None
        own = case.find("properties/property[@name='id']")
        name = case.get("name") if own is None else own.get("value")
        found[name] = outcome or f"failed: {message}"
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
        plain, predicted = (outcomes(project, tests, mode, []) for mode in ("plain", "predicted"))
        passing = [test for test, outcome in plain.items() if outcome == "passed"]
        if not passing:
            sys.exit(f"No test of {requirement} passes: see {project / 'plain.log'}")
        for_gpus = [test for test in predicted if plain.get(test, "skipped") == "skipped"]
        for_gpus = [test for test in for_gpus if predicted[test] != "skipped"]
        failed = [
            test
            for test in (*passing, *for_gpus)
            if predicted.get(test, "skipped") not in ("passed", "skipped")
        ]
        virtual = outcomes(project, tests, "virtual", failed) if failed else {}
        anywhere = [test for test in failed if virtual.get(test, "")[:50] == predicted[test][:50]]
        for test in failed:
            print(f"{'also on a GPU' if test in anywhere else 'ours'}: {test}", end=": ")
            print(predicted[test][:200], flush=True)
        rows.append([requirement])
        for group in map(set, (passing, for_gpus)):
            ours = group & set(failed) - set(anywhere)
            rows[-1] += [len(group), len(group & set(anywhere)), len(ours)]
    rows.append(["all", *map(sum, list(zip(*rows, strict=True))[1:])])
    failures = ["fail on a GPU too", "fail only here"]
    print(tabulate(rows, ["project", "pass plainly", *failures, "GPU only", *failures]))


if __name__ == "__main__":
    main()
