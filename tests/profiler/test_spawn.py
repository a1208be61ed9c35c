"""profiler.spawn, with real gloo processes on loopback."""

import functools
import json
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget import Profiler
from pytest_gpubudget.diagnose import advice
from pytest_gpubudget.measure import merging
from pytest_gpubudget.measure.collectives import covered
from pytest_gpubudget.model.details import Communication
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.measurement import Measurement, Memory, Run
from pytest_gpubudget.profiler.spawn import shipping

MIB = 2**20
TRAINING = """
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

def build(kind, device):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))).to(device)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        policy = ModuleWrapPolicy({nn.Linear})
        model = FullyShardedDataParallel(model, device_id=device, auto_wrap_policy=policy)
    if kind == "fully_shard":
        from torch.distributed.fsdp import fully_shard
        for part in (*model, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(1, 512, device=device)

    def step():
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss
    return step

def note_pid():
    with open("pids", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
"""


@pytest.fixture
def ranks(suite):
    suite.ini("gpubudget_rerun = false")
    write = suite.write
    suite.write = lambda source: write(TRAINING + textwrap.dedent(source))
    return suite


def survivors(suite):
    pids = [int(pid) for pid in (suite.path / "pids").read_text().split()]
    assert pids
    alive = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


# 4 MiB of weights. All of them go once for DDP; half go twice out and once back for FSDP.
@pytest.mark.parametrize(
    ("kind", "sent", "least", "most"),
    [("ddp", 4, 20, 24), ("fsdp", 6, 8, 12), ("fully_shard", 6, 8, 12)],
)
def test_ranks_have_the_memory_and_traffic_that_their_sizes_give(ranks, kind, sent, least, most):
    if kind == "fully_shard" and not hasattr(pytest.importorskip("torch.distributed.fsdp"), kind):
        pytest.skip("this torch is too old for that")
    ranks.write(f"""
        def test_it(profiler):
            note = profiler.spawn(build, "{kind}", world_size=2, steps=8, warmup=2, items=1)
            assert len(note.ranks) == 2 and len(note.losses) == 10
    """)
    result = ranks.check("--gpu-budget-report=chrome:trace.json")
    result.assert_outcomes(passed=1)
    (measurement,) = result.tests["test_it"].measurements
    found = measurement["distributed"]
    assert [rank["communication"]["bytes_sent"] / MIB for rank in found["ranks"]] == [sent] * 2
    assert all(least < rank["peak_allocated_bytes"] / MIB < most for rank in found["ranks"])
    assert len({s["peak_bytes"] for rank in found["ranks"] for s in rank["series"][2:]}) == 1
    assert 0 < found["collective_share"] < 1 and found["scaling_source"] == "predicted"
    assert measurement["items_per_s"] == pytest.approx(2e3 / measurement["step_ms"])

    events = json.loads((ranks.path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert list(names.values()) == [f"test_it.py::test_it (rank {rank})" for rank in (0, 1)]
    assert {e["pid"] for e in events if e.get("cat") == "collectives"} == names.keys()


def test_the_worst_rank_has_the_budget_and_the_late_one_is_named(ranks):
    ranks.gpu = None
    ranks.write("""
        @pytest.mark.gpu_budget(mb=60)
        def test_it(profiler):
            def train(rank, world_size):
                dist.init_process_group("gloo", rank=rank, world_size=world_size)
                note_pid()
                step = build("ddp", profiler.device)
                extra = mib(40 if rank == 2 else 0, profiler.device)
                on_the_host = mib(100)
                for _ in range(3):
                    time.sleep(1 if rank == 1 else 0)
                    step()
                dist.destroy_process_group()
                return rank * 10

            assert profiler.spawn(train, world_size=3).returned == [0, 10, 20]
    """)
    result = ranks.check()
    test = result.tests["test_it"]
    found = test.measurements[0]["distributed"]
    first, second, third = (rank["peak_allocated_bytes"] / MIB for rank in found["ranks"])
    assert first == second == third - 40 < 60 < third == test.peak
    assert "predicted for A100-40GB, on rank 2 of 3" in test.by_kind["budget"]["message"]
    assert (test.outcome, found["worst_rank"], found["straggler"]) == ("failed", 2, 1)
    assert "the others wait for rank 1" in result.text
    assert not survivors(ranks)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("os._exit(3)", ["Rank 1 of 2 died with exit status 3"]),
        ("1 / 0", ["Rank 1 of 2 raised ZeroDivisionError", "1 / 0"]),
        (
            "time.sleep(999)",
            ["stopped after 4 s", "rank 0 waits for the others at test_it.py", "time.sleep(999)"],
        ),
    ],
)
def test_a_rank_that_dies_raises_or_hangs_fails_the_test_and_leaves_nothing(ranks, trouble, words):
    ranks.write(f"""
        def train(rank):
            note_pid()
            if rank == 1:
                {trouble}
            dist.barrier()

        def test_it(profiler):
            profiler.spawn(train, timeout=4)
    """)
    result = ranks.check("--tb=short")
    result.assert_outcomes(failed=1)
    assert all(word in result.text for word in words)
    assert not survivors(ranks)


def test_no_rank_outlives_a_pytest_that_is_killed(ranks):
    ranks.write("def test_it(profiler): profiler.spawn(lambda: (note_pid(), time.sleep(999)))")
    process = subprocess.Popen([sys.executable, "-m", "pytest"], cwd=ranks.path)
    pids = ranks.path / "pids"
    while process.poll() is None and not (pids.exists() and pids.read_text().count("\n") == 2):
        time.sleep(0.05)
    process.kill()
    process.wait()
    psutil.wait_procs(survivors(ranks), timeout=10)
    assert not survivors(ranks)


def test_without_measuring_the_ranks_run_once_and_a_figure_skips(ranks):
    ranks.write("""
        def test_it(profiler):
            result = profiler.spawn(lambda rank: lambda: note_pid())
            result.peak_mb
    """)
    ranks.run("--import-mode=importlib").assert_outcomes(skipped=1)
    assert (ranks.path / "pids").read_text().count("\n") == 2


def test_a_revisions_ranks_run_its_own_code(ranks):
    ranks.write("""
        def train():
            import sizes
            mib(sizes.MIB)

        def test_it(profiler):
            profiler.spawn(train)
    """)
    (ranks.path / "sizes.py").write_text("MIB = 4")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "first")):
        subprocess.run(["git", *identity, *command], cwd=ranks.path, check=True)
    (ranks.path / "sizes.py").write_text("MIB = 9")
    check = ranks.run("--gpu-budget-against=HEAD").tests["test_it"].by_kind["memory"]
    assert (check["verdict"], check["reference"], check["value"]) == ("fail", 4 * MIB, 9 * MIB)


OFFERED = {"rank": 1, "world_size": 2, "profiler": "P", "device": "D"}


@pytest.mark.parametrize(
    ("function", "args", "received"),
    [
        (lambda: (), (), ()),
        (lambda r: (r,), (), (1,)),
        (lambda r, n: (r, n), (), (1, 2)),
        (lambda rank, size: (rank, size), (), (1, 2)),
        (lambda index, x: (index, x), ("x",), (1, "x")),
        (lambda x, device, y=5, *, profiler: (x, device, y, profiler), ("x",), ("x", "D", 5, "P")),
        (functools.partial(lambda rank, x, y: (rank, x, y), y=7), ("x",), (1, "x", 7)),
    ],
)
def test_what_the_function_is_given(function, args, received):
    assert shipping.bound(function, args, OFFERED)() == received


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (3, {}, "needs a function"),
        (lambda: 0, {"world_size": 0}, "world_size"),
        (lambda: 0, {"timeout": -1}, "timeout"),
        (lambda a, b, c: 0, {}, "missing a required argument: 'c'"),
        (functools.partial(lambda x: x, (n for n in ())), {}, "Create that object inside"),
    ],
)
def test_a_call_that_cannot_work_says_why(function, options, words):
    with pytest.raises(SettingError, match=words):
        Profiler("cpu").spawn(function, **options)
    assert "RANK" not in os.environ


def merged(step_s, *collective_s, items=8):
    def rank(seconds):
        run = Run(step_s, step_s, step_s, 1.0, {"python": 1.0})
        talk = Communication(seconds, seconds / step_s, step_s, 100, {"all_reduce": 1})
        return Measurement("x", Memory(MIB), run=run, communication=talk, items=items)

    parts = [merging.Part(n, "cpu", [rank(seconds)]) for n, seconds in enumerate(collective_s)]
    return merging.merge(parts, "allocated")[0]


@pytest.mark.parametrize(
    ("collective_s", "straggler", "kinds"),
    [
        ((0.1, 0.12), None, []),
        ((0.6, 0.55), None, ["communication"]),
        ((0.7, 0.05, 0.7), 1, ["straggler"]),
    ],
)
def test_waiting_for_a_straggler_is_not_blamed_on_communication(collective_s, straggler, kinds):
    found = merged(1.0, *collective_s)
    assert found.distributed.straggler == straggler
    assert [item.kind for item in advice.of(found).items] == kinds


def test_scaling_is_measured_against_one_rank():
    alone = merged(1.0, 0)
    assert alone.distributed.scaling_efficiency is None
    for items, efficiency in ((8, 0.8), (4, 0.4)):
        found = merging.with_scaling(merged(1.25, 0.1, 0.1, items=items), alone).distributed
        assert (found.scaling_efficiency, found.scaling_source) == (efficiency, "measured")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10))))
def test_collectives_that_overlap_count_once(spans):
    ticks = {tick for start, length in spans for tick in range(start, start + length)}
    assert covered((start, start + length) for start, length in spans) == len(ticks)
