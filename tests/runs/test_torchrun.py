"""torchrun -m pytest, with two real gloo ranks on loopback."""

import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from pytest_gpubudget.system.processes import free_port

CONFTEST = """
import os, pytest, torch.distributed as dist

RANK = os.environ["RANK"]
with open("pids", "a") as file:
    print(os.getpid(), file=file)

@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))

def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        with open(f"rank-{RANK}.log", "a") as file:
            print(report.head_line, report.outcome, file=file)
"""


@pytest.fixture
def torchrun(suite):
    suite.pytester.makeconftest(CONFTEST)

    def run(source, *args, **knobs):
        suite.write(
            "import torch.distributed as dist\nRANK = int(os.environ['RANK'])\n"
            + textwrap.dedent(source)
        )
        for stale in (*suite.path.glob("rank-*.log"), *suite.path.glob("report.json")):
            stale.unlink()
        launcher = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        own = (
            "--gpu-budget-device=cpu",
            "--gpu-budget-gpu=none",
            "--gpu-budget-report=report.json",
        )
        done = subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "pytest", *own, *args],
            cwd=suite.path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | {k: str(v) for k, v in knobs.items()},
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(done.stdout, done.stderr)
        done.logs = [path.read_text() for path in sorted(suite.path.glob("rank-*.log"))]
        report = json.loads((suite.path / "report.json").read_text())
        done.tests = {test["nodeid"].partition("::")[2]: test for test in report["tests"]}
        assert not any(map(psutil.pid_exists, map(int, (suite.path / "pids").read_text().split())))
        return done

    return run


TRAINING = """
    @pytest.mark.gpu_budget(mb=30, rerun=False)
    def test_ddp(profiler):
        model = nn.parallel.DistributedDataParallel(nn.Linear(512, 512, bias=False))
        extra = mib(knob("EXTRA", 0) * RANK)
        profiler(lambda: model(torch.ones(512)).sum().backward())

    @pytest.mark.gpu_budget(mb=30)
    def test_raises_on_one():
        assert not (RANK == 1 and knob("EXTRA", 0)), "only here"

    @pytest.mark.gpu_budget(mb=30)
    @pytest.mark.skipif(RANK == 1, reason="one is enough")
    def test_on_one():
        mib(3)
"""


def test_all_ranks_reach_one_verdict_and_one_writes(suite, torchrun):
    done = torchrun(TRAINING, "--update-baselines")
    assert done.returncode == 0 and done.stdout.count("Wrote the report") == 1
    assert list(suite.baselines("memory/*/*")) == ["memory/cpu-2-ranks/test_it.json"]
    found = done.tests["test_ddp"]["measurements"][0]["distributed"]
    assert [rank["communication"]["bytes_sent"] for rank in found["ranks"]] == [2**20] * 2

    done = torchrun(TRAINING, "--gpu-budget", "--junitxml=junit.xml", EXTRA=40)
    alike = "test_ddp failed\ntest_raises_on_one failed\ntest_on_one "
    assert done.returncode != 0 and done.logs == [f"{alike}passed\n", f"{alike}skipped\n"]
    failed = {
        c["kind"]: c["message"] for c in done.tests["test_ddp"]["checks"] if c["verdict"] == "fail"
    }
    assert failed.keys() == {"budget", "memory"} and "on rank 1 of 2" in failed["budget"]
    assert (
        "Rank 1 of 2 failed: AssertionError: only here"
        in done.tests["test_raises_on_one"]["reason"]
    )
    assert done.stdout.count("generated xml file") == 1


def test_code_that_names_cuda_and_nccl_is_redirected_in_fresh_runs_too(torchrun):
    source = """
        @pytest.mark.gpu_budget(step_ms=1, slowdown=None)
        def test_it(profiler):
            assert profiler.device == torch.device("cuda", RANK)
            kept = mib(2 + 2 * RANK, f"cuda:{RANK}")
            profiler(lambda: (time.sleep(0.1), dist.barrier(device_ids=[RANK])), steps=2, warmup=0)
    """
    options = ("--gpu-budget", "--gpu-budget-redirect-cuda", "--gpu-budget-gpu=A100")
    (found,) = torchrun(source, *options, BACKEND="nccl").tests["test_it"]["measurements"]
    peaks = [rank["peak_allocated_bytes"] / 2**20 for rank in found["distributed"]["ranks"]]
    assert peaks == pytest.approx([2, 4], abs=0.01) and len(found["fresh_runs"]) == 3


def test_fresh_runs_form_a_world_of_their_own(suite, torchrun):
    source = """
        @pytest.mark.gpu_budget(step_ms=1, slowdown=None)
        def test_it(profiler):
            profiler(lambda: (time.sleep(0.1 * RANK), dist.barrier()), steps=2, warmup=0)
    """
    done = torchrun(source, "--gpu-budget")
    runs = done.tests["test_it"]["measurements"][0]["fresh_runs"]
    assert len(runs) == 3 and all(run["step_s"] >= 0.1 for run in runs)
    assert done.logs[0] == done.logs[1]


def test_the_rank_that_cannot_run_again_is_the_cause_and_not_those_that_wait(torchrun):
    source = """
        @pytest.mark.gpu_budget(step_ms=1, slowdown=None)
        def test_it(profiler):
            if RANK == 1:
                os.mkdir("checkpoints")
            profiler(lambda: (time.sleep(0.1), dist.barrier()), steps=2, warmup=0)
    """
    budget = torchrun(source, "--gpu-budget").tests["test_it"]["checks"][0]
    assert budget["verdict"] == "fail"
    assert "timed again: the test failed when run again (FileExistsError" in budget["message"]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("os._exit(3)", "A rank died"),
        ("time.sleep(999)", "rank 1 is at test_it.py"),
        ("dist.recv(torch.ones(1), 0)", "rank 1 waits for the others at test_it.py"),
        ("1 / 0", "Rank 1 of 2 failed: ZeroDivisionError"),
    ],
)
def test_a_rank_that_dies_or_hangs_fails_the_test(torchrun, trouble, words):
    source = f"""
        @pytest.mark.gpu_budget(mb=30)
        def test_it():
            if RANK == 1:
                {trouble}
            dist.barrier()

        @pytest.mark.gpu_budget(mb=30)
        def test_never_reached():
            pass
    """
    # torchrun may take seconds to see that a rank has died, which a short limit would forestall.
    limit_s = 60 if "died" in words else 5
    done = torchrun(source, "--gpu-budget", f"--gpu-budget-timeout={limit_s}")
    assert done.returncode != 0 and words in done.stdout
    assert {name: test["outcome"] for name, test in done.tests.items()} == {"test_it": "failed"}


def test_a_rank_that_dies_while_another_imports_the_compiler_is_reported(torchrun):
    """The signal leaves some modules of that package behind, and it cannot be imported again."""
    done = torchrun(
        """
        import sys

        def in_the_middle(event, args):
            if event == "import" and args[0] == "torch._dynamo.polyfills.loader":
                open(f"importing-{RANK}", "w").close()
                while RANK == 0 or not os.path.exists("importing-0"):
                    time.sleep(0.05)
                os._exit(3)

        sys.addaudithook(in_the_middle)

        @pytest.mark.gpu_budget(mb=30)
        def test_it():
            pass
        """,
        "--gpu-budget",
    )
    assert "A rank died" in done.stdout and "INTERNALERROR" not in done.stdout
    assert done.tests["test_it"]["outcome"] == "failed"
