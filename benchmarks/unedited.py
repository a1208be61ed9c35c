"""Other projects' training scripts and tests, unedited, on a wheel installed outside the checkout.

python benchmarks/unedited.py                 # about ten minutes
python benchmarks/unedited.py scripts idle    # some of its parts: scripts, suite, regressions, idle

The new environment borrows this one's packages, so torch is not installed twice. What else is
needed comes from the package index, and distilgpt2 from the Hugging Face hub.
"""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
import venv
from collections import Counter
from pathlib import Path

from harness import ROOT

SOURCES = {"opacus": "1.6.0", "timm": "1.0.32"}
PACKAGES = ("opacus==1.6.0", "torchvision", "trl==1.21.0", "peft", "rl_zoo3", "pytest-randomly")
MODULES = ("layers", "layers_drop", "layers_pool", "scheduler", "utils", "task", "input_conv")
#: A regression for the suite to find: an attention layer keeps copies of its input.
REGRESSION = """
import timm.layers

forward = timm.layers.MultiQueryAttentionV2.forward

def keeping(self, x, *args, **kwargs):
    if "{0}" == "before":
        self.kept = x.repeat(32, 1, 1, 1)
    output = forward(self, x, *args, **kwargs)
    if "{0}" == "after":
        self.kept = x.repeat(32, 1, 1, 1)
    return output

timm.layers.MultiQueryAttentionV2.forward = keeping
"""
IDLE = """
import pytest, torch

@pytest.mark.parametrize("n", range({}))
def test_idle(n):
    assert n >= 0
"""


class Place:
    """A folder outside the checkout, with an environment that has the wheel."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        borrowed = [entry for entry in sys.path if entry.endswith("site-packages")]
        (self.packages / "borrowed.pth").write_text("\n".join(borrowed))
        self.pip("wheel", "--no-deps", ROOT)
        self.pip("install", "--no-deps", "--ignore-installed", *folder.glob("*.whl"))
        self.pip("install", *folder.glob("*.whl"))
        assert self.file_of("pytest_gpubudget").is_relative_to(folder)

    def run(self, *args, cwd=None, **environ):
        """What it printed, its status, and its wall and CPU seconds."""
        environ = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | environ
        began, before = time.perf_counter(), _cpu_s()
        done = subprocess.run(
            [self.folder / "venv/bin" / args[0], *map(str, args[1:])],
            cwd=cwd or self.folder,
            env=environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        done.wall_s, done.cpu_s = time.perf_counter() - began, _cpu_s() - before
        done.cost = f"{done.wall_s:.0f} s, {done.cpu_s:.0f} s of CPU"
        return done

    def pip(self, *args):
        done = self.run("pip", *args)
        assert done.returncode == 0, done.stdout

    def file_of(self, module):
        code = f"import importlib.util as u; print(u.find_spec({module!r}).origin)"
        return Path(self.run("python", "-c", code).stdout.strip())

    def source_of(self, name):
        self.pip("download", "--no-deps", "--no-binary", name, f"{name}=={SOURCES[name]}")
        with tarfile.open(self.folder / f"{name}-{SOURCES[name]}.tar.gz") as archive:
            archive.extractall(self.folder, filter="data")
        return self.folder / f"{name}-{SOURCES[name]}"

    def report(self):
        path = self.folder / "report.json"
        report = json.loads(path.read_text())
        path.unlink()
        return report


def _cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def scripts(place):
    (place.folder / "texts").mkdir()
    rows = (json.dumps({"text": " ".join(str(n * k) for k in range(200))}) for n in range(64))
    (place.folder / "texts/train.jsonl").write_text("\n".join(rows))
    vision = [place.source_of("opacus") / "examples/vision_benchmark.py", "--device=cuda"]
    # With privacy on, its hooks refuse ResNet's in-place ReLU, under plain Python too.
    vision += ["--steps=10", "--workers=0", "--disable-dp", "--architecture=resnet50"]
    sft = [place.file_of("trl").parent / "scripts/sft.py", "--dataset_name=texts", "--use_peft"]
    sft += ["--model_name_or_path=distilbert/distilgpt2", "--output_dir=out", "--report_to=none"]
    zoo = ["-m", "rl_zoo3.train", "--algo=sac", "--env=Pendulum-v1"]
    cases = {
        "opacus, ResNet-50, batch 4": ([], [*vision, "--batch-size=4"], 0),
        "the same, --fake": (["--fake"], [*vision, "--batch-size=4"], 0),
        "the same, --fake, batch 1000": (["--fake"], [*vision, "--batch-size=1000"], 1),
        "trl, LoRA on distilgpt2, --fake": (["--fake"], sft, 0),
        "rl_zoo3, SAC": ([], zoo, 0),
    }
    is_right = True
    for name, (options, command, status) in cases.items():
        options = ["--gpu=H100", "--steps=3", "-o", "report.json", *options]
        done = place.run("gpubudget", "run", *options, *command)
        if done.returncode != status or "was stopped after 3 optimizer steps" not in done.stdout:
            print(f"{name}: FAILED with status {done.returncode}\n{done.stdout[-4000:]}")
            is_right = False
            continue
        (measurement,) = place.report()["tests"][0]["measurements"]
        memory, step_ms = measurement["memory"], measurement.get("gpu_step_ms")
        print(
            f"{name}: predicted {memory['peak_allocated_bytes'] / 2**20:.1f} MiB and "
            f"{step_ms and round(step_ms, 1)} ms a step; "
            f"{'fits' if memory['prediction']['fits'] else 'does not fit'}; {done.cost}",
            flush=True,
        )
    return is_right


def suite(place):
    project = place.source_of("timm")
    tests = ["pytest", "-q", *(f"tests/test_{name}.py" for name in MODULES)]
    measuring = ["--gpu-budget-all", f"--gpu-budget-report={place.folder / 'report.json'}"]
    ordered, check = ["-p", "no:randomly"], [*measuring, "--gpu-budget", "--gpu-budget-strict"]
    runs = {
        "plain": (ordered, 0),
        "recorded": ([*ordered, *measuring, "--update-baselines"], 0),
        "checked, shuffled": ([*check, "-p", "randomly", "--randomly-seed=1"], 0),
    }
    is_right = True
    for name, (options, status) in runs.items():
        done = place.run("python", "-m", *tests, *options, cwd=project)
        line = re.sub(r" in [\d.]+s.*", "", done.stdout.splitlines()[-1])
        if name != "plain":
            report = place.report()
            verdicts = Counter(c["verdict"] for test in report["tests"] for c in test["checks"])
            line += f"; {report['summary']['measured']} measured, "
            line += f"{report['without_tensors']} without tensors; checks {dict(verdicts)}"
        print(f"timm, {name}: {line}; {done.cost}", flush=True)
        if done.returncode != status:
            print(f"FAILED with status {done.returncode}\n{done.stdout[-6000:]}")
            is_right = False
    return is_right


def regressions(place):
    """These tests keep their tensors on the host."""
    project, is_right = place.source_of("timm"), True
    tests = [
        "python",
        "-m",
        "pytest",
        "-q",
        "tests/test_layers.py::test_mqa_v2",
        "--gpu-budget-all",
    ]
    for gpu, copied in {"A100": ("after", "before"), "none": ("before",)}.items():
        command = [*tests, f"--gpu-budget-gpu={gpu}", "--gpu-budget-baselines=few"]
        done = place.run(*command, "--update-baselines", cwd=project)
        assert done.returncode == 0, done.stdout
        for name in copied:
            (place.folder / f"keeps_{name}.py").write_text(REGRESSION.format(name))
            options = ["--gpu-budget", "-p", f"keeps_{name}"]
            done = place.run(*command, *options, cwd=project, PYTHONPATH=place.folder)
            grew = re.search(r"Memory grew against the baseline: (.*)", done.stdout)
            said = f"{grew[1] if grew else 'MISSED'}; {done.stdout.splitlines()[-1]}"
            print(f"timm, copies {name} the layer, gpu={gpu}: {said}", flush=True)
            is_right &= bool(grew) and done.returncode == 1
    return is_right


def idle(place):
    """The cost of a test without tensors, from two sizes of suite, so that start-up drops out."""
    project, each_ms, start_s = place.folder / "idle", [], []
    project.mkdir()
    for options in ([], ["--update-baselines", "--gpu-budget-all"]):
        cpu_s = []
        for count in (1, 3001):
            (project / "test_idle.py").write_text(IDLE.format(count))
            done = place.run("python", "-m", "pytest", "-p", "no:randomly", *options, cwd=project)
            assert done.returncode == 0, done.stdout
            cpu_s.append(done.cpu_s)
        each_ms.append((cpu_s[1] - cpu_s[0]) / 3)
        start_s.append(cpu_s[0])
    print(
        f"a test without tensors: {each_ms[0]:.1f} ms of CPU plain, {each_ms[1]:.1f} ms measured; "
        f"start-up {start_s[0]:.1f} s and {start_s[1]:.1f} s"
    )
    return not (project / "baselines").exists()


def main():
    parts = {part.__name__: part for part in (scripts, suite, regressions, idle)}
    chosen = [parts[name] for name in sys.argv[1:] or parts]
    folder = Path(tempfile.mkdtemp(prefix="unedited-")).resolve()
    try:
        place = Place(folder)
        place.pip("install", *PACKAGES)
        results = [part(place) for part in chosen]
    finally:
        shutil.rmtree(folder)
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
