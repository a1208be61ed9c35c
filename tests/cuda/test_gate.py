"""Recording and checking on a GPU."""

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


def test_baselines_and_a_larger_batch(suite, gpu):
    suite.write(TRAINING)
    recorded = suite.update(device="cuda", fresh=True)
    first, second = recorded.tests.values()
    assert recorded.ret == 0 and first.peak == second.peak > 32 + 3 * 16
    assert {name.partition("/")[0] for name in suite.baselines()} == {"memory", "time"}
    unchanged = suite.check("--gpu-budget-strict", device="cuda", fresh=True)
    assert unchanged.ret == 0 and unchanged.tests["test_train[1]"].verdicts["work"] == "pass"
    larger = suite.check(device="cuda", fresh=True, BATCH=8192).tests["test_train[1]"]
    assert (larger.verdicts["memory"], larger.verdicts["work"]) == ("fail", "fail")
