"""The predicted GPU step through pytest: its figure, its gate and its causes."""

import json
import subprocess

import pytest
from pytest import approx

PRODUCTS = """
    @pytest.mark.gpu_budget(fake=True, step_ms=knob("STEP_MS", 0) or None)
    def test_it(profiler):
        size = int(knob("SIZE", 8192))
        a = torch.empty(size, size, device="cuda", dtype=getattr(torch, os.getenv("AS", "float")))
        def step():
            for _ in range(int(knob("TIMES", 4))):
                a @ a
        profiler(step, steps=3)
"""

MODEL = """
    @pytest.fixture(autouse=True)
    def precision():
        torch.set_float32_matmul_precision(os.getenv("PRECISION", "high"))
        yield
        torch.set_float32_matmul_precision("highest")

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.narrow, self.wide = nn.Linear(64, 512), nn.Linear(512, 1024)

        def forward(self, x):
            x = self.narrow(x).relu()
            return self.wide(x)

    @pytest.mark.gpu_budget(gpu="H100", gpu_slowdown=os.getenv("FLOOR", "10%") or None)
    def test_it():
        model, batch = Net().cuda(), torch.ones(512, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(4):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
"""


def step_ms(result):
    return result.tests["test_it"].measurements[0]["gpu_step_ms"]


def line_of(suite, text):
    lines = (suite.path / "test_it.py").read_text().splitlines()
    return f"test_it.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.mark.parametrize(
    ("card", "dtype", "sheet_tflops"),
    [
        ("A100", "float", 19.5),
        ("A100", "half", 312),
        ("H100", "bfloat16", 989),
        ("4090", "half", 165),
    ],
)
def test_large_products_come_near_the_data_sheet_and_never_beat_it(
    predicting, card, dtype, sheet_tflops
):
    predicting.write(PRODUCTS)
    tflops = 4 * 2 * 8192**3 / step_ms(predicting.check(f"--gpu-budget-gpu={card}", AS=dtype)) / 1e9
    assert 0.6 * sheet_tflops < tflops < sheet_tflops


def test_passes_go_by_the_bandwidth_and_copies_by_the_bus(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(gpu="A100-40GB", fake=True)
        def test_pass(profiler):
            x = torch.empty(2**28, device="cuda")
            assert 1.2 < 2 * x.nbytes / profiler(x.relu_).gpu_step_ms / 1e9 < 1.555
        def test_copy(profiler):
            x = torch.empty(2**28)
            assert 5 < x.nbytes / profiler(x.cuda).gpu_step_ms / 1e6 < 32
    """)
    predicting.check().assert_outcomes(passed=2)


def test_the_host_works_ahead_of_the_card_until_it_reads_a_value(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            a, small = torch.empty(4096, 4096, device="cuda"), torch.zeros(1, device="cuda")
            def timed(name, *parts):
                return profiler(lambda: [part() for part in parts], name=name).gpu_step_ms
            card = lambda: a @ a
            host = lambda: [small.add_(1) for _ in range(100)]
            alone = timed("card", card), timed("host", host)
            assert timed("both", card, host) == pytest.approx(max(alone), rel=0.05)
            waiting = timed("waiting", card, torch.cuda.synchronize, host)
            assert waiting == pytest.approx(sum(alone), rel=0.05)
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_lost_tf32_fails_though_the_host_hides_it_and_names_its_line(predicting):
    predicting.write(MODEL)
    recorded = step_ms(predicting.update())
    stored = predicting.baselines()
    same = predicting.check("--gpu-budget-strict")
    assert (step_ms(same), same.tests["test_it"].verdicts["gpu_time"]) == (recorded, "pass")
    same.stdout.fnmatch_lines(["*test_it * ~* (+0.0%) *", "~ is predicted for H100, not measured."])
    predicting.update()
    assert predicting.baselines() == stored

    lost = predicting.check(PRECISION="highest")
    check = lost.tests["test_it"].by_kind["gpu_time"]
    assert (check["verdict"], step_ms(lost)) == ("fail", approx(recorded, rel=0.1))
    cause = check["message"].splitlines()[3]
    assert line_of(predicting, "self.wide(x)") in cause
    assert "left the tensor cores" in cause
    assert "predicted for H100" in check["message"]
    for floor, verdict in (("1000%", "pass"), ("", None)):
        checks = predicting.check(PRECISION="highest", FLOOR=floor).tests["test_it"].verdicts
        assert checks.get("gpu_time") == verdict


def test_it_is_the_same_without_data(predicting):
    predicting.write(MODEL)
    with_data = step_ms(predicting.check())
    predicting.ini("gpubudget_fake = true")
    assert step_ms(predicting.check()) == with_data


def test_a_baseline_without_a_predicted_time_is_not_red(predicting):
    predicting.write(MODEL)
    predicting.update(FLOOR="")
    result = predicting.check("--gpu-budget-strict")
    result.assert_outcomes(passed=1)
    assert "GPU" in " ".join(result.tests["test_it"].not_checked)


def test_a_faster_step_is_told_and_other_speeds_are_not_compared(predicting):
    card = "gpubudget_cards = Own: memory=8 GiB, capability=6.1, bandwidth=300, fp32="
    predicting.write(PRODUCTS)
    predicting.ini("gpubudget_gpu = own", f"{card}10")
    before = step_ms(predicting.update())
    assert predicting.check(TIMES=2).tests["test_it"].verdicts["gpu_time"] == "improved"
    predicting.ini("gpubudget_gpu = own", f"{card}5")
    halved = predicting.check()
    halved.assert_outcomes(passed=1)
    assert step_ms(halved) == approx(2 * before, rel=0.01)


def test_a_card_without_speeds_has_no_time_and_the_summary_says_so(predicting):
    predicting.write(PRODUCTS)
    predicting.ini("gpubudget_gpu = own", "gpubudget_cards = Own: memory=8 GiB, capability=8.6")
    result = predicting.check()
    assert step_ms(result) is None
    result.stdout.fnmatch_lines(["No GPU step is predicted for Own*"])


def test_a_ceiling_fails_only_under_the_whole_range(predicting):
    predicting.write(PRODUCTS)
    predicted = step_ms(predicting.check())
    for share, outcome in ((0.5, "failed"), (0.9, "passed"), (2, "passed")):
        result = predicting.check(STEP_MS=share * predicted)
        assert result.tests["test_it"].outcome == outcome
        assert (line_of(predicting, "a @ a") in result.text) == (outcome == "failed")


def test_a_custom_kernel_is_named_and_leaves_the_range_open(predicting):
    predicting.write("""
        @torch.library.custom_op("timed::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        def test_it(profiler):
            x = torch.ones(64, device="cuda")
            assert profiler(lambda: twice(x)).gpu_time.most_s is None
    """)
    result = predicting.check()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["Not derived, so the real GPU step may differ: timed::twice*"])


def test_reports_show_it_and_compare_judges_it(predicting, gpubudget):
    predicting.write(PRODUCTS)
    for name, times in (("old", 4), ("new", 6)):
        reports = (f"--gpu-budget-report={name}.{kind}" for kind in ("json", "html", "md"))
        predicted = step_ms(
            predicting.check(*reports, "--gpu-budget-report=chrome:trace.json", TIMES=times)
        )
    status, text = gpubudget("compare", "old.json", "new.json")
    assert status == 1
    assert "+50.0%" in text
    assert line_of(predicting, "a @ a") in text
    for kind in ("html", "md"):
        assert f"{predicted:.1f} ms" in (predicting.path / f"new.{kind}").read_text()
    events = json.loads((predicting.path / "trace.json").read_text())["traceEvents"]
    on_the_card = sum(
        event["dur"] for event in events if "aten::mm" in event["name"] and event["dur"] > 1e3
    )
    assert on_the_card / 1e3 == approx(predicted, rel=0.01)


def test_a_revision_and_the_history_judge_it(predicting, gpubudget):
    def git(*args):
        identity = ("-c", "user.name=t", "-c", "user.email=t@example.com")
        subprocess.run(["git", *identity, *args], check=True)

    def commit(times):
        predicting.write(PRODUCTS.replace('"TIMES", 4', f'"TIMES", {times}'))
        predicting.update()
        git("add", "test_it.py", "tox.ini", "baselines")
        git("commit", "--no-gpg-sign", "-qm", f"Multiply {times} times")

    git("init", "-q", "-b", "main")
    commit(4)
    commit(6)
    status, text = gpubudget("history")
    assert status == 0
    assert "stepped by +50.0%" in text.partition("test_it, gpu")[2]
    test = predicting.run("--gpu-budget-against=main~1").tests["test_it"]
    check = test.by_kind["gpu_time"]
    assert (check["verdict"], check["change"]) == ("fail", approx(0.5, rel=0.01))
    assert check["line"] == line_of(predicting, "a @ a")


def test_a_layer_that_slows_in_every_block_is_named_once(predicting):
    predicting.write("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.LayerNorm(1024)
                self.up = nn.Linear(1024, int(knob("WIDTH", 1024)))

            def forward(self, x):
                return x + self.up(self.norm(x))[:, :1024]

        @pytest.mark.gpu_budget(fake=True, growth=None, work=None)
        def test_it(profiler):
            model = nn.Sequential(*[Block() for _ in range(24)]).cuda()
            profiler(model, torch.empty(8192, 1024, device="cuda"), steps=2)
    """)
    predicting.update()
    slower = predicting.check(WIDTH=2048)
    assert slower.tests["test_it"].verdicts["gpu_time"] == "fail"
    slower.stdout.re_match_lines([r" +layer +\+[\d.]+ ms +Sequential\.\*\.up$"])


def test_calls_that_differ_only_in_an_option_have_times_of_their_own(predicting):
    predicting.write("""
        CALLS = {
            "dtype": (lambda x: x.half(), lambda x: x.double()),
            "layout": (lambda x: x.t().clone(), lambda x: x.t().contiguous()),
            "axis": (lambda x: x.sum(1), lambda x: x.sum(0)),
            "norm": (lambda x: x.norm(dim=1), lambda x: x.norm(dim=0)),
            "made": (lambda x: torch.zeros_like(x, dtype=torch.half), torch.zeros_like),
        }

        @pytest.mark.gpu_budget(gpu="H100", fake=True)
        @pytest.mark.parametrize("option", CALLS)
        def test_it(profiler, option):
            x = torch.empty(8192, 8192, device="cuda")
            quick, slow = (profiler(lambda: call(x), steps=2).gpu_step_ms for call in CALLS[option])
            assert quick < slow
    """)
    predicting.check().assert_outcomes(passed=5)


@pytest.mark.parametrize(
    ("switch", "call"),
    [
        ("setattr(torch.backends.cudnn, 'enabled', not slow)", "torch.conv2d(image, weight)"),
        ("torch.use_deterministic_algorithms(slow)", "rows.scatter_add_(0, index, rows.clone())"),
        ("None", "rows.half() @ rows.half().new_empty(1024, 4096 + slow)"),
    ],
)
def test_a_setting_or_an_odd_size_that_takes_a_slower_kernel_costs_time(predicting, switch, call):
    predicting.write(f"""
        @pytest.mark.gpu_budget(gpu="A100", fake=True)
        def test_it(profiler):
            image, weight = (torch.ones(64, 64, n, n, device="cuda") for n in (56, 3))
            rows = torch.ones(4096, 1024, device="cuda")
            index, times = rows.long(), []
            for slow in (True, False):
                {switch}
                times.append(profiler(lambda: {call}, steps=2).gpu_time.busy_s.median)
            assert times[0] > 1.5 * times[1]
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_kernel_with_few_threads_takes_longer_for_as_many_elements(predicting):
    """torch launches each of these with one to four blocks for the first shape."""
    predicting.write("""
        F, ROWS = nn.functional, ((2, 2**22), (2**13, 2**10))
        IMAGES = (2**9, 2**8, 8, 8), (1, 2, 2**11, 2**11)
        CALLS = {
            "softmax": (lambda x: x.softmax(1), ROWS),
            "cumsum": (lambda x: x.cumsum(1), ROWS),
            "kthvalue": (lambda x: x.kthvalue(2), ROWS),
            "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:]), ROWS),
            "group_norm": (lambda x: F.group_norm(x[:, None], 1), ROWS),
            "nll_loss": (lambda x: F.nll_loss(x, x[:, 0].long()), ((2**21, 4), ROWS[1])),
            "bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGES),
        }

        @pytest.mark.gpu_budget(gpu="H100", fake=True)
        @pytest.mark.parametrize("name", CALLS)
        def test_it(profiler, name):
            call, shapes = CALLS[name]
            few, many = (
                profiler(lambda: [call(x), None][1], steps=2).gpu_time.busy_s.median
                for x in (torch.empty(shape, device="cuda") for shape in shapes)
            )
            assert few > 10 * many
    """)
    predicting.check().assert_outcomes(passed=7)


def test_a_sparse_update_costs_its_rows_and_is_never_taken_for_a_dense_one(predicting):
    predicting.write("""
        def busy_s(profiler, sparse):
            table = nn.Embedding(200_000, 64, sparse=sparse).cuda()
            optimizer, rows = torch.optim.SGD(table.parameters(), 0.1), torch.arange(64).cuda()
            def step():
                optimizer.zero_grad()
                table(rows).sum().backward()
                optimizer.step()
            return profiler(step, steps=2).gpu_time.busy_s.median

        def test_with_data(profiler):
            assert busy_s(profiler, True) < busy_s(profiler, False) / 4

        @pytest.mark.gpu_budget(fake=True)
        def test_without(profiler):
            busy_s(profiler, True)
    """)
    tests = predicting.check().tests
    assert tests["test_with_data"].outcome == "passed"
    assert "a sparse or packed tensor" in tests["test_without"].reason


@pytest.mark.parametrize(
    ("change", "why"), [("ODD", "no multiple of 8"), ("PAGEABLE", "memory that is not pinned")]
)
def test_an_odd_vocabulary_and_a_lost_pin_are_named(predicting, change, why):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            head = nn.Linear(768, 8192 + int(knob("ODD", 0)), device="cuda", dtype=torch.half)
            batch = torch.empty(4096, 768, dtype=torch.half, pin_memory=not knob("PAGEABLE", 0))
            profiler(lambda: head(batch.cuda(non_blocking=True)), steps=2)
    """)
    predicting.update()
    check = predicting.check(**{change: 1}).tests["test_it"].by_kind["gpu_time"]
    assert check["verdict"] == "fail" and why in check["message"]
