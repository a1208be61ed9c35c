"""CUDA graphs on the predicted GPU. Their peaks are in tests/cuda/test_peaks.py."""

import shutil

import pytest
from pytest import approx

from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

compiles = pytest.mark.skipif(
    not COMPILES_UNDER_MODE or shutil.which("g++") is None, reason="Inductor cannot compile here"
)

TWINS = """
    import copy

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 4))

    def first():
        return torch.linspace(0, 999, 512, device="cuda").sin().view(16, 32)

    def stepper(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()
        return step

    def captured(model):
        step, x = stepper(model), first()
        step(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            loss = step(x)
        graph.optimizer_state = step  # A graph keeps no tensor alive.
        return lambda batch: (x.copy_(batch), graph.replay(), loss)[2]

    def graphed(model):
        state = copy.deepcopy(model.state_dict())
        torch.cuda.make_graphed_callables(model, (first(),))
        model.load_state_dict(state)  # Its warm-up has moved the running statistics.
        step = stepper(model)
        step(first())
        return step

    WAYS = {"whole": captured, "callables": graphed}
    WAYS["compiled"] = lambda model: captured(torch.compile(model))

    @pytest.fixture
    def early():
        model = build().cuda()
        return model, WAYS[os.environ["WAY"]](model)

    pytestmark = pytest.mark.gpu_budget(rerun=False)

    def test_from_a_fixture(profiler, early):
        train(profiler, *early)

    def test_in_the_body(profiler):
        train(profiler, model := build().cuda(), WAYS[os.environ["WAY"]](model))

    def train(profiler, model, step):
        batches, seen = torch.randn(25, 16, 32, device="cuda"), []
        profiler(lambda: seen.append(step(batches[len(seen)]).item()), steps=25, warmup=0)

        twin = stepper(eager := build().cuda())
        twin(first())
        assert seen == pytest.approx([twin(batch).item() for batch in batches], rel=0.02)
        assert model[1].num_batches_tracked == eager[1].num_batches_tracked == 26
        torch.testing.assert_close(model[1].running_var, eager[1].running_var, rtol=0.02, atol=0)
"""


@pytest.mark.parametrize("way", ["whole", "callables", pytest.param("compiled", marks=compiles)])
def test_replays_train_as_eager_steps_do_and_a_capture_changes_nothing(predicting, way):
    predicting.write(TWINS)
    result = predicting.check(WAY=way)
    result.assert_outcomes(passed=2)
    times = [test.measurements[0]["gpu_time"] for test in result.tests.values()]
    assert times[0]["launching"] == ["CUDA graphs"]
    assert times[0]["step_s"][1] == approx(times[1]["step_s"][1], rel=0.02)
    doubts = [test.measurements[0]["memory"]["prediction"] for test in result.tests.values()]
    assert [each["assumed"] for each in doubts] == [[], []]
    assert sum("pools of CUDA graphs" in str(each["not_derived"]) for each in doubts) == 1


LOOP = """
    class Block(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            if knob("WIDE", 0):
                x = x.expand(64, -1, -1).double().sin().mean(0).float()
            return x.relu()

    @pytest.mark.gpu_budget(growth=None, work=None, fake=bool(knob("FAKE", 0)))
    def test_it():
        model = nn.Sequential(*(Block(256, 256) for _ in range(4))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        x = torch.ones(256, 256, device="cuda")
        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        step()
        if knob("GRAPH", 1):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        for _ in range(4):
            step()
"""


@pytest.mark.parametrize("fake", [0, 1])
def test_replays_are_steps_whose_causes_are_the_captured_lines(predicting, fake):
    predicting.write(LOOP)
    time = predicting.update(FAKE=fake).tests["test_it"].measurements[0]["gpu_time"]
    assert time["steps"] == 5
    assert time["step_s"][1] == approx(time["busy_s"][1] + 38e-6, rel=0.01)

    lost = predicting.check(FAKE=fake, GRAPH=0).tests["test_it"]
    assert lost.verdicts["gpu_time"] == "fail"
    assert "CUDA graphs: on → off" in lost.by_kind["gpu_time"]["message"]
    eager = lost.measurements[0]["gpu_time"]
    assert eager["busy_s"][1] == approx(time["busy_s"][1], rel=0.01)

    wide = predicting.check(FAKE=fake, WIDE=1).tests["test_it"].by_kind["gpu_time"]
    first = next(line for line in wide["message"].splitlines() if line.startswith("  line"))
    assert wide["verdict"] == "fail" and "x.expand(64" in first


def test_taking_up_a_graph_passes(predicting):
    predicting.write(LOOP.replace("growth=None, work=None", "growth=None"))
    predicting.update(GRAPH=0)
    assert predicting.check("--gpu-budget-strict").tests["test_it"].outcome == "passed"


def test_replays_draw_anew_and_run_cudas_kernels_and_a_wait_cannot_be_captured(predicting):
    predicting.write("""
        pytestmark = pytest.mark.gpu_budget
        def test_draws():
            x = torch.ones(1, 2, 16, 32, device="cuda", requires_grad=True)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
                (gradient,) = torch.autograd.grad(y.sum(), x)
            sums = set()
            for _ in range(3):
                graph.replay()
                # The values are all ones, so each gets back what it gave.
                assert gradient.sum().item() == pytest.approx(y.sum().item(), rel=1e-3)
                sums.add(y.sum().item())
            assert len(sums) > 1

        @pytest.fixture
        def mixed():
            layers = nn.Conv1d(4, 8, 3), nn.LSTM(8, 8), nn.RMSNorm(8)
            model, x = nn.ModuleList(layers).cuda(), torch.ones(2, 4, 9, device="cuda")
            def step():
                model.zero_grad()
                with torch.autocast("cuda", cache_enabled=False):
                    y = model[2](model[1](model[0](x).mT)[0].float())
                y[..., 0].sum().backward()
                return y.detach(), model[0].weight.grad
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = step()
            return x, graph, results, step

        def test_cudas_own_kernels(mixed):
            x, graph, results, step = mixed
            x.normal_(), graph.replay()
            torch.testing.assert_close(results, step(), atol=0.05, rtol=0.02)  # In float16.

        def test_waits():
            x = torch.ones(4, device="cuda")
            with pytest.raises(RuntimeError, match="waits for the card"):
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    x.add_(1).sum().item()
            assert x.tolist() == [1] * 4 and not torch.cuda.is_current_stream_capturing()

        def test_unfinished():
            globals().setdefault("kept", torch.cuda.CUDAGraph()).capture_begin()
        def test_after_that():
            assert not torch.cuda.is_current_stream_capturing()
    """)
    predicting.check("-p", "no:randomly").assert_outcomes(passed=5)


@compiles
def test_losing_reduce_overhead_fails(predicting):
    predicting.write("""
        @pytest.mark.gpu_budget(growth=None, rerun=False)
        def test_it(profiler):
            torch.compiler.reset()
            model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12))).cuda()
            model = torch.compile(model, mode=os.getenv("MODE", "reduce-overhead"))
            x = torch.ones(8, 64, device="cuda")
            profiler(lambda: (model.zero_grad(), model(x).sum().backward())[1], steps=3)
    """)
    predicting.update()
    check = predicting.check(MODE="default").tests["test_it"].by_kind["gpu_time"]
    assert check["verdict"] == "fail" and "CUDA graphs: on → off" in check["message"]
