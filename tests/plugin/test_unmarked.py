"""--gpu-budget-all, on suites that know nothing of the plugin."""

import subprocess

import pytest

from pytest_gpubudget.report.unmarked import first_budget_mb

ALL = "--gpu-budget-all"
MIXED = """
    def test_plain():
        assert sorted([2, 1]) == [1, 2]

    @pytest.fixture
    def table():
        return mib(2)

    def test_only_a_fixture(table):
        assert table is not None

    @pytest.mark.skip
    def test_skipped():
        pass

    @pytest.mark.parametrize("size", [4, 20])
    def test_tensors(size):
        mib(size * knob("SCALE", 1))

    @pytest.mark.gpu_budget(mb=50)
    def test_marked():
        mib(30)
"""


def test_a_suite_without_markers_is_guarded_and_idle_tests_store_nothing(suite):
    suite.write(MIXED)
    updated = suite.update(ALL)
    updated.assert_outcomes(passed=5, skipped=1)
    assert list(updated.tests) == ["test_tensors[4]", "test_tensors[20]", "test_marked"]
    assert [test.unmarked for test in updated.tests.values()] == [True, True, False]
    assert "2 tests used no tensor on the device, and stored nothing." in updated.text
    suggested = [line for line in updated.outlines if line.startswith("A first budget")]
    assert suggested == [
        "A first budget for test_it.py::test_tensors, which peaks at 20.0 MiB: "
        "@pytest.mark.gpu_budget(mb=21)"
    ]
    (stored,) = suite.baselines().values()
    assert b"test_tensors[4]" in stored
    assert b"test_plain" not in stored and b"test_only_a_fixture" not in stored

    suite.check(ALL, "--gpu-budget-strict").assert_outcomes(passed=5, skipped=1)
    grown = suite.check(ALL, SCALE=2)
    grown.assert_outcomes(passed=3, failed=2, skipped=1)
    assert "Memory grew against the baseline: 20.0 MiB → 40.0 MiB" in grown.text
    assert list(suite.check(SCALE=2).tests) == ["test_marked"]
    assert "budgets were not checked for 6 tests" in suite.run(ALL).text


@pytest.mark.parametrize(("peak_mib", "mb"), [(0.001, 1), (20, 21), (124.3, 140), (61054, 65000)])
def test_a_first_budget_is_a_round_figure_above_the_peak(peak_mib, mb):
    assert first_budget_mb(int(peak_mib * 2**20)) == mb


def test_the_table_has_the_largest_and_all_that_have_something_to_tell(suite):
    suite.write("""
        @pytest.mark.parametrize("size", range(1, 14))
        def test_it(size):
            mib(size + (size == 1) * knob("MORE", 0))
    """)
    suite.update(ALL)
    result = suite.check(ALL, MORE=1)
    rows = [line.split()[0] for line in result.outlines if line.startswith("test_it.py::")]
    assert {row.partition("[")[2][:-1] for row in rows} == {"1", *map(str, range(4, 14))}
    assert "... and 2 smaller without a marker, which passed" in result.text
    assert len(result.tests) == 13


def test_a_leak_that_was_there_is_recorded_and_a_new_one_fails(suite):
    suite.write("""
        @pytest.mark.parametrize("keeps", [1, knob("KEEPS", 0)], ids=["old", "new"])
        def test_it(keeps):
            model, losses = nn.Linear(256, 256), []
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(12):
                output = model(torch.ones(64, 256))
                output.sum().backward()
                optimizer.step()
                losses.append(output.square().mean() if keeps else 0)
    """)
    updated = suite.update(ALL)
    updated.assert_outcomes(passed=2)
    assert "warning: Memory leaks" in updated.text
    result = suite.check(ALL, KEEPS=1)
    assert [test.verdicts["leak"] for test in result.tests.values()] == ["pass", "fail"]
    assert "an autograd graph is kept" in result.text


def test_what_a_test_does_only_when_it_comes_first_fails_nothing(suite):
    suite.write("""
        import functools

        @functools.cache
        def constant():
            return float(sum(mib(knob("SIZE", 8)).sum() for _ in range(20)))

        def test_first():
            mib(1).add_(constant() > 0)

        def test_second():
            mib(1).add_(constant() > 0)
    """)
    suite.update(ALL)
    alone = suite.check(ALL, "--gpu-budget-strict", "-k", "second")
    alone.assert_outcomes(passed=1)
    assert alone.tests["test_second"].verdicts == {"memory": "inconclusive", "work": "inconclusive"}
    assert "It did not repeat" in alone.text
    # The baseline of the first has the cache's filling, so its growth is real.
    grown = suite.check(ALL, SIZE=16)
    assert [test.outcome for test in grown.tests.values()] == ["failed", "passed"]


def test_inputs_that_hypothesis_draws_are_not_compared(suite):
    suite.write("""
        from hypothesis import given, settings, strategies

        @settings(max_examples=3, database=None, deadline=None)
        @given(strategies.integers(1, 2))
        def test_it(size):
            mib(size * knob("SCALE", 1))
    """)
    suite.update(ALL)
    result = suite.check(ALL, "--gpu-budget-strict", SCALE=8)
    result.assert_outcomes(passed=1)
    assert "nothing is compared, as Hypothesis draws other inputs" in result.text


def test_each_test_ends_as_under_plain_pytest_also_on_two_workers(predicting):
    predicting.write("""
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

        def test_trains():
            nn.Linear(512, 512).to(DEVICE)(torch.ones(8, 512, device=DEVICE)).sum().backward()

        def test_expects_a_cpu():
            assert torch.ones(1, device=DEVICE).device.type == "cpu"

        @pytest.mark.skipif(torch.cuda.is_available(), reason="for a CPU")
        def test_for_a_cpu():
            pass

        @pytest.mark.skipif(not torch.cuda.is_available(), reason="for a GPU")
        def test_needs_a_real_gpu():
            torch.ones(1).to("cuda:1")

        @pytest.mark.parametrize("device", [DEVICE])
        def test_broken_anywhere(device):
            assert torch.ones(1, device=device).sum() == 2

        @pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
        def test_each_device(device):
            assert device == "cpu"

        def test_plain():
            pass
    """)
    result = predicting.update(ALL, "-n2", fresh=True)
    result.assert_outcomes(passed=5, skipped=2, failed=1)
    assert {name: test.outcome for name, test in result.tests.items()} == {
        "test_trains": "passed",
        "test_expects_a_cpu": "passed",
        "test_for_a_cpu": "passed",
        "test_needs_a_real_gpu": "skipped",
        "test_broken_anywhere[cuda]": "failed",
        "test_each_device[cuda]": "skipped",
    }
    assert "4 tests: not measured, and given the outcome of a run in a plain pytest" in result.text
    assert "it failed when measured (AssertionError: assert 'cuda' == 'cpu'" in result.text
    assert result.report["without_tensors"] == 2
    (stored,) = predicting.baselines().values()
    assert stored.count(b'"test_') == 2 and b'"test_trains"' in stored  # And the module's name.


def test_a_revision_is_measured_without_markers_too(suite):
    source = "def test_plain(): pass\ndef test_same(): mib(2)\ndef test_grows(): mib({})"
    suite.write(source.format(4))
    identity = ("-c", "user.name=t", "-c", "user.email=t@example.com")
    for command in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "first")):
        subprocess.run(["git", *command], cwd=suite.path, check=True)
    suite.write(source.format(8))
    result = suite.run(ALL, "--gpu-budget-against=HEAD")
    result.assert_outcomes(passed=2, failed=1)
    verdicts = {name: test.verdicts["memory"] for name, test in result.tests.items()}
    assert verdicts == {"test_same": "pass", "test_grows": "fail"}


ON_THE_HOST = """
    import numpy

    TABLE = numpy.ones(2**21, "float32")
    fused = nn.functional.scaled_dot_product_attention

    def attend(x):
        if knob("SCORES", 0):
            return (x @ x.mT).softmax(-1) @ x
        if knob("HEADS", 0):
            return torch.cat([fused(each, each, each) for each in x[:, None]])
        return fused(x, x, x)

    def collate(rows):
        if knob("ROWS", 0):
            scale = torch.from_numpy(TABLE).max()
            return torch.stack([row * scale for row in rows if row[0].item() < 9])
        return rows * TABLE.max()

    def test_function():
        attend(torch.ones(16, 1, 512, 8))

    def test_data():
        collate(torch.ones(64, 8))

    def test_model():
        batch = torch.ones(1024, 1024)
        noise = batch.repeat(int(knob("COPIES", 1)), 1)
        nn.Linear(1024, 1024)(batch + noise[:1024].mean()).sum().backward()
"""


def test_a_suite_that_stays_on_the_host_is_guarded_with_no_setting(predicting):
    predicting.write(ON_THE_HOST)
    updated = predicting.update(ALL)
    assert "In 3 tests that put nothing on the GPU, all tensors count" in updated.text
    assert "warning" not in updated.text
    (suggested,) = (line for line in updated.outlines if line.startswith("A first budget"))
    assert "test_model" in suggested  # The others would be inconclusive with a marker.
    predicting.check(ALL, "--gpu-budget-strict", ROWS=1).assert_outcomes(passed=3)

    grown = predicting.check(ALL, SCORES=1, COPIES=3)
    assert [test.verdicts["memory"] for test in grown.tests.values()] == ["fail", "pass", "fail"]
    assert grown.tests["test_model"].peak - updated.tests["test_model"].peak == 8
    assert "(x @ x.mT).softmax(-1) @ x" in grown.text and "batch.repeat(" in grown.text
    assert "so all its tensors count as if they were there" in grown.text
    assert predicting.check(ALL, HEADS=1).tests["test_function"].verdicts["work"] == "fail"


def test_the_host_counts_only_for_an_unmarked_test_that_never_means_the_card(predicting):
    predicting.write("""
        pytestmark = [pytest.mark.gpu_budget] if knob("MARKED", 0) else []

        def train(device):
            dataset, model = torch.ones(2**14, 1024), nn.Linear(1024, 1024).to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(dataset[:64].clone().to(device)).sum().backward()
                optimizer.step()

        def test_on_the_card(): train("cuda")
        def test_on_the_host(): train("cpu")

        def test_reads_the_memory():
            weight = mib(8)
            before = torch.cuda.memory_allocated()
            weight = weight.cuda()
            assert torch.cuda.memory_allocated() - before == 8 * 2**20
    """)
    marked, unmarked = predicting.update(MARKED=1), predicting.check(ALL)
    unmarked.assert_outcomes(passed=3)
    for name in ("test_on_the_card", "test_reads_the_memory"):
        (then,), (now,) = (result.tests[name].measurements for result in (marked, unmarked))
        assert then["memory"] == now["memory"]
        assert [s["peak_bytes"] for s in then["series"]] == [s["peak_bytes"] for s in now["series"]]
    on_the_host = unmarked.tests["test_on_the_host"]
    assert on_the_host.peak - marked.tests["test_on_the_host"].peak == pytest.approx(64, abs=0.1)
    assert on_the_host.verdicts["memory"] == "inconclusive"
    predicting.check(ALL, "-o", "gpubudget_mb=40").assert_outcomes(passed=3)
