"""A measured test has the settings of torch that it would have alone."""

import json
import textwrap

import pytest
import torch

from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

SEEN = """
import json, os, torch

def record(name):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    seen = {
        "tf32": matmul.allow_tf32,
        "benchmark": cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "anomaly": torch.is_anomaly_enabled(),
        "float64": torch.get_default_dtype() is torch.float64,
        "no flash": not torch.backends.cuda.flash_sdp_enabled(),
        "on the card": torch.ones(1).is_cuda,
        "workspace": "CUBLAS_WORKSPACE_CONFIG" in os.environ,
        "unchecked": not torch.distributions.Distribution._validate_args,
    }
    with open("seen.jsonl", "a") as file:
        print(json.dumps([name, sorted(key for key, is_on in seen.items() if is_on)]), file=file)
"""
CONFTEST = """
import pytest, torch

@pytest.fixture(scope="session")
def shared():
    torch.backends.cuda.enable_flash_sdp(False)

@pytest.fixture
def record(request):
    import seen
    return lambda: seen.record(request.node.name)
"""


def seen_in(suite, files, *args):
    """By test: the settings that were not torch's defaults."""
    for name, text in (files | {"conftest": CONFTEST}).items():
        (path := suite.path / f"{name}.py").parent.mkdir(exist_ok=True)
        header = "import pytest, torch\nmeasured = pytest.mark.gpu_budget\n"
        path.write_text(header + textwrap.dedent(text))
    # Read by name, so that no test's imports seem to set anything.
    (suite.path / "seen.py").write_text("exec(open('seen.txt').read())")
    (suite.path / "seen.txt").write_text(SEEN)
    result = suite.check("-p", "no:randomly", *args, fresh=True)
    assert result.ret == 0, result.text
    return dict(map(json.loads, (suite.path / "seen.jsonl").read_text().splitlines()))


def test_an_earlier_tests_settings_reach_only_tests_that_are_not_measured(predicting):
    tests = """
        def test_leaks(shared):
            torch.set_float32_matmul_precision("high")
            torch.use_deterministic_algorithms(True)
            torch.set_default_dtype(torch.float64)
            torch.compile(abs, backend="eager")

        @measured
        def test_after(record):
            record()
            torch.autograd.set_detect_anomaly(True)

        @measured
        def test_with_the_fixture(record, shared):
            record()
            torch.set_default_device("cuda")

        @measured
        def test_compiling(record):
            torch.compile(abs, backend="eager")
            record()

        def test_unmeasured(record):
            record()

        @measured
        class TestClass:
            @classmethod
            def setup_class(cls):
                torch.use_deterministic_algorithms(True)

            def test_first(self):
                pass

            def test_second(self, record):
                record()
    """
    assert seen_in(predicting, {"test_it": tests}) == {
        "test_after": [],
        "test_with_the_fixture": ["no flash"],
        "test_compiling": ["unchecked"],
        "test_second": ["deterministic"],
        "test_unmeasured": ["anomaly", "deterministic", "float64", "no flash", "tf32", "unchecked"],
    }


def test_what_an_import_sets_holds_for_the_tests_that_would_import_it(predicting):
    def file(name, first="", inside="pass"):
        return f"{first}\n@measured\ndef test_{name}(record):\n    {inside}\n    record()\n"

    files = {
        "project/__init__": "",
        "project/train": "torch.backends.cuda.matmul.allow_tf32 = True",
        "project/api": "from . import train",
        "project/layers": "",
        "project/late": "torch.backends.cudnn.benchmark = True",
        "test_": "import os\nos.environ['CUBLAS_WORKSPACE_CONFIG'] = ':16:8'",
        "test_0": file("opposite", "torch.backends.cuda.matmul.allow_tf32 = False"),
        "test_1": file("first", "import project.train"),
        "test_2": file("indirect", "from project import api"),
        "test_3": file("without", "from project import layers"),
        "test_4": file("same", "torch.set_float32_matmul_precision('high')"),
        "test_5": file("own", "torch.use_deterministic_algorithms(True)"),
        "test_6": file("lazy", inside="import project.late"),
        "test_7": file("lazy_again", inside="from project.late import torch"),
        "test_8": file("last"),
        "a/conftest": "torch.autograd.set_detect_anomaly(True)",
        "a/test_a": file("below"),
    }
    assert seen_in(predicting, files) == {
        "test_opposite": [],
        "test_first": ["tf32"],
        "test_indirect": ["tf32"],
        "test_without": [],
        "test_same": ["tf32"],
        "test_own": ["deterministic"],
        "test_lazy": ["benchmark"],
        "test_lazy_again": ["benchmark"],
        "test_last": [],
        "test_below": ["anomaly"],
    }


def test_what_an_installed_package_sets_on_a_late_import_stays(predicting):
    tests = """
        import sys
        sys.path.append("site-packages")

        @measured
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(record, turn):
            import installed
            record()
            installed.debug()
    """
    package = """
        torch.backends.cuda.matmul.allow_tf32 = True

        def debug():
            torch.autograd.set_detect_anomaly(True)
    """
    seen = seen_in(predicting, {"test_it": tests, "site-packages/installed": package})
    assert list(seen.values()) == [["tf32"]] * 2


def test_what_an_installed_package_sets_holds_only_for_the_tests_that_import_it(predicting):
    def using(name, imports):
        return f"""
            import sys
            sys.path.append("site-packages")
            {imports}

            @measured
            def test_{name}(record): record()
        """

    setting = "import os\nos.environ['CUBLAS_WORKSPACE_CONFIG'] = ':4096:8'"
    files = {
        "site-packages/imaging": setting,
        "site-packages/wrapping": "from imaging import os",
        "site-packages/alike": setting,
        "test_a": using("direct", "import imaging"),
        "test_b": using("without", ""),
        "test_c": using("indirect", "import wrapping"),
        "test_d": using("optional", "pytest.importorskip('imaging')"),
        "test_e": using("second", "import alike"),
    }
    seen = seen_in(predicting, files)
    assert seen.pop("test_without") == []
    assert list(seen.values()) == [["workspace"]] * 4


def test_a_cached_function_still_sets_what_it_would(predicting):
    tests = """
        import functools

        @functools.cache
        def enable_tf32():
            torch.backends.cuda.matmul.allow_tf32 = True

        @functools.cache
        def set_up():
            open("once", "x").close()
            torch.backends.cudnn.benchmark = True

        @measured
        @pytest.mark.parametrize("turn", [1, 2, "without", 3])
        def test_it(record, turn):
            set_up()
            if turn != "without":
                enable_tf32()
            record()
    """
    seen = seen_in(predicting, {"test_it": tests})
    assert seen.pop("test_it[without]") == ["benchmark"]
    assert list(seen.values()) == [["benchmark", "tf32"]] * 3


@pytest.mark.skipif(
    not COMPILES_UNDER_MODE, reason="this torch compiles nothing while it is tracked"
)
def test_what_an_earlier_test_compiled_is_forgotten_but_not_a_fixtures_warm_up(predicting):
    predicting.write("""
        seen = []

        def backend(graph, inputs):
            seen.append(any(isinstance(each, torch.SymInt) for each in inputs))
            return graph

        def double(x):
            return x * 2

        @pytest.fixture(scope="module")
        def warm():
            (compiled := torch.compile(lambda x: x + 1, backend=backend))(torch.ones(2))
            return compiled

        @pytest.mark.gpu_budget(gpu=None)
        @pytest.mark.parametrize("size", [4, 5, 6])
        def test_sizes(size):
            seen.clear()
            torch.compile(double, backend=backend)(torch.ones(size))
            assert seen == [False]

        @pytest.mark.gpu_budget(gpu=None)
        @pytest.mark.parametrize("turn", [1, 2])
        def test_warm(warm, turn):
            seen.clear()
            warm(torch.ones(2))
            assert seen == []
    """)
    predicting.check("-p", "no:randomly").assert_outcomes(passed=5)


LONE = {
    "gradients on a shared model": ("shared", "1"),
    "a cached mask": ("nn.Linear(64, 64).cuda()", "mask()"),
}


@pytest.mark.parametrize(("model", "mask"), LONE.values(), ids=LONE)
def test_a_lone_step_fails_for_more_work_and_not_for_its_place(predicting, model, mask):
    predicting.write(f"""
        import functools

        @pytest.fixture(scope="module")
        def shared():
            return nn.Linear(64, 64).cuda()

        @functools.cache
        def mask():
            return torch.ones(64, 64, device="cuda").tril().cumsum(0).sin()

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("turn", [2, 1] if knob("REVERSED", 0) else [1, 2])
        def test_it(shared, turn):
            model = {model}
            for _ in range(int(knob("PASSES", 1))):
                (model(torch.ones(64, 64, device="cuda")) * {mask}).sum().backward()
    """)
    predicting.update("-p", "no:randomly").assert_outcomes(passed=2)
    result = predicting.check("-p", "no:randomly", REVERSED=1)
    assert (result.ret, "The order of the tests could explain that" in result.text) == (0, True)
    for name, text in predicting.baselines("memory/**/*.json").items():
        file = json.loads(text)
        del file["tests"]["test_it[2]"]["default"]["work"]["inherits"]  # An update puts it back.
        (predicting.path / "baselines" / name).write_text(json.dumps(file))
    predicting.update("-p", "no:randomly")
    predicting.check("-p", "no:randomly", PASSES=2).assert_outcomes(failed=2)


def test_variables_count_in_the_test_that_sets_them_and_in_no_other(predicting, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")  # So that it is taken away afterwards.
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    predicting.write("""
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("name", ["setting", "after"])
        def test_it(name):
            if name == "setting":
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
                os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "roundup_power2_divisions:2"
            kept, ones = mib(9, "cuda"), torch.ones(8, 8, device="cuda")
            ones @ ones
    """)
    peaks = [test.peak for test in predicting.check("-p", "no:randomly").tests.values()]
    assert peaks == pytest.approx([12 + 32, 9 + 8.125], abs=0.01)


def test_the_predicted_gpu_has_a_version_of_cuda(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_measured():
            assert int(torch.version.cuda.split(".")[0]) >= 11
            torch.compile(lambda x: x + bool(torch.version.cuda), backend="eager")(mib(1, "cuda"))

        def test_plain():
            assert bool(torch.version.cuda) == torch.backends.cuda.is_built()
    """)
    before = torch.version.cuda
    result = predicting.check()
    result.assert_outcomes(passed=2)
    assert result.report["environment"]["cuda"] == vars(torch.version)["cuda"] == before


SETTERS = {
    "the older name": "torch.set_float32_matmul_precision('high')",
    "the newer name": "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "the newer name for all": "torch.backends.fp32_precision = 'tf32'",
}


@pytest.mark.parametrize("setter", SETTERS.values(), ids=SETTERS)
def test_tf32_in_another_test_moves_no_figure_and_its_loss_fails(predicting, setter):
    if "fp32_precision" in setter and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the older names")
    predicting.write(f"""
        @pytest.mark.gpu_budget(fake=True)
        @pytest.mark.parametrize("name", ["fast", "plain", "again"])
        def test_it(name):
            if name != "plain" and not knob("LOST", 0):
                {setter}
            nn.Linear(4096, 4096).cuda()(torch.ones(4096, 4096, device="cuda"))
    """)
    predicting.update("-p", "no:randomly", fresh=True).assert_outcomes(passed=3)
    tests = predicting.check("-k", "not fast", LOST=1).tests
    assert tests["test_it[plain]"].by_kind["gpu_time"]["change"] == pytest.approx(0, abs=1e-6)
    assert tests["test_it[again]"].verdicts["gpu_time"] == "fail"
