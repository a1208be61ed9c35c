"""`gpubudget run`, on scripts that know nothing of it. Each run starts a Python."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from pytest_gpubudget import cli
from pytest_gpubudget.runs.script import launcher
from pytest_gpubudget.tracking.steps.optimizers import after_each_pass

pytestmark = pytest.mark.timeout(300)

TRAINING = """
import os, sys, torch
from torch import nn

def train(width, steps, after=lambda step: None):
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        model(torch.ones(64, width, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after(step)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Writes `work/train.py`, and runs the command. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "training.py").write_text(TRAINING)

    def run(source, *args):
        (tmp_path / "work" / "train.py").write_text(textwrap.dedent(source))
        capfd.readouterr()
        return cli.main(["run", *args]), *capfd.readouterr()

    return run


def test_it_says_the_peak_that_the_script_would_read_and_ends_it(run, tmp_path, gpubudget_output):
    (tmp_path / "work" / "statistics.py").write_text("OWN = True")
    source = """
        import os, torch, statistics
        from training import train

        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        os.chdir("work")
        try:
            train(512, 100, after=lambda step: print("step", step, statistics.OWN))
        finally:
            print("peak", torch.cuda.max_memory_allocated(), torch.cuda.get_device_name())
    """
    status, out, _ = run(source, "--gpu=H100", "--steps=3", "-o", "r.json", "work/train.py")
    assert status == 0
    assert "step 2 True" in out and "step 3" not in out
    (test,) = json.loads((tmp_path / "r.json").read_text())["tests"]
    memory = test["measurements"][0]["memory"]
    assert f"peak {memory['peak_allocated_bytes']} " in out
    assert memory["window_steps"] == 3
    assert (memory["peak_reserved_bytes"] - 2 * 2**20) % (20 * 2**20) == 0  # Expandable segments.
    for expected in ("stopped after 3 optimizer steps", "It fits the H100", "training.py:7"):
        assert expected in out
    assert "work/train.py" in gpubudget_output("report", "r.json")


@pytest.fixture
def gpubudget_output(capfd):
    return lambda *args: (cli.main(args), capfd.readouterr().out)[1]


def test_a_model_too_large_for_the_card_gets_the_advice_that_is_enough(run, tmp_path):
    (tmp_path / "checkpoint-500").mkdir()
    torch.save(torch.ones(4096), tmp_path / "checkpoint-500" / "model.pt")
    source = """
        import os, torch
        from training import train

        os.mkdir("checkpoint-600")
        torch.save(torch.randn(4096, 4096), "checkpoint-600/model.pt")
        while True:
            try:
                train(16384, 10)
            except BaseException:
                pass
    """
    status, out, err = run(source, "--gpu=T4", "--fake", "--steps=2", "--mb=30GiB", "work/train.py")
    assert status == 1
    assert "real checkpoint" not in err
    assert not (tmp_path / "checkpoint-600").exists()  # A real run would resume from the stub.
    assert "stopped after 2 optimizer steps" in out
    assert "It does not fit the T4" in out and "is within the budget of 30720.0 MiB" in out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "parameters 4096.2 MiB" in lines and "optimizer state 8192.5 MiB" in lines
    assert any("Adafactor" in line and line.endswith(": enough") for line in lines)


@pytest.mark.parametrize(
    ("turns", "ends"),
    [("aaa", [1, 2, 3]), ("abcabca", [1, 4, 7]), ("aabaab", [1, 2, 4, 5]), ("abbb", [1, 3, 4])],
    ids=["one", "in turn", "one more often", "a second phase"],
)
def test_a_step_is_a_pass_of_the_loop_however_many_optimizers_it_has(turns, ends):
    optimizers = {name: torch.optim.SGD([torch.ones(1)]) for name in turns}
    taken, ended = [], []
    with after_each_pass(lambda: ended.append(len(taken))):
        for name in turns:
            taken.append(name)
            optimizers[name].step()
    assert ended == ends


def test_a_script_for_torchrun_is_predicted_as_one_rank_of_many(run):
    source = """
        import os, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        model = fully_shard(torch.nn.Linear(8192, 8192, bias=False, device="cuda"))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            loss = model(torch.ones(4, 8192, device="cuda")).sum()
            loss.backward()
            optimizer.step()
        if loss.item() < 1:
            print("converged")
    """
    status, _, err = run(source, "--fake", "work/train.py")
    assert status == 2 and "it expects torchrun: predict one of N ranks" in err

    status, out, _ = run(source, "--fake", "--ranks=16", "work/train.py")
    assert "optimizer state 32.0 MiB" in " ".join(out.split())  # Twice 256 MiB, over 16.
    assert "16 ranks; only rank 0 has run" in out
    assert status == 2 and "converged" not in out and "end the script earlier with --steps" in out


def test_ctrl_c_gives_the_figures_until_then_and_no_verdict(run):
    source = """
        import signal
        from training import train

        signal.signal(signal.SIGINT, signal.default_int_handler)
        train(64, 2)
        signal.raise_signal(signal.SIGINT)
    """
    status, out, _ = run(source, "work/train.py")
    assert status == 128 + signal.SIGINT
    assert "raised after 2 optimizer steps: KeyboardInterrupt" in out
    assert "Peak until then" in out and "It fits" not in out


def test_a_crash_gives_its_own_traceback_and_the_figures_until_then(run):
    source = """
        import torch
        from training import train

        train(512, 5, after=lambda step: torch.ones(2).cuda() @ torch.ones(2 + (step > 1)).cuda())
    """
    status, out, err = run(source, "--mb=10", "work/train.py")
    assert status == 1
    assert err.startswith("Traceback") and 'train.py", line 5, in <lambda>' in err
    assert "pytest_gpubudget" not in err
    assert "raised after 2 optimizer steps: RuntimeError" in out
    assert "Peak until then" in out and "GPU budget exceeded" in out and "It fits" not in out


def test_a_long_run_shows_progress_and_a_killed_one_leaves_its_peak(run, monkeypatch):
    monkeypatch.setattr(launcher, "_FIRST_WAIT_S", 0.001)
    source = """
        import os, signal
        from training import train

        train(512, 5, after=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGKILL))
    """
    status, _, err = run(source, "work/train.py")
    assert status == 128 + signal.SIGKILL
    assert "gpubudget run: 0 s, no optimizer step yet" in err
    assert "Until then: 2 optimizer steps, peak " in err and "--fake predicts" in err


def test_the_work_of_threads_counts_and_the_scripts_status_is_kept(run):
    source = """
        import sys, threading, torch

        def later():
            threading.main_thread().join()
            torch.zeros(2**20)

        threading.Thread(target=later).start()
        sys.exit(7)
    """
    status, out, _ = run(source, "--gpu=none", "work/train.py")
    assert status == 7
    assert "with exit status 7" in out and "Peak until then: 4.0 MiB" in out


@pytest.mark.parametrize("how", [["work/train.py"], ["-m", "work.train"]], ids=["file", "module"])
def test_the_script_is_started_as_python_starts_it(run, tmp_path, monkeypatch, how):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWN = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    source = """
        import os, sys, sitecustomize

        print(__name__, __file__, sys.argv, sys.path, sorted(os.environ.items()), sitecustomize.OWN)
    """
    own = ["--steps=9", "--", "-h", "--gp", "a b"]
    status, out, err = run(source, *how, *own)
    command = [sys.executable, *how, *own]
    assert out == subprocess.check_output(command, text=True, env=os.environ)
    assert status == 2 and "Nothing was measured: it did not import torch" in err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py: there is no such file"),
        (["python", "work/train.py"], "without a launcher"),
        (["--gpu=H900", "work/train.py"], "--gpu: unknown card 'H900'"),
        (["--gpu=A30: memory=24 GiB", "work/train.py"], "it lacks capability"),
        (["--mb=1,5 GiB", "work/train.py"], "--mb: "),
        (["--steps=0", "work/train.py"], "--steps: expected at least 1"),
        (["--ranks=8", "work/train.py"], "--ranks needs --fake"),
        (["-o", "json:work/train.py", "work/train.py"], "is being read"),
        (["-o", "report.txt", "work/train.py"], "unknown format 'txt'"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(run, args, cause):
    status, out, err = run("print('ran')", *args)
    assert (status, out) == (2, "") and cause in err


def test_the_package_is_the_same_command(tmp_path):
    command = [sys.executable, "-m", "pytest_gpubudget", "run", "missing.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "gpubudget run: missing.py: there is no such file\n"


def test_a_script_that_updates_its_weights_by_hand_is_ended_too(run):
    source = """
        import itertools, torch

        weight = torch.ones(512, 512, device="cuda", requires_grad=True)
        for step in itertools.count(1):
            (weight @ weight).sum().backward()
            with torch.no_grad():
                weight -= 1e-9 * weight.grad
            print("update", step)
            assert step < 10
    """
    status, out, _ = run(source, "--steps=3", "work/train.py")
    assert status == 0 and "update 3" in out and "update 4" not in out
    assert "stopped after 3 optimizer steps" in out and "Step time:" in out
