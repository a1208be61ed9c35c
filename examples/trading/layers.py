"""The gated layers that the Temporal Fusion Transformer is built from."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, or with a (groups, out, in) weight, one for each group of (groups, rows, in)."""
    if weight.dim() == 2:
        return F.linear(x, weight, bias)
    return x @ weight.mT if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)


class GroupedLinear(nn.Module):
    """Independent linear layers, one for each slice of the first axis, run as one operator."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(groups, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _dense(inputs: int, outputs: int, groups: int | None) -> nn.Module:
    return nn.Linear(inputs, outputs) if groups is None else GroupedLinear(inputs, outputs, groups)


class GateAddNorm(nn.Module):
    """A gated linear unit added to a residual, then normalised."""

    def __init__(self, inputs: int, outputs: int, groups: int | None = None) -> None:
        super().__init__()
        self.gate = _dense(inputs, 2 * outputs, groups)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(F.glu(self.gate(x)) + residual)


class GatedResidualNetwork(nn.Module):
    """A small MLP that its gate can switch off. With `groups`, several that share only a norm."""

    def __init__(
        self,
        inputs: int,
        width: int,
        outputs: int,
        *,
        context: bool = False,
        groups: int | None = None,
    ) -> None:
        super().__init__()
        self.first = _dense(inputs, width, groups)
        self.context = nn.Linear(width, width, bias=False) if context else None
        self.second = _dense(width, width, groups)
        self.skip = nn.Identity() if inputs == outputs else _dense(inputs, outputs, groups)
        self.output = GateAddNorm(width, outputs, groups)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """`context` is (batch, width), and applies to every time step of `x`."""
        hidden = self.first(x)
        if self.context is not None:
            hidden = hidden + self.context(context)[:, None]
        return self.output(self.second(F.elu(hidden)), self.skip(x))


class VariableSelection(nn.Module):
    """Embeds each variable, passes it through a network of its own, and takes a learnt mix."""

    def __init__(self, variables: int, width: int, *, context: bool) -> None:
        super().__init__()
        self.embedding_scale = nn.Parameter(torch.randn(variables, width))
        self.embedding_shift = nn.Parameter(0.5 * torch.randn(variables, width))
        self.select = GatedResidualNetwork(variables * width, width, variables, context=context)
        self.transform = GatedResidualNetwork(width, width, width, groups=variables)

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map (..., variables) to the mix (..., width) and its weights (..., variables)."""
        embedded = torch.addcmul(self.embedding_shift, x[..., None], self.embedding_scale)
        weights = self.select(embedded.flatten(-2), context).softmax(-1)
        transformed = self.transform(embedded.flatten(0, -3).transpose(0, 1).contiguous())
        mix = (transformed * weights.flatten(0, -2).T.contiguous()[..., None]).sum(0)
        return mix.unflatten(0, x.shape[:-1]), weights


class InterpretableAttention(nn.Module):
    """Causal attention whose heads share their values, so that their mean is the whole story."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width // heads)
        self.output = nn.Linear(width // heads, width)

    def forward(self, x: Tensor, queries: int) -> tuple[Tensor, Tensor]:
        """Attend from the last `queries` steps. Return the result and the attention weights."""
        length = x.shape[1]
        query = self.query(x[:, -queries:]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key = self.key(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        future = x.new_full((queries, length), -math.inf).triu(length - queries + 1)
        weights = (query / math.sqrt(key.shape[-1]) @ key.mT + future).softmax(-1).mean(1)
        return self.output(weights @ self.value(x)), weights
