"""Batches of many sizes, which a change may draw anew."""

import pytest

LOOP = """
    @pytest.mark.gpu_budget(fake=True)
    def test_it():
        model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for rows in {now} if knob("CHANGED", 0) else {then}:
            batch = torch.ones(100 * rows, 1024, device="cuda")
            kept = batch.repeat(1, int(knob("COPIES", 0)))
            model(batch).mean().backward()
            optimizer.step()
            del batch, kept
"""
THEN = (30, 20, 50, 35, 45, 25)
CASES = {
    "a larger batch is drawn": (THEN, (25, 45, 20, 60, 30, 40), 0, "inconclusive"),
    "it is drawn first": (THEN, (60, 45, 20, 25, 30, 40), 0, "inconclusive"),
    "all of three are larger": ((30, 20, 35), (38, 42, 40), 0, "inconclusive"),
    "with it, each batch needs more": (THEN, (25, 48, 20, 60, 30, 40), 4, "fail"),
    "the same batches need a little more": (THEN, THEN, 1, "fail"),
    "each batch is a little larger": (THEN, tuple(n + 2 for n in THEN), 0, "fail"),
    "one batch is larger": (THEN, (30, 20, 60, 35, 45, 25), 0, "fail"),
    "equal batches are larger": ((30,) * 6, (32,) * 6, 0, "fail"),
    "all are far larger": (THEN, (150, 190, 170, 160, 200, 180), 0, "fail"),
}


@pytest.mark.parametrize(("then", "now", "copies", "verdict"), CASES.values(), ids=CASES)
def test_a_higher_peak_fails_unless_chance_drew_its_batch(predicting, then, now, copies, verdict):
    predicting.write(LOOP.format(then=then, now=now))
    predicting.update().assert_outcomes(passed=1)
    test = predicting.check("--gpu-budget-strict", CHANGED=1, COPIES=copies).tests["test_it"]
    check = test.by_kind["memory"]
    assert (check["verdict"], check["change"] > 0.02) == (verdict, True)
    assert (test.outcome == "failed") == (verdict == "fail")
    assert ("a generator of its own" in check["message"]) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("seed", "factor", "verdict"), [(5, 1, "inconclusive"), (5, 3, "fail"), (1, 1.3, "fail")]
)
def test_a_longer_step_fails_unless_chance_drew_its_batches(suite, seed, factor, verdict):
    suite.use_virtual_clock()
    suite.write("""
        import random

        @pytest.mark.gpu_budget(growth=None)
        def test_it(profiler, spend):
            model, draws = nn.Linear(8, 8), random.Random(int(knob("SEED", 1)))

            def step():
                rows = draws.randrange(4, 64)
                model(torch.ones(rows, 8)).sum().backward()
                spend(rows * knob("PERCENT", 100) / 100)

            profiler(step, steps=10)
    """)
    suite.update().assert_outcomes(passed=1)
    check = suite.check(SEED=seed, PERCENT=round(100 * factor)).tests["test_it"].by_kind["time"]
    assert (check["verdict"], check["change"] > 0.2) == (verdict, True)
    assert ("Larger batches could explain that" in check["message"]) == (verdict != "fail")


@pytest.mark.parametrize(
    ("sizes", "verdict"), [("41 52 47 63 74 88", "pass"), ("41 47 52 63 74 88", "fail")]
)
def test_fragmentation_fails_unless_chance_drew_the_order(predicting, sizes, verdict):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            for size in profiler.steps(os.getenv("SIZES", "88 60 80 40 70 50").split()):
                mib(int(size), "cuda").add_(1)
    """)
    predicting.update()
    test = predicting.check(SIZES=sizes).tests["test_it"]
    assert test.measurements[0]["memory"]["peak_reserved_bytes"] > 300 * 2**20
    assert test.verdicts["memory"] == verdict
