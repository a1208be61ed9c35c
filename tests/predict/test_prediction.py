"""Prediction through pytest: what is on the device, what the outputs say, and what would fit."""

import json

import pytest

WORKSPACES = 2 * 8_519_680 / 2**20

TRAINING = """
    @pytest.mark.gpu_budget(mb=knob("MB", 100))
    def test_it(profiler):
        model = nn.Linear(1024, 1024).to(profiler.device)
        batch = torch.ones(int(knob("BATCH", 512)), 1024).to(profiler.device)
        profiler(lambda: model(batch).sum().backward(), steps=2)
"""


def memory(test):
    return test.measurements[0]["memory"]


def test_it_is_the_default_and_every_output_says_so(predicting):
    predicting.write(TRAINING)
    result = predicting.check("--gpu-budget-report=r.md", "--junitxml=junit.xml", MB=20)
    result.assert_outcomes(failed=1)
    figures = memory(result.tests["test_it"])
    assert (figures["source"], figures["prediction"]["fits"]) == ("predicted", True)
    assert figures["peak_process_bytes"] > figures["peak_reserved_bytes"]
    result.stdout.fnmatch_lines(["GPU budget exceeded: * > 20.0 MiB *, predicted for A100-40GB"])
    for name in ("r.md", "junit.xml"):
        assert "predicted for A100" in (predicting.path / name).read_text()
    assert "CPU tensor bytes" not in result.text


def test_baselines_of_other_cards_and_of_the_cpu_are_not_compared(predicting):
    predicting.write(TRAINING)
    assert "predicted for A100" in predicting.update().text
    assert list(predicting.baselines("memory/*/*")) == ["memory/predicted-a100-40gb/test_it.json"]
    assert predicting.check().tests["test_it"].verdicts["memory"] == "pass"
    assert predicting.check(BATCH=2048).tests["test_it"].verdicts["memory"] == "fail"
    for other in ("H100", "none"):
        check = predicting.check(f"--gpu-budget-gpu={other}").tests["test_it"].by_kind["memory"]
        assert check["verdict"] == "no-baseline"
        assert "predicted-a100-40gb are not comparable" in check["message"]


def test_the_marker_beats_the_option_which_beats_the_ini_file(predicting):
    own = "gpubudget_cards = Tiny: memory=500 MiB, capability=8.6"
    predicting.ini("gpubudget_gpu = t4", own)
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(mb=1000)
        def test_plain(gpubudget_device): mib(200, gpubudget_device)
        @pytest.mark.gpu_budget(gpu="h100")
        def test_marked(gpubudget_device): mib(200, gpubudget_device)
    """)

    def chosen(result):
        predictions = [memory(test)["prediction"] for test in result.tests.values()]
        return [(prediction["gpu"], prediction["fits"]) for prediction in predictions]

    assert chosen(predicting.check()) == [("T4", True), ("H100", True)]
    result = predicting.check("--gpu-budget-gpu=tiny")
    assert chosen(result) == [("Tiny", False), ("H100", True)]
    assert "does not fit the Tiny: predicted to need 600.0 MiB of 500.0 MiB" in result.text


PLACES = {
    "mib(64); mib(2, device)": 2,
    "data = mib(64); data[: 2**21].to(device)": 2,
    "x = mib(2).to(device); y = x.to(device); z = y.to(device=device)": 2,
    "x = mib(2, device); kept = [x.cpu() for _ in range(5)]": 2,
    "x = mib(2, device); kept = [x.to('cpu') for _ in range(5)]": 2,
    "x = mib(2, device); y = mib(4, x.device); z = x.new_zeros(2**21)": 8,
    "x = mib(2, device); y = torch.zeros_like(x); z = mib(4).to(x)": 8,
    "x = torch.as_tensor(mib(2).numpy(), device=device); y = torch.from_numpy(mib(8).numpy())": 2,
    "with device: torch.zeros(2**19)": 2,
    "m = nn.Linear(1024, 512, bias=False).to(device); twin = copy.deepcopy(m)": 4,
    "nn.Linear(1024, 512, bias=False, device=device); nn.Linear(4096, 4096)": 2,
    "m = nn.Linear(1024, 512, bias=False).to(device); m.cpu(); mib(2, device)": 2,
    "m = nn.Linear(1024, 512, bias=False).to(device); m.weight.cpu() * 2": 2,
    "m = nn.Linear(1024, 512, bias=False).to(device); nn.Linear(512, 512)(torch.ones(512))": 2,
    "torch.save(mib(2), 'x.pt'); x = torch.load('x.pt', map_location=device)": 2,
    "torch.save(mib(8), 'x.pt'); y = mib(2, device); x = torch.load('x.pt', 'cpu')": 2,
    "with ThreadPoolExecutor() as pool: pool.submit(mib, 2, device).result()": 2,
}


def test_only_what_is_put_on_the_device_counts(predicting):
    tests = (
        f"def test_{n}(profiler):\n    device = profiler.device\n    {code}\n"
        for n, code in enumerate(PLACES)
    )
    imports = "import copy\nfrom concurrent.futures import ThreadPoolExecutor\n"
    predicting.write(imports + "".join(tests))
    peaks = [test.peak for test in predicting.check().tests.values()]
    assert dict(zip(PLACES, peaks, strict=True)) == PLACES


def test_the_device_is_a_gpu(predicting):
    predicting.write("""
        def test_it(profiler, gpubudget_device):
            device = profiler.device
            assert device == torch.device("cuda:0") == mib(1).to(device).device == gpubudget_device
            assert type(device) is torch.device and torch.cuda.is_available()
            model = nn.Linear(2, 2)
            before = model.weight
            assert model.to(device).weight is before and before.is_leaf
            assert mib(1, device).numpy().sum() == 0

        @pytest.mark.gpu_budget(gpu=None)
        def test_without_a_card(profiler):
            assert profiler.device == torch.device("cpu") and not torch.cuda.is_available()
    """)
    predicting.check().assert_outcomes(passed=2)
    predicting.gpu = "none"
    predicting.write("""
        assert not torch.cuda.is_available()
        @pytest.mark.gpu_budget(gpu="T4")
        def test_it(gpubudget_device): mib(2, gpubudget_device), mib(2, "cuda"), mib(8)
        @pytest.mark.gpu_budget(gpu="T4")
        def test_late(request): mib(2, request.getfixturevalue("profiler").device)
    """)
    assert [test.peak for test in predicting.check().tests.values()] == [4, 2]


def test_what_ran_on_the_host_before_the_gpu_was_used_does_not_count(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(mb=100)
        def train(device, width):
            model = nn.Linear(width, width).to(device)
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(8, width).to(device)).sum().backward()
            optimizer.step()
            return model, optimizer

        def test_alone(): train("cuda", 256)
        def test_after_a_reference(): kept = train("cpu", 2048), train("cuda", 256)
        def test_before_it(): kept = train("cuda", 256), train("cpu", 2048)
        def test_only_the_target_is_moved():
            model, target = nn.Linear(1024, 1024), torch.ones(1024, device="cuda")
            for _ in range(2):
                (model(torch.ones(1024)) - target).sum().backward()
    """)
    *tests, mixed = predicting.check().tests.values()
    assert [(test.peak, test.warnings) for test in tests] == [(tests[0].peak, [])] * 3
    assert mixed.peak > 2 * 4 + WORKSPACES and len(mixed.warnings) == 2


def test_autocast_for_the_cpu_leaves_the_gpu_alone(predicting):
    predicting.write("""
        def test_it(profiler):
            x = torch.ones(2, 2, device=profiler.device)
            with torch.autocast("cpu"):
                assert (x @ x).dtype is torch.float32
            with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
                assert (x @ x).dtype is torch.float16
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_process_that_is_started_afresh_understands_the_device(predicting):
    predicting.write("""
        import multiprocessing
        def total(device): return mib(1).add(1).to(device).sum().item()
        def test_it(profiler):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(total, [profiler.device]) == 2**20
    """)
    predicting.check(fresh=True).assert_outcomes(passed=1)


def test_a_model_whose_trainer_chose_the_cpu_counts_and_its_dataset_does_not(predicting):
    predicting.write("""
        def fit(device):
            data = torch.utils.data.TensorDataset(torch.ones(int(knob("ROWS", 256)), 1024))
            model = nn.Linear(1024, 1024)
            model = model.to(device) if device else model
            optimizer = torch.optim.Adam(model.parameters())
            for (batch,), _ in zip(torch.utils.data.DataLoader(data, 128), range(2)):
                model(batch.to(device)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

        pytestmark = pytest.mark.gpu_budget(mb=100)
        def test_named(gpubudget_device): fit(gpubudget_device)
        def test_chosen(): fit(torch.device("cpu"))
        def test_never_moved(): fit(None)
    """)
    peaks = [test.peak for test in predicting.check().tests.values()]
    # The weight, its gradient, two moments and foreach's temporary.
    assert peaks == pytest.approx([5 * 4 + WORKSPACES] * 3, abs=0.6)
    assert [test.peak for test in predicting.check(ROWS=8192).tests.values()] == peaks


def test_a_model_that_was_never_moved_has_the_figures_of_one_that_was(predicting):
    predicting.write("""
        class Neighbours(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.unused_head = nn.Linear(3, 32), nn.Linear(1024, 1024)
            def forward(self, batch):
                x = batch["points"]
                return self.layer(x[torch.cdist(x, x).topk(8).indices])

        class Unrolled(nn.Linear):
            def forward(self, batch):
                outputs = torch.zeros(500, 2000, 3, device=batch["points"].device)
                outputs[0] = super().forward(batch["points"])
                return outputs

        class Dropping(nn.Linear):
            def forward(self, batch):
                return super().forward(nn.functional.dropout(batch["points"].expand(400, -1, -1)))

        MODELS = [Neighbours, lambda: Unrolled(3, 3), lambda: Dropping(3, 1)]

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("make", MODELS)
        @pytest.mark.parametrize("device", ["cuda", "cpu"])
        def test_it(make, device):
            model, batch = make().to(device), {"points": torch.rand(2000, 3).to(device)}
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(batch).sum().backward()
                optimizer.step()
                kept = torch.zeros(2**20, device=next(model.parameters()).device)
    """)
    tests = list(predicting.check().tests.values())
    figures = [(test.peak, test.measurements[0]["gpu_step_ms"]) for test in tests]
    assert figures[3:] == figures[:3]


def test_fixtures_count_by_where_they_put_things_in_any_order(predicting):
    predicting.write("""
        @pytest.fixture(scope="session")
        def shared(gpubudget_device): return mib(12).to(gpubudget_device), mib(64)
        @pytest.fixture
        def own(gpubudget_device): return mib(14, gpubudget_device)

        def test_unmarked(shared): pass
        def test_shared(profiler, shared): mib(10, profiler.device)
        def test_both(profiler, shared, own): mib(10, profiler.device)
        def test_neither(profiler): mib(10, profiler.device)
    """)
    assert [test.peak for test in predicting.check().tests.values()] == [22, 36, 10]
    assert predicting.check("-k", "both").tests["test_both"].peak == 36


def test_a_test_with_nothing_on_the_device_is_no_silent_pass(predicting):
    predicting.write("@pytest.mark.gpu_budget(mb=1)\ndef test_it(profiler): mib(8)")
    check = predicting.check().tests["test_it"].by_kind["budget"]
    assert check["verdict"] == "inconclusive" and "profiler.device" in check["message"]


def test_what_cannot_be_derived_is_named(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget(mb=100)
        @torch.library.custom_op("team::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor: return x * 2

        def test_linear(): nn.Linear(8, 8)(torch.ones(8))
        def test_convolution(): nn.Conv2d(3, 3, 3)(torch.ones(1, 3, 8, 8))
        def test_gru(): nn.GRU(8, 8)(torch.ones(2, 2, 8))
        def test_function(): torch.ones(2).cuda().isclose(torch.ones(2).cuda())
        def test_weights():
            x = torch.ones(2, 8).cuda()
            nn.MultiheadAttention(8, 2).cuda()(x, x, x)[1].sum().backward()
        def test_custom(gpubudget_device): twice(torch.ones(8, device=gpubudget_device))
    """)
    result = predicting.check()
    predictions = [memory(test)["prediction"] for test in result.tests.values()]
    assert [(each["not_derived"], bool(each["error_range"])) for each in predictions] == [
        ([], True),
        (["cuDNN convolution workspaces"], False),
        (["cuDNN RNNs"], False),
        (["torch.isclose"], False),
        (["a gradient for MultiheadAttention's weights"], False),
        (["team::twice"], False),
    ]
    assert "Not derived, so the real peak may differ: cuDNN convolution" in result.text


def test_the_users_allocator_settings_apply(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(mb=100, metric="reserved")
        def test_it(profiler):
            for size in (40, 60, 80):
                mib(size, profiler.device)
                if knob("EMPTY", 0):
                    torch.cuda.empty_cache()
    """)
    assert predicting.check(EMPTY=1).tests["test_it"].by_kind["budget"]["value"] == 80 * 2**20
    assert predicting.check().tests["test_it"].by_kind["budget"]["value"] == 180 * 2**20
    result = predicting.check(PYTORCH_ALLOC_CONF="expandable_segments:True")
    assert result.tests["test_it"].by_kind["budget"]["value"] == 80 * 2**20
    result = predicting.check(PYTORCH_ALLOC_CONF="backend:cudaMallocAsync")
    assert result.tests["test_it"].verdicts["budget"] == "inconclusive"
    result = predicting.check(PYTORCH_ALLOC_CONF="expandable:yes")
    assert result.ret == 1 and "PYTORCH_ALLOC_CONF: cannot read 'expandable:yes'" in result.text


def test_timed_steps_are_only_redirected_and_later_tests_not_at_all(predicting):
    predicting.write("""
        def state():
            weight = torch.ones(4, 4, requires_grad=True)
            with torch.autocast("cpu"):
                dtype = (weight @ weight).softmax(0).dtype
            modes = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
            return type(torch.dropout(weight, 0.5, True).grad_fn).__name__, dtype, modes

        PLAIN = ("MulBackward0", torch.bfloat16, 0)
        def test_measured(profiler):
            seen = []
            profiler(lambda: seen.append(state()), steps=30, warmup=0)
            assert seen[0] == ("NativeDropoutBackward0", torch.float32, 2)
            assert seen[-1] == (*PLAIN[:2], 1)
        def test_raises(profiler):
            profiler(lambda: state() + 1)
        def test_later():
            assert state() == PLAIN
    """)
    predicting.check().assert_outcomes(passed=2, failed=1)


def test_the_same_bytes_in_a_fresh_process_with_other_threads_and_vector_units(predicting):
    predicting.write("""
        def test_it(profiler):
            layers = nn.TransformerEncoderLayer(64, 4, 128), nn.Conv1d(16, 8, 3), nn.LSTM(62, 32)
            model = nn.Sequential(*layers).to(profiler.device)
            optimizer = torch.optim.AdamW(model.parameters())
            def step():
                model(torch.randn(48, 16, 64).to(profiler.device))[0].mean().backward()
                optimizer.step()
            profiler(step, steps=2, warmup=0)
    """)
    other = {"OMP_NUM_THREADS": 3, "ATEN_CPU_CAPABILITY": "default", "DNNL_MAX_CPU_ISA": "SSE41"}
    here, there = predicting.check(), predicting.check(fresh=True, **other)
    assert here.ret == there.ret == 0
    assert memory(here.tests["test_it"]) == memory(there.tests["test_it"])


def test_a_slowdown_is_caught_beside_prediction(predicting):
    predicting.ini()
    predicting.use_virtual_clock()
    predicting.write("""
        def test_it(profiler, spend):
            for _ in profiler.steps(range(20)):
                mib(1, profiler.device)
                spend(knob("MS", 10))
    """)
    predicting.update()
    assert predicting.check().tests["test_it"].verdicts["time"] == "pass"
    assert len(predicting.processes("ran")) == 3  # Predicted steps cannot clear it.
    assert predicting.check(MS=15).tests["test_it"].verdicts["time"] == "fail"


def test_steps_after_the_window_count_as_plain_ones(predicting):
    predicting.write("""
        def test_call(profiler): profiler(lambda: mib(1, profiler.device), steps=30)
        def test_loop(profiler): [mib(1, profiler.device) for _ in profiler.steps(range(30))]
    """)
    runs = [test.measurements[0]["run"] for test in predicting.check().tests.values()]
    assert [run["was_predicting"] for run in runs] == [False, True]


SEARCH = """
    def builder(device):
        def build(size):
            model = nn.Linear(4, 2**16).to(device)
            batch = torch.ones(size, 4, device=device)
            return lambda: model(batch).square().sum().backward()
        return build

    @pytest.mark.gpu_budget(mb=knob("MB", 60))
    def test_search(profiler):
        profiler.extra_info["size"] = profiler.largest_batch(builder(profiler.device))

    @pytest.mark.gpu_budget(mb=60)
    def test_size(profiler):
        profiler(builder(profiler.device)(int(knob("SIZE", 1))), steps=3, warmup=0)
"""


@pytest.mark.parametrize("card", ["A100", "none"])
def test_the_largest_batch_fits_and_the_next_does_not(predicting, card):
    predicting.gpu = card
    predicting.write(SEARCH)
    result = predicting.check("-k", "search")
    size = result.tests["test_search"].extra_info["size"]
    assert result.ret == 0 and f"largest batch: {size}" in result.text
    assert [predicting.check("-k", "size", SIZE=size + more).ret for more in (0, 1)] == [0, 1]


def test_a_search_without_room_or_without_measuring(predicting):
    predicting.write(SEARCH)
    search = predicting.check("-k", "search", MB=1).tests["test_search"]
    assert (search.extra_info["size"], search.verdicts["budget"]) == (0, "fail")
    predicting.run("-k", "search").assert_outcomes(skipped=1, deselected=1)
    predicting.update("-k", "search")
    assert all(not json.loads(text)["tests"] for text in predicting.baselines().values())
