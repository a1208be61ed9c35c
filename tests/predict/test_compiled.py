"""Code under torch.compile, and operators that take functions."""

import shutil

import pytest

from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

pytestmark = [
    pytest.mark.skipif(not COMPILES_UNDER_MODE, reason="this torch is too old for that"),
    pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler"),
]

H100 = "--gpu-budget-gpu=H100"
ATTENTION = """
    BY_HAND, SHARE = knob("BY_HAND", 0), knob("SHARE", 0.0)

    def attend(x):
        if BY_HAND:
            return (x @ x.mT).sigmoid() @ x
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=SHARE)

    def model(x):
        hidden = attend(x)
        return nn.functional.dropout(hidden, 0.25)

    @pytest.fixture(scope="module")
    def step():
        torch.compiler.reset()
        x = torch.randn(8, 4, 512, 32, device="cuda", requires_grad=True)
        compiled = torch.compile(model)
        step = lambda: compiled(x).sum().backward()
        step()
        assert compiled(x).is_cuda
        assert not torch.compile(torch.neg)(torch.ones(2)).is_cuda
        return step

    @pytest.mark.gpu_budget(rerun=False)
    def test_it(step):
        step()
"""


def test_a_graph_has_cudas_attention_and_dropout_and_names_its_lines(predicting):
    predicting.write(ATTENTION)
    recorded = predicting.update(H100).tests["test_it"]
    assert recorded.measurements[0]["gpu_time"]["kernels"].keys() >= {
        "fused by torch.compile",
        "aten::_scaled_dot_product_efficient_attention_backward",
    }
    dropping = predicting.check(H100, SHARE=0.1).tests["test_it"]
    # torch 2.14.1 took as much on the virtual GPU. The scores alone would be 32 MiB.
    assert (dropping.outcome, dropping.peak) == ("passed", pytest.approx(18.13, abs=0.01))

    for moved in ("", "\n\n\n"):  # The second time, Inductor has the same graphs in its cache.
        predicting.write(moved + ATTENTION)
        by_hand = predicting.check(H100, BY_HAND=1).tests["test_it"]
        assert by_hand.verdicts["memory"] == "fail"
        largest = by_hand.by_kind["memory"]["message"].partition("Largest growth\n")[2]
        assert "return (x @ x.mT).sigmoid() @ x" in largest.splitlines()[0]
        timed = {each["source"] for each in by_hand.measurements[0]["gpu_time"]["lines"]}
        assert "return nn.functional.dropout(hidden, 0.25)" in timed


def test_autocast_is_no_regression_under_compile(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(growth=None)
        def test_it():
            layer, x = nn.Linear(2048, 2048).cuda(), torch.ones(2048, 2048).cuda()
            compiled = torch.compile(layer, backend="aot_eager")
            with torch.autocast("cuda", torch.bfloat16, enabled=bool(knob("CASTS", 0))):
                compiled(x).sum().backward()
    """)
    predicting.update()
    test = predicting.check(CASTS=1).tests["test_it"]
    assert test.measurements[0]["gpu_time"]["not_derived"] == ["torch.compile graphs"]
    assert test.outcome == "passed" and "but in less time" in test.by_kind["work"]["message"]


def test_backward_repeats_the_draws_of_compiled_attention(predicting):
    predicting.write("""
        from torch.utils.checkpoint import checkpoint

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
        @pytest.mark.parametrize("is_recomputed", [False, True])
        def test_it(dtype, is_recomputed):
            attend = lambda *parts: nn.functional.scaled_dot_product_attention(*parts, None, 0.3)
            again = lambda *parts: checkpoint(attend, *parts, use_reentrant=False)
            compiled = torch.compile(again if is_recomputed else attend, fullgraph=True)
            *others, values = torch.rand(3, 2, 4, 16, 16, dtype=dtype, device="cuda").unbind()
            with torch.autograd.graph.save_on_cpu():
                result = compiled(*others, values.requires_grad_())
            result.sum().backward()
            # The result is linear in the values, for the same draws.
            by_gradient = (values.grad * values).float().sum((2, 3))
            torch.testing.assert_close(by_gradient, result.float().sum((2, 3)), atol=0.1, rtol=0)
            assert not torch.equal(result, compiled(*others, values))
    """)
    predicting.check(H100).assert_outcomes(passed=4)


def test_a_plain_run_is_not_handed_a_predicted_graph(predicting, tmp_path):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_it():
            x = torch.ones(1, 2, 8, 16, device="cuda" if torch.cuda.is_available() else "cpu")
            attend = lambda x: nn.functional.scaled_dot_product_attention(x, x, x)
            assert torch.equal(torch.compile(attend)(x), x)
    """)
    forced = {"TORCHINDUCTOR_AUTOGRAD_CACHE": 1, "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    test = predicting.check(fresh=True, **forced).tests["test_it"]
    files = {each["line"].partition(":")[0] for each in test.measurements[0]["gpu_time"]["lines"]}
    assert (test.outcome, files) == ("passed", {"test_it.py"})
    predicting.run("--gpu-budget-gpu=none", fresh=True, **forced).assert_outcomes(passed=1)


def test_what_a_branch_or_a_loop_runs_is_counted(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget
        wide = lambda x: x.repeat(8, 1).sum(0)

        def test_plain():
            wide(mib(1, "cuda").float()[: 2**18].clone())

        def test_branch():
            x = mib(1, "cuda").float()[: 2**18].clone()
            assert torch.equal(torch.cond(x.sum() >= 0, wide, torch.neg, (x,)), 8 * x)

        def test_loop():
            x, start = mib(1, "cuda").float()[: 2**18].clone(), torch.tensor(0, device="cuda")
            torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, wide(x)), (start, x))

        def test_another():
            @torch.library.custom_op("ours::count", mutates_args=["x"])
            def count(x: torch.Tensor) -> None:
                x.add_(1)

            x = torch.zeros(4, device="cuda")
            torch.compile(lambda x: count(x), backend="aot_eager")(x)
            assert x.tolist() == [1] * 4
    """)
    result = predicting.check()
    result.assert_outcomes(passed=4)
    plain, branch, loop = (result.tests[f"test_{n}"].peak for n in ("plain", "branch", "loop"))
    assert (branch, loop) == pytest.approx((plain, plain + 1), abs=0.01)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_trains_with_data_and_compiled_keeps_no_scores(predicting):
    predicting.write("""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("kind", ["compiled", "eager"])
        def test_it(profiler, kind):
            attend = torch.compile(flex_attention) if kind == "compiled" else flex_attention
            bias = torch.randn(2, device="cuda", requires_grad=True)
            lean = lambda score, batch, head, row, column: score + bias[head] * (row - column) / 99
            for length in (128, 512):  # The second is compiled for any length.
                parts = [torch.randn(1, 2, length, 16).cuda().requires_grad_() for _ in "qkv"]
                mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, length, length, "cuda")
                with profiler.measure(str(length)):
                    result = attend(*parts, lean, mask)
                    found = result, torch.autograd.grad(result.sin().sum(), [*parts, bias])
            apart = (rows := torch.arange(length).cuda())[:, None] - rows
            added = (bias[:, None, None] * apart / 99).masked_fill(apart < 0, -torch.inf)
            result = (parts[0] @ parts[1].mT / 4 + added).softmax(-1) @ parts[2]
            truth = result, torch.autograd.grad(result.sin().sum(), [*parts, bias])
            torch.testing.assert_close(found, truth, atol=1e-3, rtol=1e-3)
    """)
    result = predicting.check()
    result.assert_outcomes(passed=2)
    scores_mib = 2 * 512 * 512 * 4 / 2**20
    compiled, eager = (result.tests[f"test_it[{kind}]"].peaks[1] for kind in ("compiled", "eager"))
    assert compiled < scores_mib < eager / 4


def test_a_compiled_optimizers_state_is_on_the_card(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget
        def test_it():
            weight = nn.Parameter(torch.ones(2**20, device="cuda"))
            weight.grad = torch.ones_like(weight)
            optimizer = torch.optim.Adam([weight])
            torch.compile(optimizer.step)()
            assert optimizer.state[weight]["exp_avg"].is_cuda
    """)
    test = predicting.check().tests["test_it"]
    assert (test.outcome, test.peak) == ("passed", pytest.approx(4 * 4, abs=0.01))


def test_a_whole_graph_may_ask_about_the_card(predicting):
    predicting.write("""
        @torch.compile(backend="eager", fullgraph=True)
        def add(x):
            major = torch.cuda.get_device_properties(0).major
            return x + torch.full((1,), major, device=torch.cuda.current_device())

        @pytest.mark.gpu_budget
        def test_it():
            assert add(torch.zeros(1, device="cuda")) == 9
    """)
    predicting.check(H100).assert_outcomes(passed=1)


def test_a_graph_is_told_where_its_tensors_are_as_eager_code_is(predicting):
    predicting.write("""
        from torch.utils.checkpoint import checkpoint

        class Checked(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.device = x.device
                return x * x.is_cuda

            @staticmethod
            def backward(ctx, gradient):
                return gradient * torch.full((), gradient.is_cuda, device=ctx.device)

        def ask(x, layer):
            host = torch.ones(4)
            made = (x, layer(x).t(), layer.weight, host, torch.ones(4, device=x.device), x.cpu())
            moved = (host.cuda(), host.to(x.device), host.to(x), host.type(x.type()), x.to(host))
            with torch.autocast(x.device.type):
                dtype = layer(x).dtype
            scaled = checkpoint(lambda y: y * (1 + y.is_cuda), x, use_reentrant=False)
            branches = (lambda y: y + torch.full((), y.is_cuda, device=y.device), torch.neg)
            values = Checked.apply(scaled) + torch.cond(x.sum() > 0, *branches, (x,))
            places = [(t.is_cuda, t.is_cpu, t.device, t.get_device()) for t in made + moved]
            return values, places, x.type(), dtype

        @pytest.mark.gpu_budget
        def test_it():
            compiled, answers = torch.compile(ask, backend="aot_eager", fullgraph=True), {}
            for device in ("cpu", "cuda", "cpu"):
                x = torch.ones(4, 4, device=device, requires_grad=True)
                values, *answers[device] = compiled(x, nn.Linear(4, 4, device=device))
                values.sum().backward()
                expected = (4, 3) if device == "cuda" else (1, 1)
                assert (values[0, 0].item(), x.grad[0, 0].item()) == expected
            card, host = (True, False, x.cuda().device, 0), (False, True, torch.device("cpu"), -1)
            places = [card, card, card, host, card, host, card, card, card, card, host]
            assert answers["cuda"] == [places, "torch.cuda.FloatTensor", torch.float16]
            places = [*[host] * 6, card, *[host] * 4]
            assert answers["cpu"][:2] == [places, "torch.FloatTensor"]
    """)
    predicting.check().assert_outcomes(passed=1)


def test_a_graph_that_asks_for_a_device_takes_numbers_and_arrays(predicting):
    predicting.write("""
        import random
        import numpy as np

        VALUES = {
            "float": lambda n: n + 0.5,
            "int": lambda n: n + 2,
            "array": lambda n: np.full(4, n, "float32"),
            "numpy's number": lambda n: np.float32(n),
            "number on the host": lambda n: torch.tensor(n),
            "all in turn": lambda n: (torch.tensor(1.0), 2.0, 3)[n % 3],
        }

        def ask(value, x):
            if isinstance(value, np.ndarray):
                value = torch.from_numpy(value).sum()
            y = random.random() * torch.ones(()) * value * x
            return y.is_cuda, (value * torch.ones(4)).is_cuda

        @pytest.mark.gpu_budget
        @pytest.mark.parametrize("device", ["cpu", "cuda"])
        @pytest.mark.parametrize("name", VALUES)
        def test_it(name, device):
            torch.compiler.reset()
            compiled, x = torch.compile(ask, backend="aot_eager"), torch.ones(4, device=device)
            for n in range(4):
                assert compiled(VALUES[name](n), x) == (device == "cuda", False)

        @pytest.mark.gpu_budget
        def test_a_new_parameter():
            compiled = torch.compile(lambda x: (nn.Parameter(x) * 2).is_cuda, backend="aot_eager")
            assert [compiled(torch.ones(4, device=d)) for d in ("cuda", "cpu")] == [True, False]
    """)
    predicting.check().assert_outcomes(passed=13)


def test_a_graph_of_the_hosts_tensors_takes_nothing_of_the_card(predicting):
    predicting.write("""
        augment = torch.compile(lambda x: x.sin() * 2)
        make = torch.compile(lambda: torch.ones(2**18, device="cuda") * 2)

        @pytest.mark.gpu_budget(rerun=False)
        def test_it(profiler):
            weight, batch = mib(1).cuda(), mib(16)

            def step():
                assert not augment(batch).is_cuda and make().is_cuda

            profiler(step, steps=3)
    """)
    test = predicting.check(fresh=True).tests["test_it"]
    assert (test.outcome, test.peak) == ("passed", 2)
