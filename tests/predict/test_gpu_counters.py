"""What only hurts on a GPU, counted with its line, and advice against the change really made."""

import pytest
from pytest import approx

#: A statement, and what it adds to a step. `x` is 1 KiB on the device, and `host` its twin.
#: `large` is 1 MiB on the host, as is the batch of a `loader`, which may pin it.
STATEMENTS = {
    "x.sum()": {},
    "x.sum().item()": {"gpu_syncs": 1},
    "x.tolist()": {"gpu_syncs": 1, "bus_bytes": 1024},
    "x.cpu()": {"gpu_syncs": 1, "bus_bytes": 1024},
    "host.cuda()": {"gpu_syncs": 1, "bus_bytes": 1024},
    "host.cuda(non_blocking=True)": {"bus_bytes": 1024},
    "large.cuda(non_blocking=True)": {"gpu_syncs": 1, "bus_bytes": 2**20},
    "large.pin_memory().cuda(non_blocking=True)": {"bus_bytes": 2**20},
    "torch.ones(2**18, pin_memory=True)[:2**17].cuda(non_blocking=True)": {"bus_bytes": 2**19},
    "next(iter(loader(True)))[0].cuda(non_blocking=True)": {"bus_bytes": 2**20},
    "next(iter(loader(False)))[0].cuda(non_blocking=True)": {"gpu_syncs": 1, "bus_bytes": 2**20},
    "mib(1, 'cuda').to('cpu', non_blocking=True)": {"bus_bytes": 2**20},
    "large.copy_(torch.ones(2**18, device='cuda'), True)": {"gpu_syncs": 1, "bus_bytes": 2**20},
    "nn.utils.clip_grad_norm_(weight, 1)": {},
    "torch.tensor([x[0], x[1]], pin_memory=True)": {"gpu_syncs": 2, "bus_bytes": 8},
    "x.nonzero()": {"gpu_syncs": 1},
    "x[x > 0]": {"gpu_syncs": 1},
    "x.masked_fill(x > 0, 1)": {},
    "1 if x[0] else 2": {"gpu_syncs": 1},
    "torch.cuda.synchronize()": {"gpu_syncs": 1},
    "host.sum().item(), host.tolist()": {},
    "copy.deepcopy(x)": {},
    "x.view(16, 16) @ x.view(16, 16)": {"plain_flops": 2 * 16**3},
    "x.half().view(16, 16) @ x.half().view(16, 16)": {},
    "torch.conv2d(image, image, padding=1)": {"transposes": 3},
    "torch.conv2d(last, last, padding=1)": {},
    "mib(40, 'cuda').shape, torch.cuda.empty_cache()": {"cache_flushes": 1, "segments": 1},
}


def counters(measurement):
    by_line = measurement["work"]["by_line"] if measurement["work"] else {}
    return {name: each for name, each in by_line.items() if each["count"]["median"]}


@pytest.mark.parametrize("fake", [False, True])
def test_each_is_counted_at_its_line(predicting, fake):
    needs_values = ("nonzero", "x[x", "if x", "[x[0]")
    statements = [s for s in STATEMENTS if not (fake and any(n in s for n in needs_values))]
    body = "".join(
        f"            profiler(lambda: [({s}), None][1], name={s!r})\n" for s in statements
    )
    predicting.write(f"""
        import copy
        @pytest.mark.gpu_budget(fake={fake}, rerun=False)
        def test_it(profiler):
            x, host = torch.ones(256, device="cuda"), torch.ones(256)
            weight = nn.Parameter(x.clone())
            weight.grad = x.clone()
            large = torch.ones(2**18)
            data = torch.utils.data.TensorDataset(large[None])
            loader = lambda pins: torch.utils.data.DataLoader(data, pin_memory=pins)
            image = torch.ones(8, 8, 3, 3, device="cuda").half()
            last = image.contiguous(memory_format=torch.channels_last)
{body}""")
    result = predicting.check()
    result.assert_outcomes(passed=1)
    found = {m["name"]: counters(m) for m in result.tests["test_it"].measurements}
    medians = {s: {n: each["count"]["median"] for n, each in found[s].items()} for s in statements}
    assert medians == {statement: STATEMENTS[statement] for statement in statements}
    for statement in statements:
        assert all(statement in each["lines"][0]["source"] for each in found[statement].values())


@pytest.mark.parametrize("fake", [False, True])
def test_printing_a_result_waits_for_it_once(predicting, fake):
    predicting.write(f"""
        @pytest.mark.gpu_budget(fake={fake})
        @pytest.mark.parametrize("show", [
            *("{{:.3f}}".format, lambda x: f"{{x[None]}}", repr),
            *(torch.Tensor.tolist, torch.Tensor.item, float),
        ])
        def test_it(profiler, show):
            model, x = nn.Linear(2048, 2048).cuda(), torch.ones(2048, 2048, device="cuda")[:1]
            profiler(lambda: [show(model(x).sum()), None][1], steps=2)
    """)
    tests = predicting.check().tests.values()
    waits = [counters(test.measurements[0])["gpu_syncs"]["count"]["median"] for test in tests]
    assert waits == [1] * 6


def test_the_sync_of_a_masks_gradient_is_at_its_forward_line(predicting):
    predicting.write("""
        def test_it(profiler):
            x = torch.ones(8, device="cuda", requires_grad=True)
            def step():
                chosen = x[x > 0]
                chosen.sum().backward()
            profiler(step, steps=2)
    """)
    lines = counters(predicting.check().tests["test_it"].measurements[0])["gpu_syncs"]["lines"]
    assert [(each["source"], each["amount"]) for each in lines] == [("chosen = x[x > 0]", 2)]


def test_the_loss_that_the_plugin_reads_is_no_sync_of_the_test(predicting):
    predicting.write("""
        def test_it(profiler):
            x = torch.ones(4, device="cuda")
            assert profiler(x.sum, steps=3).losses[-1] == 4
    """)
    result = predicting.check()
    result.assert_outcomes(passed=1)
    assert counters(result.tests["test_it"].measurements[0]) == {}


@pytest.mark.parametrize(
    "change", ["loss.tolist()", "torch.cuda.empty_cache()", "model.weight.cpu()"]
)
def test_a_new_one_fails_the_marker_alone_and_is_named_first(predicting, change):
    predicting.write(f"""
        @pytest.mark.gpu_budget
        def test_it():
            model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))).cuda()
            model.weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), 0.0)
            for _ in range(4):
                loss = model(torch.ones(4, 64, device="cuda")).sum()
                loss.backward()
                optimizer.step()
                if knob("CHANGED", 0):
                    {change}
    """)
    predicting.update()
    check = predicting.check(CHANGED=1).tests["test_it"].by_kind["work"]
    assert check["verdict"] == "fail"
    assert change in check["message"].splitlines()[1]


def test_graph_breaks_are_counted_at_their_line(predicting):
    predicting.write("""
        def work(x):
            x = x + 1
            if knob("BREAK", 0):
                torch._dynamo.graph_break()
            return x * 2

        def test_it(profiler):
            torch.compiler.reset()
            x = torch.ones(8, device="cuda")
            profiler(lambda step=torch.compile(work, backend="eager"): step(x), steps=3)
    """)
    predicting.update()
    check = predicting.check(BREAK=1).tests["test_it"].by_kind["work"]
    assert check["verdict"] == "fail"
    assert "graph breaks 0 → 1 a step, test_it.py:" in check["message"]


def test_a_deep_copy_is_blamed_on_its_line(predicting):
    predicting.write("""
        import copy
        @pytest.mark.gpu_budget
        def test_it():
            model = nn.Linear(1024, 1024).cuda()
            if knob("CHANGED", 0):
                best = copy.deepcopy(model)
    """)
    predicting.update()
    check = predicting.check(CHANGED=1).tests["test_it"].by_kind["memory"]
    assert check["verdict"] == "fail"
    assert "best = copy.deepcopy(model)" in check["message"]


ADVISED = """
    from torch.nn import functional as F
    TAKEN = os.environ["TAKEN"]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(64, 256, 3, 1, 1), nn.Conv2d(256, 512, 3, 2, 1))
            self.qkv, self.out = nn.Linear(512, 1536), nn.Linear(512, 16384)

        def forward(self, images):
            x = self.qkv(torch.ones(64, 1024, 512, device="cuda"))
            q, k, v = x.unflatten(2, (24, 64)).transpose(1, 2).chunk(3, 1)
            if TAKEN == "fused_attention":
                x = F.scaled_dot_product_attention(q, k, v)
            else:
                x = (q @ k.mT / 8).softmax(-1) @ v
            return self.out(x.transpose(1, 2).flatten(2).mean(1)).sum() + self.stem(images).sum()

    @pytest.mark.gpu_budget(fake=True)
    def test_it(profiler, request):
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("high" if TAKEN == "tf32" else "highest")
        layout = torch.channels_last if TAKEN == "channels_last" else torch.contiguous_format
        model = Net().to("cuda", memory_format=layout)
        batch = torch.empty(64, 64, 64, 64, device="cuda", memory_format=layout)
        optimizer = torch.optim.AdamW(model.parameters(), fused=TAKEN == "fused_optimizer" or None)
        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=TAKEN == "autocast"):
                loss = model(batch).sum()
            loss.backward()
            optimizer.step()
        profiler(step, steps=2)
"""


@pytest.mark.parametrize(
    "advice", ["tf32", "autocast", "fused_attention", "fused_optimizer", "channels_last"]
)
def test_the_gain_of_advice_is_what_taking_it_saves(predicting, advice):
    predicting.write(ADVISED)
    before, after = (
        predicting.check(TAKEN=taken).tests["test_it"].measurements[0]["gpu_time"]
        for taken in ("", advice)
    )
    saved_s = before["busy_s"][1] - after["busy_s"][1]
    assert before["gains"][advice]["busy_s"] == approx(saved_s, rel=0.25)
    assert advice not in after["gains"]


def test_a_recompile_is_blamed_on_the_call(predicting):
    predicting.write("""
        def test_it(profiler):
            torch.compiler.reset()
            scale, x = torch.compile(lambda x, name: x * len(name), backend="eager"), torch.ones(8)
            for n in profiler.steps(range(6)):
                scale(x.cuda(), "a" * (n if knob("CHANGED", 0) else 1))
    """)
    predicting.update()
    check = predicting.check(CHANGED=1).tests["test_it"].by_kind["work"]
    assert check["verdict"] == "fail"
    assert "scale(x.cuda()," in check["message"].splitlines()[1]


def test_fragmentation_fails_by_default_and_an_order_without_it_does_not(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            sizes = os.getenv("SIZES", "90 80 70 60 50 40").split()
            for size in profiler.steps(sizes):
                mib(int(size), "cuda").add_(1)
    """)
    predicting.update()
    predicting.check(SIZES="90 40 80 50 70 60").assert_outcomes(passed=1)
    result = predicting.check(SIZES="40 50 60 70 80 90")
    assert result.tests["test_it"].peak == 90
    (check,) = (c for c in result.tests["test_it"].checks if c["verdict"] == "fail")
    assert (check["kind"], check["value"] / 2**20) == ("memory", 390)
    assert "torch.zeros" in check["message"]


@pytest.mark.parametrize(("lengths", "searches"), [([64] * 4, 0), ([64, 65, 66, 67], 2)])
def test_cudnns_benchmark_searches_for_each_new_shape(predicting, lengths, searches):
    predicting.write(f"""
        def test_it(profiler, monkeypatch):
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
            model = nn.Conv1d(8, 8, 3).cuda()
            for length in profiler.steps({lengths}):
                model(torch.ones(4, 8, length, device="cuda")).sum().backward()
    """)
    (measurement,) = predicting.check().tests["test_it"].measurements
    waits = counters(measurement).get("gpu_syncs", {"count": {"median": 0}})
    assert waits["count"]["median"] == searches
    assert ("autotuning" in measurement["gpu_time"]["reasons"]) == bool(searches)


def test_the_derivative_of_a_view_is_at_the_views_line(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            x = torch.ones(64, 32, 4096, device="cuda", requires_grad=True)
            def step():
                parts = [x[:, n] for n in range(32)]
                torch.stack(parts).sum().backward()
            profiler(step, steps=2)
    """)
    lines = predicting.check().tests["test_it"].measurements[0]["gpu_time"]["lines"]
    assert max(lines, key=lambda each: each["cost"])["source"].startswith("parts = ")


def test_a_gradient_is_slow_where_many_indices_name_few_rows(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        @pytest.mark.parametrize("rows", [2, 2**16])
        def test_it(profiler, rows):
            table = torch.ones(rows, 16, device="cuda", requires_grad=True)
            chosen = torch.zeros(2**16, dtype=torch.long, device="cuda")
            profiler(lambda: table[chosen].sum().backward(), steps=2)
    """)
    few, many = (test.measurements[0]["gpu_step_ms"] for test in predicting.check().tests.values())
    assert few > 5 * many


def test_an_empty_batch_without_cudnn_takes_no_time(predicting):
    predicting.write("""
        def test_it(profiler, monkeypatch):
            monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
            model, batch = nn.Conv2d(8, 8, 3).cuda(), torch.ones(0, 8, 8, 8, device="cuda")
            profiler(lambda: model(batch).sum().backward(), steps=2)
    """)
    (measurement,) = predicting.check().tests["test_it"].measurements
    assert measurement["gpu_time"]["busy_s"][1] < 1e-4


def test_the_lengths_of_a_ctc_loss_are_read_back_from_the_card(predicting):
    """Torch's CUDA code warns of two more syncs then."""
    predicting.write("""
        @pytest.mark.parametrize("where", ["cpu", "cuda"])
        def test_it(profiler, where):
            scores = torch.zeros(8, 1, 4, device="cuda", requires_grad=True)
            text = torch.ones(1, 2, dtype=torch.long, device="cuda")
            lengths = [torch.tensor([n], device=where) for n in (8, 2)]
            profiler(lambda: nn.functional.ctc_loss(scores, text, *lengths).backward(), steps=2)
    """)
    on_the_host, on_the_card = (
        counters(test.measurements[0])["gpu_syncs"]["count"]["median"]
        for test in predicting.check().tests.values()
    )
    assert on_the_card == on_the_host + 2


def test_a_copy_on_a_stream_of_its_own_is_hidden_until_it_is_needed(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(fake=True)
        @pytest.mark.parametrize("way", ["no copy", "in line", "ahead", "needed at once"])
        def test_it(profiler, way):
            host, weight = torch.empty(8192, 4096, pin_memory=True), torch.ones(4096, 4096).cuda()
            stream = torch.cuda.default_stream() if way == "in line" else torch.cuda.Stream()
            batch = following = host.cuda()
            for _ in profiler.steps(range(3)):
                batch = following
                with torch.cuda.stream(stream):
                    following = batch if way == "no copy" else host.cuda(non_blocking=True)
                (following if way == "needed at once" else batch) @ weight
    """)
    tests = predicting.check().tests.values()
    alone, in_line, ahead, at_once = (test.measurements[0]["gpu_step_ms"] for test in tests)
    assert in_line > 1.2 * alone
    assert (ahead, at_once) == approx((alone, in_line), rel=0.01)


@pytest.mark.parametrize("name", ["cumsum", "softmax"])
def test_a_long_outer_axis_is_walked_by_few_threads(predicting, name):
    predicting.write(f"""
        @pytest.mark.gpu_budget(fake=True)
        @pytest.mark.parametrize("dim", [0, 1])
        def test_it(profiler, dim):
            x = torch.ones((2**16, 128)[:: 1 - 2 * dim], device="cuda")
            profiler(lambda: [x.{name}(dim), None][1], steps=2)
    """)
    outer, inner = (t.measurements[0]["gpu_step_ms"] for t in predicting.check().tests.values())
    assert outer > 10 * inner


def test_a_barrier_waits_for_the_card(predicting):
    predicting.write("""
        def train(profiler):
            x = torch.ones(8, device=profiler.device)
            return lambda: [x + 1, torch.distributed.barrier()][1]

        @pytest.mark.gpu_budget(fake=True)
        def test_it(profiler):
            profiler.spawn(train, world_size=4)
    """)
    waits = counters(predicting.check().tests["test_it"].measurements[0])["gpu_syncs"]
    assert [("barrier()" in each["source"], each["amount"]) for each in waits["lines"]] == [
        (True, 1)
    ]


def test_a_factorisation_is_slower_than_the_iteration_that_it_replaces(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(growth=None)
        def test_it(profiler):
            weight = torch.randn(512, 512, device="cuda")
            def step():
                if knob("EXACT", 0):
                    return torch.linalg.matrix_norm(weight, 2)
                return (weight @ nn.functional.normalize(weight[0] @ weight, dim=0)).norm()
            profiler(step, steps=2)
    """)
    predicting.update()
    test = predicting.check(EXACT=1).tests["test_it"]
    assert (test.verdicts["gpu_time"], test.verdicts["work"]) == ("fail", "fail")
    assert "may differ: aten::_linalg_svd" in test.by_kind["gpu_time"]["message"]


def test_a_norm_is_derived_although_it_is_named_as_the_solvers_are(predicting):
    predicting.write("""
        def test_it(profiler):
            profiler(torch.ones(64, device="cuda").norm, steps=2)
    """)
    time = predicting.check().tests["test_it"].measurements[0]["gpu_time"]
    assert (list(time["kernels"]), time["not_derived"]) == (["aten::linalg_vector_norm"], [])


def test_launch_blocking_that_is_left_on_fails_its_own_test_and_is_named(predicting, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    predicting.write("""
        @pytest.mark.gpu_budget(rerun=False)
        @pytest.mark.parametrize("debugs", [True, False])
        def test_it(profiler, debugs):
            if debugs and knob("CHANGED", 0):
                os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
            x = torch.ones(8, device="cuda")
            profiler(lambda: [x + n for n in range(20)] and None, steps=2)
    """)
    predicting.update()
    tests = predicting.check("-p", "no:randomly", CHANGED=1).tests
    assert [tests[f"test_it[{each}]"].outcome for each in (True, False)] == ["failed", "passed"]
    assert "CUDA_LAUNCH_BLOCKING: off → on" in tests["test_it[True]"].by_kind["gpu_time"]["message"]
