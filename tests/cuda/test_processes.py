"""Fresh runs, revisions, workers and ranks, on one card and on two."""

import itertools
import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("quiet_host")

TRAINING = """
    @pytest.mark.gpu_budget(mb=400, slowdown="50%")
    def test_it(profiler):
        model = nn.Linear(512, 512).to(profiler.device)
        batch = torch.ones(64, 512, device=profiler.device)
        def step():
            output = model(batch)  # forward
            torch.cuda._sleep(CYCLES)
            output.sum().backward()
        profiler(step, steps=10)
    CYCLES = int(knob("CARD_MS", 5) * 1_980_000)
"""


def test_two_cards_record_a_time_and_the_unused_one_gets_no_context(suite, virtual_gpu):
    machine = virtual_gpu(cards=2)
    suite.write(TRAINING)
    result = suite.update("--gpu-budget-level=detailed", device="cuda", fresh=True)
    test = result.tests["test_it"]
    assert test.verdicts["time"] == "pass" and len(test.measurements[0]["fresh_runs"]) >= 8
    assert {name.partition("/")[0] for name in suite.baselines()} == {"memory", "time"}
    assert (machine.most_contexts(card=0), machine.most_contexts(card=1)) == (2, 0)

    source = (suite.path / "test_it.py").read_text().splitlines()
    forward = next(n for n, line in enumerate(source, 1) if "# forward" in line)
    lines = test.measurements[0]["work"]["lines"]
    assert lines["aten::mm"] == lines["aten::add_"] == f"test_it.py:{forward}"
    assert "in a library" not in lines.values()


def test_garbage_leaves_the_card_before_a_fresh_run_needs_the_room(suite, virtual_gpu):
    virtual_gpu(total_bytes=2000 * 2**20)  # Two contexts, and the tensor once.
    suite.write("""
        import gc
        gc.disable()
        @pytest.mark.gpu_budget(slowdown=None)
        def test_it(profiler):
            cycle = [mib(700, "cuda")]
            cycle.append(cycle)
            profiler(lambda: cycle[0].add_(1), steps=2)
    """)
    assert suite.update(device="cuda", fresh=True).tests["test_it"].verdicts["work"] == "pass"


def test_one_process_on_two_cards_is_held_to_the_worst(suite, virtual_gpu):
    virtual_gpu(cards=3)
    suite.write("""
        LEFT = mib(500, "cuda:1")
        @pytest.mark.gpu_budget(mb=20, gpus=2, rerun=False)
        def test_it(): mib(10, "cuda:0"), mib(30, "cuda:1")
    """)
    test = suite.check(device="cuda", fresh=True).tests["test_it"]
    devices = test.measurements[0]["memory"]["devices"]
    sizes = {name: each["peak_allocated_bytes"] / 2**20 for name, each in devices.items()}
    assert sizes == {"cuda:0": 10, "cuda:1": 30}
    assert "30.0 MiB > 20.0 MiB" in test.reason and "on cuda:1" in test.reason


def test_a_card_in_exclusive_mode_is_gated_in_pytests_own_process(suite, virtual_gpu):
    virtual_gpu(exclusive=True)
    suite.write(
        TRAINING
        + """
    import random, unittest
    EVENTS = []
    @pytest.fixture
    def own(tmp_path):
        (tmp_path / "once").mkdir()
        EVENTS.append("set up")
        yield []
        EVENTS.append("torn down")
    @pytest.fixture(scope="module")
    def shared():
        EVENTS.append("shared")
        random.seed(0)

    @pytest.mark.gpu_budget(rerun=True)
    @pytest.mark.parametrize("size", [2])
    def test_fixtures(shared, own, size, monkeypatch):
        own.append(random.random())
        assert len(own) == 1
        mib(size, "cuda")
    @pytest.mark.gpu_budget(rerun=True)
    class TestCase(unittest.TestCase):
        def setUp(self): self.held = mib(2, "cuda")
        def test_unittest(self): self.held.add_(1)
    def test_afterwards():
        assert EVENTS.count("set up") == EVENTS.count("torn down") and EVENTS.count("shared") == 1
        chance = random.Random(0)
        assert random.random() == [chance.random(), chance.random()][1]
    """
    )
    recorded = suite.update(device="cuda", fresh=True)
    recorded.assert_outcomes(passed=4)
    for test in recorded.tests.values():
        assert len(test.measurements[0]["fresh_runs"]) >= 8 and test.verdicts["work"] == "pass"
    verdicts = [
        suite.check("test_it.py::test_it", device="cuda", fresh=True, CARD_MS=ms).tests["test_it"]
        for ms in (5, 15)
    ]
    assert [test.verdicts["time"] for test in verdicts] == ["pass", "fail"]


def test_ranks_can_have_a_card_in_exclusive_mode(suite, virtual_gpu):
    virtual_gpu(exclusive=True)
    suite.write("""
        @pytest.mark.gpu_budget(mb=20, rerun=False)
        def test_it(profiler):
            profiler.spawn(lambda device: mib(12, device).numel(), world_size=1)
    """)
    assert suite.check(device="cuda", fresh=True).tests["test_it"].peak == 12


def commit(suite):
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *command], cwd=suite.path, check=True)


def test_a_revision_is_compared_with_one_context_on_each_side(suite, virtual_gpu):
    machine = virtual_gpu()
    cannot_fork = '    ON_IMPORT = torch.ones(1, device="cuda")\n'
    suite.write(TRAINING + cannot_fork)
    commit(suite)
    suite.write(TRAINING.replace('"CARD_MS", 5', '"CARD_MS", 15') + cannot_fork)
    test = suite.run("--gpu-budget-against=HEAD", device="cuda", fresh=True).tests["test_it"]
    assert (test.verdicts["memory"], test.verdicts["time"]) == ("pass", "fail")
    assert machine.most_contexts() == 3

    machine.set(exclusive=True)
    test = suite.run("--gpu-budget-against=HEAD", device="cuda", fresh=True).tests["test_it"]
    assert test.verdicts["time"] == "inconclusive"
    assert "exclusive-process mode" in test.by_kind["time"]["message"]


@pytest.mark.parametrize("cards", [1, 2])
def test_workers_spread_and_two_commands_never_share_a_card(suite, virtual_gpu, cards):
    virtual_gpu(cards=cards)
    suite.write("""
        @pytest.mark.gpu_budget(mb=100, rerun=False)
        @pytest.mark.parametrize("size", [12, 14, 16, 18])
        def test_it(size):
            began, held = time.time(), mib(size, "cuda")
            time.sleep(0.5)
            with open("log", "a") as log:
                print(torch.cuda.get_device_properties(0).uuid, began, time.time(), file=log)
    """)
    with subprocess.Popen([sys.executable, "-m", "pytest", "--gpu-budget"]) as other:
        result = suite.check("-n2", device="cuda", fresh=True)
    assert [test.peak for test in result.tests.values()] == [12, 14, 16, 18]
    turns = sorted(line.split() for line in (suite.path / "log").read_text().splitlines())
    assert (other.returncode, len(turns), len({card for card, _, _ in turns})) == (0, 8, cards)
    for (card, _, ended), (next_card, began, _) in itertools.pairwise(turns):
        assert card != next_card or float(ended) <= float(began)


def test_a_crashed_worker_lets_go_of_its_card(suite, gpu):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=20, rerun=False)
        def test_crashes(): os._exit(1)
        def test_after(): mib(12, "cuda")
    """)
    tests = suite.check("-n1", device="cuda", fresh=True).tests
    assert (tests["test_crashes"].outcome, tests["test_after"].peak) == ("failed", 12)


DDP = """
    def build(device, pause_s=0):
        layer = nn.Linear(2048, 2048, bias=False).to(device)
        model = nn.parallel.DistributedDataParallel(layer)
        def step():
            time.sleep(pause_s)
            model.zero_grad()
            model(torch.ones(64, 2048, device=device)).sum().backward()
        return step
"""


def test_spawned_ranks_on_the_cards_that_there_are(suite, gpu):
    """NCCL with one rank, and gloo with two on one card."""
    suite.write(
        DDP
        + """
    @pytest.mark.gpu_budget(mb=400, rerun=False)
    @pytest.mark.parametrize("size", [1, 2])
    def test_it(profiler, size):
        profiler.spawn(build, 0, world_size=size, steps=10)
    """
    )
    result = suite.check(device="cuda", fresh=True)
    result.assert_outcomes(passed=2)
    found = result.tests["test_it[2]"].measurements[0]["distributed"]
    assert found["bytes_sent"] == 2 * 16 * 2**20 and 0 < found["collective_share"] <= 1
    assert sum(found["gpus"].values()) > 2 * 32 * 2**20


def test_ddps_peak_does_not_depend_on_when_nccls_watchdog_looks(suite, gpu):
    """It looks ten times a second, and DDP replaces its buckets in the second step."""
    if gpu is not None:
        gpu.set(collective_us=2000)
    suite.write(
        """
    def build(device, pause_s):
        layer = nn.Linear(4096, 4096, bias=False).to(device)
        model = nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=False)
        def step():
            time.sleep(pause_s)
            model.zero_grad()
            model(torch.ones(8, 4096, device=device)).sum().backward()
        return step
    def unmeasured(device, pause_s):
        step = build(device, pause_s)
        for _ in range(4): step()
        return torch.cuda.max_memory_allocated() / 2**20

    @pytest.mark.gpu_budget(rerun=False)
    @pytest.mark.parametrize("pause_s", [0, 0.4])
    def test_it(profiler, pause_s):
        backend = "nccl" if pause_s else "undefined"  # As from init_process_group().
        profiler.spawn(build, pause_s, world_size=1, steps=3, warmup=1, backend=backend)
    def test_torchs_own(profiler):
        print("peak", *profiler.spawn(unmeasured, 0.4, world_size=1).returned, "MiB")
    """
    )
    measured = suite.check("-k", "test_it[", device="cuda", fresh=True)
    plain = suite.run("-sk", "torchs_own", device="cuda", fresh=True)
    truth = float(plain.text.partition("peak ")[2].split()[0])
    assert [test.peak for test in measured.tests.values()] == [truth, truth]


def test_spawn_over_nccl_is_recorded_and_checked(suite, virtual_gpu):
    virtual_gpu(cards=2)
    suite.write(
        DDP
        + """
    @pytest.mark.gpu_budget(mb=400, slowdown=None)
    def test_it(profiler): profiler.spawn(build, 0, steps=12)
    """
    )
    suite.update(device="cuda", fresh=True)
    test = suite.check("--gpu-budget-strict", device="cuda", fresh=True).tests["test_it"]
    assert test.verdicts == dict.fromkeys(("budget", "memory", "leak", "work"), "pass")
    assert set(test.measurements[0]["distributed"]["gpus"]) == {"cuda:0", "cuda:1"}


def test_fsdp_over_nccl_has_torchs_own_peak(suite, virtual_gpu):
    virtual_gpu(cards=2)
    suite.write("""
        def train(device):
            from torch.distributed.fsdp import fully_shard
            model = nn.Sequential(*(nn.Linear(2048, 2048, device=device) for _ in range(4)))
            for each in (*model, model): fully_shard(each)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(3):
                model(torch.ones(64, 2048, device=device)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            return torch.cuda.max_memory_allocated() / 2**20

        @pytest.mark.gpu_budget(rerun=False)
        def test_it(profiler): print("peak", max(profiler.spawn(train).returned), "MiB")
    """)
    truth = suite.run("-s", device="cuda", fresh=True).text.partition("peak ")[2].split()[0]
    assert suite.check(device="cuda", fresh=True).tests["test_it"].peak == float(truth)


def test_torchrun_with_ranks_that_never_set_their_device(suite, virtual_gpu):
    virtual_gpu(cards=2)
    suite.write(
        DDP
        + """
    @pytest.fixture(scope="session", autouse=True)
    def group():
        torch.distributed.init_process_group("nccl")
        yield
        torch.distributed.destroy_process_group()
    @pytest.mark.gpu_budget(mb=400, slowdown=None, step_ms=0.001)
    def test_it(profiler):
        profiler(build(profiler.device), steps=12)
        assert torch.cuda.current_device() == 0
    """
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    suite.pytester.run(*launch, "-m", "pytest", "--gpu-budget", "--gpu-budget-report=report.json")
    (test,) = json.loads((suite.path / "report.json").read_text())["tests"]
    (measurement,) = test["measurements"]
    assert len(measurement["fresh_runs"]) == 3  # The ceiling that no step meets asks for them.
    found = measurement["distributed"]
    assert set(found["gpus"]) == {"cuda:0", "cuda:1"} and found["bytes_sent"] == 2 * 16 * 2**20
    assert "within the budget" in test["checks"][0]["message"]
