"""A Mamba-2 network that forecasts the price's distance from its moving average."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trading.bars import Bars
from trading.features import GAP, make_features, random_windows, spaced_windows
from trading.ssd import ssd
from trading.training import SEED, adam, descend, scaled

BATCH_SIZE = 184
LENGTH = 128
HELD_OUT_WINDOWS = 32


class Mamba2Block(nn.Module):
    """Norm, projections, a short causal convolution, SSD and a gated norm, around a residual."""

    def __init__(
        self, width: int, heads: int = 4, state_width: int = 8, chunk: int = 32, kernel: int = 4
    ) -> None:
        super().__init__()
        inner = 2 * width
        convolved = inner + 2 * state_width
        self.chunk = chunk
        self.projected_widths = [inner, convolved, heads]
        self.convolved_widths = [inner, state_width, state_width]

        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.project_in = nn.Linear(width, sum(self.projected_widths), bias=False)
        self.convolution = nn.Conv1d(convolved, convolved, kernel, groups=convolved)
        time_steps = torch.logspace(-2, -1, heads)
        self.time_step_bias = nn.Parameter(time_steps.expm1().log())  # The inverse of softplus.
        self.log_rate = nn.Parameter(torch.linspace(0, math.log(4), heads))
        self.skip = nn.Parameter(torch.ones(heads, 1))
        self.gated_norm = nn.RMSNorm(inner, eps=1e-5)
        self.project_out = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, mixed, time_step = self.project_in(self.norm(hidden)).split(self.projected_widths, -1)
        padded = F.pad(mixed.mT, (self.convolution.kernel_size[0] - 1, 0))
        x, b, c = F.silu(self.convolution(padded).mT.contiguous()).split(self.convolved_widths, -1)

        x = x.unflatten(-1, (len(self.skip), -1))
        time_step = F.softplus(time_step + self.time_step_bias)
        y = ssd(x * time_step[..., None], -self.log_rate.exp() * time_step, b, c, self.chunk)
        y = torch.addcmul(y, self.skip, x).flatten(2)
        return hidden + self.project_out(self.gated_norm(y * F.silu(gate)))


def mamba2_network(inputs: int, width: int = 32, layers: int = 2) -> nn.Module:
    """Maps (batch, length, inputs) to (batch, length), never looking ahead."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        *(Mamba2Block(width) for _ in range(layers)),
        nn.RMSNorm(width, eps=1e-5),
        nn.Linear(width, 1),
        nn.Flatten(),
    )


class Mamba2Training:
    """Learns the next bar's gap at every bar of a window.

    The gap is not among the inputs, so the network has to build it up from past returns.
    """

    def __init__(self, bars: Bars, device: torch.device, batch_scale: float = 1.0) -> None:
        torch.manual_seed(SEED)
        self.batch_size = scaled(BATCH_SIZE, batch_scale)
        self.features, self.held_out = make_features(bars, device)
        self.model = mamba2_network(inputs=GAP).to(device)
        self.optimizer = adam(self.model, lr=1e-2)

    def step(self) -> Tensor:
        batch = random_windows(self.features, LENGTH + 1, self.batch_size)
        return descend(self.optimizer, self._loss(batch))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return self._loss(spaced_windows(self.held_out, LENGTH + 1, HELD_OUT_WINDOWS)).item()

    def _loss(self, batch: Tensor) -> Tensor:
        return F.mse_loss(self.model(batch[:, :-1, :GAP]), batch[:, 1:, GAP])
