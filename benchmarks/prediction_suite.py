"""The suite that prediction.py runs. PYTHONPATH names the folder of the published cases."""

import importlib
import os
import re
import resource
import time
from pathlib import Path

import psutil
import pytest
import torch

FOLDER = Path(os.environ.get("PYTHONPATH", "").partition(os.pathsep)[0] or "no cases")
MODULES = [
    importlib.import_module(".".join(path.relative_to(FOLDER).with_suffix("").parts))
    for path in sorted(FOLDER.glob("**/*.py"))
]
CASES = [module for module in MODULES if hasattr(module, "PEAK_ALLOCATED")]


def cases(predicts):
    def param(case):
        card = re.sub(r"^unnamed.* ", "", case.GPU or "A100") if predicts else None
        marker = pytest.mark.gpu_budget(gpu=card, fake=getattr(case, "LARGE", False), rerun=False)
        return pytest.param(case, id=case.__name__, marks=marker)

    return pytest.mark.parametrize("case", [param(case) for case in CASES])


@pytest.fixture
def allocator_of_its_torch(case, monkeypatch):
    """Which of two equal free blocks is taken depends on the release that the peak was read on."""
    if case.TORCH:
        release = tuple(map(int, case.TORCH.split(".")[:2]))
        monkeypatch.setattr("pytest_gpubudget.predict.allocator.RELEASE", release)


@cases(predicts=True)
def test_published(profiler, case, allocator_of_its_torch):
    real = {"allocated": case.PEAK_ALLOCATED, "reserved": case.PEAK_RESERVED}
    profiler.extra_info.update({metric: size for metric, size in real.items() if size})
    case.run(profiler.device)


@cases(predicts=False)
def test_peers(profiler, case):
    """Plain CPU bytes, and then PyTorch's MemTracker."""
    from torch.distributed._tools.mem_tracker import MemTracker

    with profiler.measure():
        case.run(profiler.device)
    tracker = MemTracker()

    def between_passes(module, _):
        """It refuses to see a model run twice, unless its statistics by module are reset."""
        modules = tracker._mod_tracker
        if module in tracker.memory_tracking and not (
            modules.is_bw or modules.parents - {"Global"}
        ):
            tracker.reset_mod_stats()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(between_passes)
    with hook, tracker:
        case.run(profiler.device)
    profiler.extra_info["peak"] = tracker.get_tracker_snapshot("peak")[profiler.device]["Total"]


@pytest.fixture(scope="session")
def llama(request):
    import transformers

    return transformers.LlamaForCausalLM, transformers.LlamaConfig()


def seven_billion(request, device):
    kind, config = request.getfixturevalue("llama")
    yield
    model = kind(config).to(device, torch.bfloat16)
    assert sum(weight.numel() for weight in model.parameters()) > 6.7e9
    tokens = torch.randint(config.vocab_size, (1, 2048)).to(device)
    yield model, lambda: model(tokens, labels=tokens).loss


def small(request, device):
    yield
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to(device)
    yield model, lambda: model(torch.randn(32, 64, device=device)).sum()


FAKE = pytest.mark.gpu_budget(fake=True, gpu="H200")


@pytest.mark.gpu_budget(rerun=False)
@pytest.mark.parametrize(
    ("build", "steps"),
    [
        *(pytest.param(seven_billion, n, id=f"7b-{n}", marks=FAKE) for n in (1, 10)),
        *(pytest.param(small, n, id=f"mlp-{n}") for n in (200, 2000)),
    ],
)
def test_cost(request, profiler, build, steps):
    """From building the model to the end of the last step."""
    stages = build(request, profiler.device)
    next(stages)  # The imports.
    began, resident = time.perf_counter(), psutil.Process().memory_info().rss
    model, loss_of = next(stages)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()
    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    profiler.extra_info.update(seconds=time.perf_counter() - began, host_bytes=highest - resident)
