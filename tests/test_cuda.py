"""The plugin on a real GPU."""

import json

import pytest

from pytest_gpubudget.cli import main

pytestmark = pytest.mark.cuda

TRAINING = """
    @pytest.fixture(scope="session")
    def shared(gpubudget_device): return mib(32, gpubudget_device)

    @pytest.mark.gpu_budget(mb=400, slowdown="50%")
    @pytest.mark.parametrize("turn", [1, 2])
    def test_train(profiler, shared, turn):
        model = nn.Linear(2048, 2048).to(profiler.device)
        batch = torch.ones(int(knob("BATCH", 2048)), 2048, device=profiler.device)
        profiler(lambda: model(batch).sum().backward(), steps=20)
"""


def test_selfcheck(tmp_path):
    assert main(["selfcheck", "--output", str(tmp_path / "figures.json")]) == 0
    assert (
        json.loads((tmp_path / "figures.json").read_text())["environment"]["source"] == "measured"
    )


def test_baselines_and_a_larger_batch(suite):
    suite.write(TRAINING)
    recorded = suite.update(device="cuda", fresh=True)
    first, second = recorded.tests.values()
    assert recorded.ret == 0 and first.peak == second.peak > 32 + 3 * 16
    assert {name.partition("/")[0] for name in suite.baselines()} == {"memory", "time"}
    unchanged = suite.check("--gpu-budget-strict", device="cuda", fresh=True)
    assert unchanged.ret == 0 and unchanged.tests["test_train[1]"].verdicts["work"] == "pass"
    larger = suite.check(device="cuda", fresh=True, BATCH=8192).tests["test_train[1]"]
    assert (larger.verdicts["memory"], larger.verdicts["work"]) == ("fail", "fail")


def test_out_of_memory_then_a_clean_start(suite):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=100)
        def test_overfills():
            held = mib(64, "cuda")
            mib(2**22, "cuda")
        def test_next():
            assert torch.cuda.memory_allocated() == 0
            mib(16, "cuda")
    """)
    result = suite.check(device="cuda", fresh=True)
    assert "while it held 64.0 MiB" in result.text
    assert (result.tests["test_next"].outcome, result.tests["test_next"].peak) == ("passed", 16)


def test_ranks_on_the_cards_that_there_are(suite):
    """NCCL with two cards, and gloo with two ranks on one."""
    suite.write("""
        def build(device):
            layer = nn.Linear(2048, 2048, bias=False).to(device)
            model = nn.parallel.DistributedDataParallel(layer)
            return lambda: model(torch.ones(64, 2048, device=device)).sum().backward()

        @pytest.mark.gpu_budget(mb=400, rerun=False)
        @pytest.mark.parametrize("size", [1, 2])
        def test_it(profiler, size):
            profiler.spawn(build, world_size=size, steps=10)
    """)
    result = suite.check(device="cuda", fresh=True)
    result.assert_outcomes(passed=2)
    found = result.tests["test_it[2]"].measurements[0]["distributed"]
    assert found["bytes_sent"] == 2 * 16 * 2**20 and 0 < found["collective_share"] < 1
    assert sum(found["gpus"].values()) > 2 * 32 * 2**20
