"""Fixtures count; other tests do not."""

import pytest

from pytest_gpubudget.tracking import reach

SHARED = """
    pytestmark = pytest.mark.gpu_budget(mb=100)
    LEFT_BEHIND = []
    IMPORTED = mib(3)

    @pytest.fixture(scope="session")
    def model(gpubudget_device):
        return {"nested": [nn.Linear(1024, 1024, bias=False).to(gpubudget_device)]}

    @pytest.fixture(scope="module")
    def hidden():
        kept = mib(8)
        yield

    @pytest.fixture
    def views():
        whole = mib(16)
        return lambda: (whole[:1], whole[1:])

    def test_leaves_garbage():
        cycle = [mib(32)]
        cycle.append(cycle)
        LEFT_BEHIND.append(mib(20))
    def test_raises():
        held = mib(40)
        raise ValueError
    def test_session(model): mib(1)
    def test_all(model, hidden, views): mib(1)
    def test_none(request, tmp_path, monkeypatch, caplog): LEFT_BEHIND.append(mib(1))
    def test_global(): mib(1); len(IMPORTED)
"""
PEAKS = {
    "test_leaves_garbage": 52,
    "test_raises": 40,
    "test_session": 5,
    "test_all": 29,
    "test_none": 1,
    "test_global": 4,
}


@pytest.mark.parametrize("order", [list(PEAKS), list(PEAKS)[::-1], ["test_all"], ["test_none"]])
def test_peaks_do_not_depend_on_order_or_selection(suite, order):
    suite.write(SHARED)
    result = suite.check(*(f"test_it.py::{name}" for name in order))
    assert {name: test.peak for name, test in result.tests.items()} == {n: PEAKS[n] for n in order}


def test_xdist_gives_the_same_peaks_and_baselines(suite):
    suite.write(SHARED)
    suite.update()
    serial = suite.baselines()
    result = suite.update("-n", "2", "--gpu-budget-baselines=parallel", fresh=True)
    assert {name: test.peak for name, test in result.tests.items()} == PEAKS
    assert {name: (suite.path / "parallel" / name).read_bytes() for name in serial} == serial


def test_a_failure_names_what_the_fixtures_hold(suite):
    suite.write(SHARED.replace("mb=100", "mb=20"))
    result = suite.check("-k", "test_all")
    assert (
        "Held before the test began: views 16.0 MiB, hidden 8.0 MiB, model 4.0 MiB" in result.text
    )


def test_a_shared_fixture_that_grew_is_named_and_not_charged(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def model(): return nn.Linear(1024, 1024, bias=False)
        def test_unmarked(model): model(torch.ones(1024)).sum().backward()
        @pytest.mark.gpu_budget(mb=6)
        def test_after(model): mib(1)
    """)
    result = suite.check("-W", "error")
    assert (result.ret, result.tests["test_after"].peak) == (0, 5)
    assert "warning: an earlier test grew the shared fixture 'model' by 4.0 MiB" in result.text
    alone = suite.check("-k", "after").tests["test_after"]
    assert (alone.peak, alone.warnings) == (5, [])


def test_a_late_test_costs_no_more_than_an_early_one(suite, monkeypatch):
    suite.write("""
        @pytest.fixture(scope="session")
        def keep(request):
            return lambda tensor: request.addfinalizer(lambda: tensor)

        @pytest.fixture
        def dependent(keep): pass

        def test_first(keep): keep(mib(3))

        @pytest.mark.gpu_budget(mb=9)
        @pytest.mark.parametrize("n", range(30))
        def test_it(dependent, profiler, n): mib(1)
    """)
    roots, reachable = [], reach.reachable

    def counting(given):
        given = list(given)
        roots.append(sum(len(each) for each in given if isinstance(each, list)))
        return reachable(given)

    monkeypatch.setattr(reach, "reachable", counting)
    result = suite.check()
    warnings = [warning for test in result.tests.values() for warning in test.warnings]
    assert sum("fixture 'keep' by 3.0 MiB" in warning for warning in warnings) == 30
    assert 0 < max(roots) < 5
