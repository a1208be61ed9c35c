"""Live tensor bytes against torch.profiler, and tensors that need care."""

import shutil
import threading

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from pytest_gpubudget import Profiler
from pytest_gpubudget.tracking.compiled import COMPILES_UNDER_MODE

MIB = 2**20
needs_a_recent_torch = pytest.mark.skipif(
    not COMPILES_UNDER_MODE, reason="this torch cannot do that under a dispatch mode"
)


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(64, 128, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.gru(x)[0]


class Residual(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
        self.call = lambda f, x: checkpoint(f, x, use_reentrant=False) if checkpointed else f(x)

    def forward(self, x):
        for layer in self.layers:
            x = x + self.call(layer, x).relu() + x.tanh()
        return x


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 16 * 16, 512)),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.1, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 64)), (512, 256)),
    "cnn": (cnn, (32, 3, 32, 32)),
    "transformer": (transformer, (16, 64, 64)),
    "gru": (Gru, (32, 24, 64)),
    "residual": (Residual, (4096, 64)),
    "checkpointed": (lambda: Residual(checkpointed=True), (4096, 64)),
}


def train(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape)
    optimizer = torch.optim.Adam(model.parameters())
    losses = []
    for _ in range(3):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [p.detach().numpy().tobytes() for p in model.parameters()], torch.rand(1).item()


def infer(name):
    build, shape = MODELS[name]
    with torch.inference_mode():
        build().eval()(torch.randn(shape))


def peak(work, *args):
    with Profiler("cpu").measure() as result:
        work(*args)
    return round((result.peak_mb or 0) * MIB)


def oracle(work, *args):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work(*args)
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = highest = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        highest = max(highest, live)
    return highest


@pytest.mark.parametrize("name", MODELS)
def test_training_is_within_one_percent_of_torch_profiler(name):
    assert peak(train, name) == pytest.approx(oracle(train, name), rel=0.01)


@pytest.mark.parametrize("name", ["mlp", "gru", "residual"])
def test_inference_mode_is_within_one_percent_of_torch_profiler(name):
    assert peak(infer, name) == pytest.approx(oracle(infer, name), rel=0.01)


@pytest.mark.parametrize("name", MODELS)
def test_measuring_leaves_losses_weights_and_the_random_stream_alone(name):
    with Profiler("cpu").measure():
        measured = train(name)
    assert measured == train(name)


def test_measuring_leaves_autocast_alone_under_inference_mode():
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    @torch.autocast("cpu")
    def evaluate():
        # Only the parts of the first two are cast, and none of the last one's.
        return torch.inner(x, x), torch.linalg.multi_dot([x, x.T]), torch.cdist(x, x)

    with Profiler("cpu", gpu=None).measure():
        measured = evaluate()
    torch.testing.assert_close(measured, evaluate(), rtol=0, atol=0)


def test_the_gradients_of_a_shared_weight_are_summed_as_torch_does():
    def derive():
        layer = nn.Linear(1024, 1024)
        layer(layer(torch.ones(4, 1024))).sum().backward()

    assert peak(derive) == pytest.approx(oracle(derive), rel=0.01)
    assert peak(derive) > 4 * 4 * MIB  # The weight, two gradients and their sum.


def test_the_users_own_profiler_changes_nothing():
    assert peak(oracle, train, "mlp") == peak(train, "mlp")


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(getattr(arg, "inner", arg) for arg in args), **(kwargs or {})))


def floats():
    return torch.ones(MIB // 4)


def csr(values):
    rows, columns = torch.tensor([0, len(values)]), torch.arange(len(values))
    return torch.sparse_csr_tensor(
        rows, columns, values, size=(1, len(values)), check_invariants=False
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda: floats()[::2].view(-1, 2).t().detach().add_(1), MIB),
        (lambda: torch.empty(0).resize_(MIB // 4), MIB),
        (lambda: torch.add(floats(), 1, out=torch.empty(0)), 2 * MIB),
        (lambda: torch.ones(1).expand(MIB), 4),
        (lambda: floats().to("meta").repeat(64), MIB),
        (lambda: floats().to_sparse(), 4 * MIB),
        (lambda: csr(floats()), 3 * MIB + 16),
        (lambda: floats().to_mkldnn(), 2 * MIB),
        (lambda: Wrapped(floats()) + 1, 2 * MIB),
        pytest.param(
            lambda: floats().as_subclass(type("Sub", (torch.Tensor,), {})) + 1,
            2 * MIB,
            marks=needs_a_recent_torch,
        ),
        (lambda: torch.from_numpy(floats().numpy().copy()).neg(), 2 * MIB),
        (lambda: torch.vmap(torch.sin)(floats()), 2 * MIB),
        (lambda: in_thread(floats), MIB),
    ],
)
def test_kinds_of_tensor(work, expected):
    assert peak(work) == expected


@needs_a_recent_torch
def test_compiled_code_stays_compiled_and_is_measured():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled, x = torch.compile(lambda x: x.sin().cos(), backend=backend), floats()
    assert Profiler("cpu")(compiled, x, steps=30, warmup=0).peak_mb == 3
    assert len(graphs) == 1


@needs_a_recent_torch
def test_torch_cond_runs():
    with Profiler("cpu").measure() as result:
        chosen = torch.cond(torch.tensor(True), lambda x: x + 1, lambda x: x - 1, (floats(),))
    assert chosen[0] == 2
    assert result.peak_mb == pytest.approx(2, rel=0.01)


@needs_a_recent_torch
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_inductors_buffers_count_and_its_values_are_kept():
    allocate = torch._C._dynamo.guards._empty_strided_cpu
    compiled = torch.compile(lambda x: torch.dropout(x.sin().cos(), 0.5, True))

    def sample():
        torch.manual_seed(0)
        return compiled(floats())[:64].tolist()

    for _ in range(2):  # While it compiles, and once it has.
        with Profiler("cpu").measure() as result:
            values = sample()
        assert result.peak_mb == pytest.approx(2, rel=0.01)
        assert values == sample()
    assert torch._C._dynamo.guards._empty_strided_cpu is allocate
