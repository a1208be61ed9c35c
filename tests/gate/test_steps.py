"""Loops whose steps differ, and tests that have only one."""

import json
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpubudget.gate.rules import steps
from pytest_gpubudget.model.units import Margin

TRAINING = """
    CHANGED = knob("CHANGED", 0)

    def built():
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048)).cuda()
        return model, torch.optim.SGD(model.parameters(), 0.1)

    def forward(model, rows=4096):
        return model(torch.ones(rows, 2048, device="cuda")).mean()

    @pytest.mark.gpu_budget(fake=True, growth=None)
    def test_it():
        model, optimizer = built()
"""
SLOWER = {
    "a short last batch": """
        for rows in (4096, 4096, 4096, 100):
            with torch.autocast("cuda", enabled=not CHANGED):
                forward(model, rows).backward()
            optimizer.step()
    """,
    "padding to the longest": """
        for rows in (40, 10, 80, 30, 20, 15, 25, 9, 12, 31, 17, 21):
            forward(model, 100 * (80 if CHANGED else rows)).backward()
            optimizer.step()
    """,
    "one of two optimizers' turns": """
        critic, its_own = built()
        for _ in range(2):
            with torch.autocast("cuda", enabled=not CHANGED):
                forward(critic).backward()
            its_own.step()
            forward(model).backward()
            optimizer.step()
    """,
    "an optimizer for each layer": """
        optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model]
        with torch.autocast("cuda", enabled=not CHANGED):
            forward(model).backward()
        for each in optimizers:
            each.step()
    """,
    "a rollout between updates": """
        for _ in range(3):
            with torch.no_grad():
                for _ in range(16 if CHANGED else 8):
                    forward(model)
            for _ in range(4):
                forward(model).backward()
                optimizer.step()
    """,
    "new work in every third of many steps": """
        for step in range(70):
            for _ in range(3 if CHANGED and step % 3 == 0 else 1):
                forward(model).backward()
            optimizer.step()
    """,
}
HARMLESS = {
    "two optimizers become one": """
        optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in model]
        for _ in range(6):
            forward(model).backward()
            for each in [optimizer] if CHANGED else optimizers:
                each.step()
    """,
    "a log now and then": """
        for step in range(24):
            (loss := forward(model)).backward()
            optimizer.step()
            if CHANGED and step % 10 == 0:
                print(loss)
    """,
    "other batches": """
        import random
        for rows in random.Random(CHANGED).choices(range(1000, 8000), k=20):
            forward(model, rows).backward()
            optimizer.step()
    """,
    "autocast, by which a short last batch loses": """
        for rows in (4096, 4096, 4096, 1):
            with torch.autocast("cuda", enabled=bool(CHANGED)):
                forward(model, rows).backward()
            optimizer.step()
    """,
    "a lone step's set-up": """
        if CHANGED:
            model.load_state_dict(built()[0].state_dict())
            for layer in model:
                nn.init.xavier_uniform_(layer.weight)
        forward(model, 8).backward()
    """,
}


def changed(suite, loop, fake=True):
    suite.write(TRAINING.replace("fake=True", f"fake={fake}") + loop)
    suite.update().assert_outcomes(passed=1)
    return suite.check(CHANGED=1).tests["test_it"]


@pytest.mark.parametrize("loop", SLOWER.values(), ids=SLOWER)
def test_a_loop_that_is_slower_fails(predicting, loop):
    check = changed(predicting, loop).by_kind["gpu_time"]
    assert check["verdict"] == "fail"
    assert check["change"] > 0.2
    assert check["line"]


@pytest.mark.parametrize("loop", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_change_passes(predicting, loop):
    test = changed(predicting, loop)
    assert (test.outcome, {"work", "gpu_time"} - test.verdicts.keys()) == ("passed", set())


def test_one_heavy_step_is_not_called_a_match(predicting):
    loop = """
        for step in range(6):
            for _ in range(9 if CHANGED and step == 3 else 1):
                forward(model).backward()
            optimizer.step()
    """
    test = changed(predicting, loop)
    assert test.outcome == "passed"
    assert (test.verdicts["work"], test.verdicts["gpu_time"]) == ("inconclusive",) * 2
    assert test.by_kind["gpu_time"]["change"] == pytest.approx(8 / 5, rel=0.05)
    assert "return model(torch.ones(" in test.by_kind["gpu_time"]["message"]


def test_a_log_in_each_step_that_was_in_every_tenth_fails(predicting):
    loop = """
        for step in range(24):
            (loss := forward(model)).backward()
            optimizer.step()
            if CHANGED or step % 10 == 0:
                print(loss)
    """
    check = changed(predicting, loop).by_kind["work"]
    assert check["verdict"] == "fail"
    assert "host syncs 0.1 → 1 on average" in check["message"]


@pytest.mark.parametrize(("place", "outcome"), [("test", "passed"), ("model", "failed")])
def test_a_lone_step_has_the_assertions_of_the_model_and_not_of_the_test(
    predicting, place, outcome
):
    predicting.write(f"""
        def check(where, *tensors):
            for each in tensors if knob("CHANGED", 0) and where == {place!r} else ():
                torch.testing.assert_close(
                    each,
                    each + 0,
                )
                assert each.isfinite().all() and each.tolist()

        class Net(nn.Linear):
            def forward(self, x):
                check("model", x, self.weight)
                return super().forward(x)

        @pytest.mark.gpu_budget(growth=None)
        def test_it():
            model = Net(8, 8).cuda()
            (output := model(torch.ones(4, 8, device="cuda"))).sum().backward()
            check("test", output, model.weight.grad)
    """)
    predicting.update()
    assert predicting.check(CHANGED=1).tests["test_it"].outcome == outcome


def test_a_baseline_with_a_step_for_each_optimizer_is_not_red(suite):
    """As 5b30b1b stored it: half of the work in each of twice the steps."""
    suite.use_virtual_clock()
    suite.write("""
        @pytest.mark.gpu_budget(rerun=True)
        def test_it(spend):
            models = nn.Linear(8, 8), nn.Linear(8, 8)
            pairs = [(each, torch.optim.SGD(each.parameters(), 0.1)) for each in models]
            for model, optimizer in (pairs if knob("BOTH", 0) else pairs[:1] * 2) * 12:
                model(torch.ones(4, 8)).sum().backward()
                spend(20)
                optimizer.step()
                optimizer.zero_grad()
    """)
    suite.update()
    verdicts = suite.check(BOTH=1).tests["test_it"].verdicts
    assert (verdicts["work"], verdicts["time"]) == ("fail", "fail")
    for name, text in suite.baselines().items():
        file = json.loads(text)
        for key in ("counts_earlier", "own_threads"):
            file["tests"]["test_it"]["default"].pop(key, None)
        (suite.path / "baselines" / name).write_text(json.dumps(file))
    result = suite.check("--gpu-budget-strict", BOTH=1)
    assert (result.ret, result.tests["test_it"].verdicts.keys() & {"work", "time"}) == (0, set())
    assert "a step now has a turn of each optimizer" in result.text
    suite.update(BOTH=1)
    verdicts = suite.check(BOTH=1).tests["test_it"].verdicts
    assert (verdicts["work"], verdicts["time"]) == ("pass", "pass")


def test_several_optimizers_that_are_far_slower_fail_without_a_fresh_run(suite):
    suite.use_virtual_clock()
    suite.write("""
        @pytest.mark.gpu_budget
        def test_it(spend):
            optimizers = [torch.optim.SGD(nn.Linear(8, 8).parameters(), 0.1) for _ in range(2)]
            for _ in range(8):
                spend(knob("MS", 10))
                for each in optimizers:
                    each.step()
    """)
    suite.update()
    assert suite.check(MS=50).tests["test_it"].verdicts["time"] == "fail"


def test_a_baseline_without_its_steps_gains_them_and_then_stays(predicting):
    changed(predicting, SLOWER["a short last batch"])
    whole = predicting.baselines("memory/**/*.json")
    ((name, text),) = whole.items()
    file = json.loads(text)
    entry = file["tests"]["test_it"]["default"]
    del entry["work"]["each"], entry["gpu_time"]["each_step_ms"], entry["gpu_time"]["each_busy_ms"]
    (predicting.path / "baselines" / name).write_text(json.dumps(file))
    assert set(predicting.check().tests["test_it"].verdicts.values()) == {"pass"}
    for _ in range(2):
        predicting.update()
        assert predicting.baselines("memory/**/*.json") == whole


def judged(old, new):
    then, now = (
        steps.Steps(len(each), min(each), statistics.median_low(each), max(each), each)
        for each in (old, new)
    )
    return steps.change(then._replace(each=steps.stored(then)), now, Margin(0.1)).verdict


ROWS = st.lists(st.integers(1, 10**6), min_size=1, max_size=199)


@given(ROWS)
def test_the_same_steps_pass_however_many_follow(row):
    assert judged(row, row) == judged(row, row * 2) == judged(row * 2, row * 2) == "pass"


@given(ROWS)
def test_the_same_batches_at_a_higher_cost_fail_and_the_reverse_improves(row):
    slower = [1.2 * cost for cost in row]
    assert (judged(row, slower), judged(slower, row)) == ("fail", "improved")


def test_the_usual_step_fails_although_the_heavy_ones_have_moved():
    assert judged([1, 1, 1, 9] * 3, [9, 2, 2, 2] * 3) == "fail"


def test_one_step_among_others_that_differ_shows_no_proportion():
    assert judged([5, 9, 2, 7], [8]) == "inconclusive"


def test_batches_that_are_drawn_anew_hardly_ever_fail():
    rng = random.Random(0)
    pairs = [[rng.choices(range(16, 512), k=9) for _ in range(2)] for _ in range(300)]
    assert sum(sum(new) > 1.1 * sum(old) for old, new in pairs) > 90
    assert sum(judged(*pair) == "fail" for pair in pairs) <= 0.02 * len(pairs)


ROLLOUT = """
        with torch.no_grad():
            for _ in range({calls}):
                forward(model, {rows}).item()  # Outside the loop.
"""
NEW = ROLLOUT.format(calls="160 if CHANGED else 0", rows=1)
UPDATES = """
        for _ in range(3):
            forward(model, 64).backward()
            optimizer.step()
"""
SPLIT = ROLLOUT.format(calls="160 if CHANGED else 10", rows="4 if CHANGED else 64")
LONGER = ROLLOUT.format(calls="160 if CHANGED else 10", rows=64)
SAME = ROLLOUT.format(calls=10, rows=64)
SAVING = """
        if CHANGED:
            for _ in range(9):
                [weight.cpu() for weight in model.parameters()]
"""
ASSERTING = """
                for _ in range(int(20 * CHANGED)):
                    assert model[0].weight.isfinite().sum().shape == ()
"""
AROUND = {
    "a rollout in small batches": (SPLIT + UPDATES, "until the first step ends"),
    "an evaluation in small batches": (UPDATES + SPLIT, "after the last step"),
    "a longer rollout": (LONGER + UPDATES, None),
    "a longer evaluation": (UPDATES + LONGER, None),
    "a new evaluation": (UPDATES + NEW, None),
    "small calls after it": (UPDATES + SAME + NEW, None),
    "saving before and after it": (UPDATES + SAVING + SAME + SAVING, None),
    "assertions in it": (UPDATES + SAME + ASSERTING, None),
}


@pytest.mark.parametrize(("body", "where"), AROUND.values(), ids=AROUND)
def test_work_around_the_loop_fails_if_the_same_flops_take_far_longer(predicting, body, where):
    test = changed(predicting, body)
    check = test.by_kind["gpu_time"]
    assert (test.outcome, check["change"]) == ("failed" if where else "passed", pytest.approx(0))
    if where:
        assert where in check["message"]
        assert "return model(torch.ones(" in check["message"].splitlines()[1]
        predicting.update(CHANGED=1)
        assert predicting.check(CHANGED=1).ret == 0
