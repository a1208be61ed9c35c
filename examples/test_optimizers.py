"""Five optimizers side by side, on three sizes of model. The summary has a table for each."""

from functools import partial

import pytest
import torch
from torch import nn

OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "SGD": torch.optim.SGD,
    "AdamW": torch.optim.AdamW,
    "fused Adam": partial(torch.optim.Adam, fused=True),
    "Adafactor": torch.optim.Adafactor,
}


@pytest.mark.gpu_budget(mb=100, rerun=False)
@pytest.mark.parametrize("width", [128, 384, 768])
def test_optimizers(profiler, width):
    def build(make_optimizer):
        torch.manual_seed(0)
        layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU())]
        model = nn.Sequential(*layers).to(profiler.device)
        optimizer = make_optimizer(model.parameters(), lr=1e-3)
        x, y = torch.randn(2, 32, width, device=profiler.device)

        def step():
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return step

    builders = {name: partial(build, make) for name, make in OPTIMIZERS.items()}
    comparison = profiler.compare(builders, baseline="Adam", steps=20)

    assert comparison.leanest == "SGD"
    assert comparison["Adafactor"].memory < 1
