"""Unchanged code passes whatever ran before it, and a changed one keeps its baseline."""

import json

import pytest
import torch

SIZED = """
    @pytest.mark.gpu_budget
    def {}(): mib(knob("MB", 10), "cuda")
"""


def peaks(result):
    return {name: test.peak for name, test in result.tests.items()}


@pytest.mark.parametrize("gpu", [None, "none"])
def test_a_cached_model_counts_whole_for_each_test_that_uses_it(predicting, gpu):
    predicting.gpu = gpu
    predicting.write("""
        import functools
        MODELS = {}
        def model(device, width):
            if width not in MODELS:
                heads = {"used": nn.Linear(8, 8), "other": nn.Linear(width, width)}
                MODELS[width] = nn.ModuleDict(heads).to(device)
            return MODELS[width]
        @functools.lru_cache
        def data(device, size): return torch.ones(1, 8, device=device), mib(size, device)

        def test_larger(profiler): model(profiler.device, 2048), data(profiler.device, 50)
        @pytest.mark.parametrize("turn", ["first", "second", "third"])
        def test_it(profiler, turn):
            used, (x, _) = model(profiler.device, 1024)["used"], data(profiler.device, 3)
            profiler(lambda: used(x).sum().item(), steps=3)
    """)
    together, alone = peaks(predicting.check()), peaks(predicting.check("-k", "third"))
    del together["test_larger"]
    assert set(together.values()) == set(alone.values()) and alone["test_it[third]"] > 7


def test_the_moment_of_a_collection_fails_nothing_and_hides_nothing(predicting):
    predicting.write("""
        import gc
        class Batch:
            def __init__(self, data): self.data, self.me = data, self if knob("CYCLE", 1) else None
        def test_it(profiler):
            weights = mib(knob("MB", 10), "cuda")
            gc.disable()
            try:
                for step in profiler.steps(range(1, 25)):
                    Batch(mib(1, "cuda"))
                    if step % knob("EVERY", 6) == 0:
                        gc.collect()
            finally:
                gc.enable()
    """)
    predicting.update()
    recorded = predicting.baselines("memory/**/*.json")
    for every in (2, 20):
        test = predicting.check(EVERY=every).tests["test_it"]
        assert (test.peak, test.verdicts["memory"]) == (10 + every, "pass")
    predicting.update(EVERY=20)
    assert predicting.baselines("memory/**/*.json") == recorded
    assert predicting.check(MB=16).ret == 1

    predicting.update(CYCLE=0)
    assert predicting.check().ret == 1


UNSEEDED = """
    import random, numpy
    def sizes():
        draws = random.randrange(9999), numpy.random.randint(9999), torch.randint(9999, ())
        return sum(map(int, draws)) + int(numpy.random.default_rng().integers(9999))
    @pytest.fixture(scope="session")
    def shared(): return sizes()
    @pytest.mark.gpu_budget
    @pytest.mark.parametrize("turn", ["a", "b", "c"])
    def test_it(shared, turn): torch.ones(shared + sizes(), 128, device="cuda")
"""


@pytest.mark.parametrize("args", [(), ("-p", "randomly")])
def test_unseeded_sizes_are_the_same_in_each_run(predicting, args):
    torch.seed()  # An earlier test may have chosen one for this process.
    predicting.write(UNSEEDED)
    first = peaks(predicting.check(*args))
    assert len(set(first.values())) == 3 and peaks(predicting.check(*args)) == first
    assert peaks(predicting.check(*args, "-k", "c]")) == {"test_it[c]": first["test_it[c]"]}


@pytest.mark.parametrize(
    "seeding", ["seed()", "seeded = pytest.fixture(scope='session', autouse=True)(seed)"]
)
def test_a_projects_own_seed_stands(predicting, seeding):
    predicting.write(f"""
        import random, numpy
        def seed():
            random.seed(7), numpy.random.seed(7), torch.manual_seed(7)
        {seeding}
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("turn", range(2))
        def test_it(turn): print("drew", random.random(), numpy.random.rand(), torch.rand(1))
    """)
    runs = predicting.run("-s"), predicting.check("-s")
    plain, measured = (
        [line.split("drew")[1] for line in r.outlines if "drew" in line] for r in runs
    )
    assert len(plain) == 2 and measured == plain


def test_longer_batches_are_no_leak_but_a_longer_history_is(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(leaks="any")
        def test_batches(profiler):
            for length in profiler.steps(range(1, 25)):
                batch = torch.ones(length, 4096, device="cuda")
        def test_history(profiler):
            history = torch.ones(1, 4096, device="cuda")
            for _ in profiler.steps(range(24)):
                history = torch.cat([history, history[:1]])
    """)
    assert [t.verdicts["leak"] for t in predicting.check().tests.values()] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("module", "name"),
    [("test_it.py", "test_new"), ("sub/test_moved.py", "test_old"), ("test_moved.py", "test_new")],
    ids=["renamed", "moved", "both"],
)
def test_a_renamed_test_keeps_its_baseline(predicting, module, name):
    predicting.write(SIZED.format("test_old"))
    predicting.update()
    (predicting.path / "test_it.py").unlink()
    predicting.write(SIZED.format(name), module)
    result = predicting.check("--gpu-budget-strict")
    assert result.ret == 0 and "with the baseline of test_it.py::test_old" in result.text
    assert "10.0 MiB → 40.0 MiB" in predicting.check(MB=40).text

    predicting.update()
    predicting.write(SIZED.format(name) + SIZED.format("test_added"), module)
    assert predicting.check("-k", "added", MB=40).ret == 0


@pytest.mark.parametrize(
    "source",
    [
        SIZED.format("test_one") + SIZED.format("test_two"),
        SIZED.format("test_one") + "    if False:\n        def test_old(): pass",
        "@pytest.mark.gpu_budget\ndef test_one(): torch.randn(2**24, device='cuda').sin()",
    ],
    ids=["two-candidates", "left-out-here", "other-work"],
)
def test_a_doubtful_match_is_none(predicting, source):
    predicting.write(SIZED.format("test_old"))
    predicting.update()
    predicting.write(source)
    assert predicting.check("-k", "one", MB=40).tests["test_one"].verdicts == {
        "memory": "no-baseline"
    }


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_tests_outside_the_root_directory_have_a_baseline_each(predicting, workers):
    (predicting.path / "ci").mkdir()
    (predicting.path / "tox.ini").rename(predicting.path / "ci/pytest.ini")
    predicting.write(SIZED.format("test_train"), "tests/test_a.py")
    predicting.write(SIZED.format("test_train").replace("MB", "B"), "tests/test_b.py")
    paths = ("tests/test_a.py", "tests/test_b.py")
    predicting.update("-c", "ci/pytest.ini", *paths, B=50)
    for given in (paths, ["tests"]) if not workers else [["tests"]]:
        result = predicting.check("-c", "ci/pytest.ini", *workers, *given, MB=45, B=50)
        assert {t["nodeid"]: t["outcome"] for t in result.report["tests"]} == {
            "../tests/test_a.py::test_train": "failed",
            "../tests/test_b.py::test_train": "passed",
        }


def test_a_path_after_an_option_does_not_move_the_root_directory(predicting, tmp_path):
    predicting.write(SIZED.format("test_it"))
    predicting.pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--own')")
    predicting.update()
    (report := tmp_path / "gpu.json").touch()
    (tmp_path / "conftest.py").write_text("raise SystemExit('another project')")
    result = predicting.check("--own=1", "--gpu-budget-report", report, MB=99, fresh=True)
    assert result.ret == 1 and "10.0 MiB → " in result.text
    assert json.loads(report.read_text())["summary"]["measured"] == 1
    by_variable = {"PYTEST_ADDOPTS": f"--gpu-budget-report {report}"}
    assert "10.0 MiB → " in predicting.check(MB=99, **by_variable).text
