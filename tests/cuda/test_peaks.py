"""Peaks on a GPU, against torch's own figures from a process that has no plugin."""

import json
import re
import subprocess
import sys

import pytest

# Without the plugin: runs the named test alone, and prints torch's peaks.
ALONE = """
import json, os, sys, torch, test_it
getattr(test_it, sys.argv[1])()
print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]), flush=True)
os._exit(0)  # torch can abort if Python ends while the backward thread tidies up.
"""


def alone(suite, name):
    printed = subprocess.check_output([sys.executable, "-c", ALONE, name], cwd=suite.path)
    return [size / 2**20 for size in json.loads(printed)]


@pytest.fixture
def check(suite):
    suite.ini("gpubudget_rerun = false")
    return lambda *args, **knobs: suite.check(*args, device="cuda", fresh=True, **knobs)


def memory(test):
    return test.measurements[0]["memory"]


def test_a_training_has_torchs_own_peaks_whatever_ran_before(suite, gpu, check):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=1000)
        LEFT = []
        def test_untidy():
            LEFT.append(mib(100, "cuda"))
            torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
            mib(500, "cuda")
        def test_train():
            model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(13):
                optimizer.zero_grad()
                model(torch.ones(512, 1024, device="cuda")).sum().backward()
                optimizer.step()
        def test_resets():
            mib(64, "cuda")
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        def test_on_the_host(): mib(1)

        @pytest.fixture
        def held(): return mib(30, "cuda")
        def test_fixture(held): mib(20, "cuda")
        def test_outside(profiler):
            mib(40, "cuda")
            profiler(lambda: [mib(2, "cuda"), None][1], steps=2)
        def test_leaks():
            weight, kept = torch.zeros(1, device="cuda", requires_grad=True), []
            optimizer = torch.optim.SGD([weight])
            for _ in range(12):
                kept.append(mib(2, "cuda"))
                optimizer.step()
    """)
    tests = (result := check()).tests
    assert re.findall(r"measured steps the test peaked at (\S+) MiB", result.text) == ["40.0"]
    train = memory(tests["test_train"])
    found = [train[f"peak_{metric}_bytes"] / 2**20 for metric in ("allocated", "reserved")]
    assert found == alone(suite, "test_train")
    assert len(tests["test_train"].measurements[0]["times_s"]) == 13
    assert (tests["test_resets"].outcome, tests["test_resets"].peak) == ("passed", 64)
    assert tests["test_fixture"].peak == 50
    assert memory(tests["test_on_the_host"])["unavailable"]["allocated"] == (
        "no tensor was seen on cuda:0"
    )
    leak = tests["test_leaks"].measurements[0]["leak"]
    assert (leak["where"], leak["bytes_per_step"]) == ("device", 2 * 2**20)


def test_each_test_pays_for_the_generators_of_an_rnns_dropout(suite, gpu, check):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget

        def test_first():
            layers = nn.LSTM(64, 64, 2, dropout=0.1).cuda()
            layers(torch.randn(50, 32, 64).cuda())[0].sum().backward()

        def test_second(): test_first()
        def test_third(): test_first()
        def test_none(): mib(2, "cuda")
    """)
    allocated, _ = alone(suite, "test_first")
    found = [test.peak for test in check().tests.values()]
    assert found == pytest.approx([allocated] * 3 + [2], abs=0.5)


def test_tensors_from_before_count_however_they_are_reached(suite, gpu, check):
    table = "TABLE = {k: mib(size, 'cuda') for k, size in zip('abc', (12, 14, 2**-10))}"
    suite.write(table, "helpers.py")
    suite.write("""
        import copy, helpers
        pytestmark = pytest.mark.gpu_budget(mb=50)
        WEIGHT, UNUSED = mib(64, "cuda"), mib(200, "cuda")
        class Config: table = mib(16, "cuda")
        LAYER = nn.Linear(2048, 2048, bias=False).cuda()
        def helper(): WEIGHT.add_(1)

        def test_helper(): helper()
        def test_class(): torch.neg(Config.table)
        def test_other_module(): helpers.TABLE["a"] + 1
        def test_late_use():
            mib(20, "cuda")
            helpers.TABLE["b"].add_(1)
        def test_copy():
            assert type(copy.deepcopy(LAYER).weight) is nn.Parameter
        def test_none(): mib(2, "cuda")
        @pytest.mark.parametrize("use", [
            "t[:4]", "t.__setitem__(0, 1)", "1 + t", "len(t)", "torch.cat([t])", "t.data",
            "other.copy_(t)", "other[t[0].long() * 0]", "torch.ops.aten.neg(t)", "next(iter(t))",
            "pickle.dumps(t)", "torch._foreach_neg([t])", "nn.Parameter(t, False)", "other < t",
            "nn.functional.relu(t)", "nn.functional.pad(t, (1, 1))",
        ])
        def test_forms(use):
            import pickle
            t, other = helpers.TABLE["c"], mib(2**-10, "cuda")
            eval(use)
    """)
    suite.write(
        "from test_it import UNUSED as U\ndef test_put_back(): assert type(U) is torch.Tensor",
        "test_later.py",
    )
    result = check()
    forms = {name: test for name, test in result.tests.items() if "forms" in name}
    assert {memory(test)["earlier_bytes"] for test in forms.values()} == {1024}
    assert {name: test.peak for name, test in result.tests.items() if name not in forms} == {
        "test_helper": 64,
        "test_class": 32,
        "test_other_module": 24,
        "test_late_use": 34,
        "test_copy": 32,
        "test_none": 2,
    }
    result.assert_outcomes(passed=6 + 16, failed=1)
    assert "Held before the test began: tensors that it used 64.0 MiB" in result.text


def test_a_cached_model_gives_the_figure_of_the_test_alone(suite, gpu, check):
    suite.write("""
        import functools
        pytestmark = pytest.mark.gpu_budget(mb=500)
        @functools.cache
        def load(size): return nn.Linear(1024, size * 256, bias=False).cuda()
        @functools.cache
        def encoder(): return nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda().eval()
        @functools.cache
        def batches(): return [mib(2, "cuda") for _ in range(30)]
        def batch(): return torch.ones(512, 1024, device="cuda")

        def train():
            model = load(64)
            for _ in range(2): model(batch()).sum().backward()
        def infer():
            with torch.no_grad(): load(64)(batch())
        def small():
            with torch.no_grad(): load(16)(batch())
        def after_a_spike():
            mib(300, "cuda")
            torch.cuda.empty_cache()
            load(16).weight.sum()
            assert torch.cuda.max_memory_allocated() >= 300 * 2**20
        def fused():
            with torch.no_grad(): encoder()(torch.ones(8, 512, 256, device="cuda"))
        def loop():
            optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
            for each in batches():
                each.add_(1)
                optimizer.step()
        def evicts():
            load.cache_clear()
            mib(40, "cuda")

        CASES = [infer, small, after_a_spike, fused, loop, train]
        @pytest.mark.parametrize("case", CASES)
        def test_first(case):
            for cache in (load, encoder, batches): cache.cache_clear()
            case()
        def test_fill():
            for case in CASES: case()
        @pytest.mark.parametrize("case", [*CASES, evicts])
        def test_later(case): case()
    """)
    result = check()
    first, later = (
        {name[11:-1]: test.peak for name, test in result.tests.items() if which in name}
        for which in ("first", "later")
    )
    assert result.ret == 0
    assert later.pop("evicts") == 40
    assert later == first
    assert first["train"] == alone(suite, "train")[0]
    assert result.tests["test_later[loop]"].measurements[0]["leak"] is None


def test_compiled_code_counts_earlier_tensors_and_is_not_compiled_again(suite, gpu, check):
    suite.write("""
        MODEL, SCALE = nn.Linear(2048, 2048, bias=False).cuda(), mib(12, "cuda")
        BATCHES = [torch.ones(1536, 2048, device="cuda") for _ in range(2)]
        graphs = []
        def backend(graph, inputs):
            graphs.append(graph)
            return graph
        @torch.compile(backend=backend)
        def run(batch): return MODEL(batch), SCALE[:4] + 1

        with torch.no_grad():
            run(BATCHES[0])

        # The import's graph serves until a test has compiled, and the next starts without any.
        @pytest.mark.gpu_budget(mb=500)
        @pytest.mark.parametrize("turn", [1, 2, 3])
        def test_it(turn):
            graphs.clear()
            with torch.no_grad():
                for batch in BATCHES: run(batch)
            assert len(graphs) == (turn == 3)
            if turn == 2:
                torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """)
    result = check()
    result.assert_outcomes(passed=3)
    for test in result.tests.values():
        assert memory(test)["earlier_bytes"] == (16 + 12 + 2 * 12) * 2**20


def test_a_baseline_that_lacks_earlier_tensors_stays_green_and_still_gates(suite, gpu, check):
    suite.write("""
        WEIGHT = mib(64, "cuda")
        def helper(): return WEIGHT[:1].add_(1), mib(knob("SIZE", 32), "cuda")
        @pytest.mark.gpu_budget
        def test_it(): helper()
    """)
    suite.update(device="cuda", fresh=True)
    ((name, text),) = suite.baselines().items()
    stored = json.loads(text)
    entry = stored["tests"]["test_it"]["default"]
    assert entry.pop("counts_earlier") and entry["peak_allocated_bytes"] == 96 * 2**20
    entry |= {"peak_allocated_bytes": 32 * 2**20, "peak_reserved_bytes": 32 * 2**20}
    (suite.path / "baselines" / name).write_text(json.dumps(stored))
    assert check().tests["test_it"].verdicts == {"memory": "pass"}
    assert check(SIZE=48).tests["test_it"].verdicts == {"memory": "fail"}


def test_the_search_of_cudnn_is_no_part_of_the_peak(suite, gpu, check):
    suite.write("""
        def train():
            layer = nn.Conv2d(64, 64, 3, padding=1).cuda()
            layer(torch.ones(16, 64, 64, 64, device="cuda", requires_grad=True)).sum().backward()

        @pytest.mark.gpu_budget(mb=400)
        @pytest.mark.parametrize("turn", ["searches", "knows"])
        def test_it(turn):
            torch.backends.cudnn.benchmark = True
            train()
            torch.backends.cudnn.benchmark = False

        def test_torchs_own():
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
                train()
            print("peak", torch.cuda.max_memory_allocated() / 2**20)

        def searching():
            torch.backends.cudnn.benchmark = True
            train()
    """)
    result = check("-s")
    searches, knows = (memory(test) for test in result.tests.values())
    after_the_search = float(result.text.partition("peak ")[2].split()[0].rstrip("."))
    assert searches["peak_allocated_bytes"] == after_the_search * 2**20
    assert searches["peak_allocated_bytes"] == knows["peak_allocated_bytes"]
    assert searches["peak_reserved_bytes"] == knows["peak_reserved_bytes"]
    assert alone(suite, "searching")[0] > 2 * after_the_search


def test_growth_that_another_winner_of_a_search_could_cause_does_not_fail(
    suite, virtual_gpu, check
):
    virtual_gpu()  # Its winner has a workspace of 16 MiB here.
    suite.write("""
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize(("searches", "more"), [(True, 12), (True, 30), (False, 12)])
        def test_it(searches, more):
            held = mib(more * int(knob("MORE", 0)), "cuda")
            with torch.backends.cudnn.flags(enabled=True, benchmark=searches):
                nn.Conv2d(64, 64, 3, padding=1).cuda()(torch.ones(64, 64, 64, 64, device="cuda"))
    """)
    suite.update(device="cuda", fresh=True)
    verdicts = [test.verdicts["memory"] for test in check(MORE=1).tests.values()]
    assert verdicts == ["inconclusive", "fail", "fail"]


def test_the_trials_of_a_compiler_are_no_part_of_the_peak(suite, gpu, check):
    suite.write("""
        import triton, triton.language as tl
        pytestmark = pytest.mark.gpu_budget(mb=100)

        def tuning(graph, inputs):
            mib(1000, "cuda")
            torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
            return graph
        def test_compiling():
            torch.compiler.reset()
            mib(30, "cuda")
            torch.compile(torch.neg, backend=tuning)(mib(12, "cuda").view(torch.float32))
            assert torch.cuda.max_memory_allocated() > 1000 * 2**20

        @triton.autotune([triton.Config({"BLOCK": 2**n}) for n in (9, 10)], key=[])
        @triton.jit
        def fill(target, BLOCK: tl.constexpr):
            tl.store(target + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1)
        def test_triton():
            fill[(4,)](mib(12, "cuda"))
            assert torch.cuda.max_memory_allocated() > 100 * 2**20
    """)
    result = check()
    result.assert_outcomes(passed=2)
    assert [test.peak for test in result.tests.values()] == [30, 12]
    assert memory(result.tests["test_compiling"])["peak_reserved_bytes"] < 100 * 2**20


def test_cuda_graphs(suite, gpu, check):
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(mb=400)
        KEPT = []
        def test_captures():
            model, batch = nn.Linear(1024, 1024).cuda(), torch.ones(64, 1024, device="cuda")
            optimizer = torch.optim.Adam(model.parameters(), capturable=True)
            def step():
                model(batch).sum().backward()
                optimizer.step()
            with torch.cuda.stream(side := torch.cuda.Stream()):
                side.wait_stream(torch.cuda.default_stream())
                for _ in range(9):  # So that a block of steps ends inside the capture.
                    optimizer.zero_grad()
                    step()
            torch.cuda.current_stream().wait_stream(side)
            optimizer.zero_grad()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            graph.replay()
            KEPT.extend([graph, model, batch, optimizer])
        def test_replays(profiler):
            result = profiler(lambda: (mib(2, "cuda"), KEPT[0].replay()), steps=12)
            assert len(result.times_s) == 12
    """)
    result = check()
    result.assert_outcomes(passed=2)
    assert result.tests["test_captures"].peak == alone(suite, "test_captures")[0]
    budget = result.tests["test_replays"].by_kind["budget"]
    assert budget["verdict"] == "inconclusive" and "CUDA graph" in budget["message"]


def test_what_an_earlier_test_added_to_a_fixture_cannot_fail_this_one(suite, gpu, check):
    suite.write("""
        @pytest.fixture(scope="module")
        def shared(): return []
        def test_grows(shared): shared.append(mib(12, "cuda"))
        @pytest.mark.gpu_budget(mb=20)
        @pytest.mark.parametrize("own", [16, 24])
        def test_it(shared, own): mib(own, "cuda")
    """)
    assert [test.verdicts["budget"] for test in check().tests.values()] == ["inconclusive", "fail"]


@pytest.mark.parametrize("offset", [0, 5000])
def test_the_process_metric_adds_the_context(suite, virtual_gpu, check, offset):
    virtual_gpu(context_bytes=400 * 2**20, pid_offset=offset)
    suite.write("""
        @pytest.mark.gpu_budget(mb=450, metric="process")
        def test_it():
            mib(100, "cuda")
            torch.cuda.empty_cache()
            mib(40, "cuda")
    """)
    budget = check().tests["test_it"].by_kind["budget"]
    if offset:
        assert budget["verdict"] == "inconclusive" and "container" in budget["message"]
    else:
        assert budget["verdict"] == "fail" and "500.0 MiB > 450.0 MiB" in budget["message"]


def test_a_cached_model_counts_whole_whichever_test_built_it(suite, gpu, check):
    suite.write("""
        import functools
        @functools.cache
        def load():
            return nn.ModuleDict({"used": nn.Linear(8, 8), "other": nn.Linear(2048, 2048)}).cuda()
        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(turn): load()["used"].bias.sum()
    """)
    first, second = (test.peak for test in check().tests.values())
    assert first == second > 16


def test_cuda_graphs_and_pools_have_the_predicted_peaks_and_statistics(suite, virtual_gpu):
    virtual_gpu(capability=(9, 0), multiprocessors=132, kernel_us=0)
    suite.write("""
        pytestmark = pytest.mark.gpu_budget(gpu="H100", fake=True)
        def build():
            model = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 10)).cuda()
            return model, torch.ones(2048, 1024, device="cuda")
        def test_whole():
            model, x = build()
            optimizer = torch.optim.Adam(model.parameters(), capturable=True)
            for scope in (torch.cuda.Stream(), torch.cuda.graph(graph := torch.cuda.CUDAGraph())):
                optimizer.zero_grad()
                with scope:
                    model(x).sum().backward()
                    optimizer.step()
            with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
                mib(30, "cuda")
            torch.cuda.empty_cache()
            kept = mib(60, "cuda")
            graph.replay()
            with open("keys.txt", "a") as file:
                print(*torch.cuda.memory_stats(), file=file)
        def test_callables():
            model, x = build()
            torch.cuda.make_graphed_callables(model, (x,))(x.clone()).sum().backward()
    """)
    tests = suite.check(fresh=True, CUDA_VISIBLE_DEVICES="").tests
    assert len(tests) == 2
    for name, test in tests.items():
        assert memory(test)["source"] == "predicted"
        ours = [memory(test)[f"peak_{kind}_bytes"] / 2**20 for kind in ("allocated", "reserved")]
        # What `make_graphed_callables` can release depends on how soon the backward thread lets go.
        count = 2 if name == "test_whole" else 1
        assert ours[:count] == pytest.approx(alone(suite, name)[:count], abs=0.002)
    predicted, real = (suite.path / "keys.txt").read_text().splitlines()
    assert predicted.split() == [key for key in real.split() if "by_private_pools" not in key]
