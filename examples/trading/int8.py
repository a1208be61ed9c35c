"""Weight-only INT8 quantisation in plain torch, for any device.

Weights are stored as int8 with a scale for each output channel. A layer expands its own to
float only while it runs. Biases, norms and activations stay in float.
"""

import torch
from torch import Tensor, nn

from trading.layers import GroupedLinear, linear


class Int8Weight(nn.Module):
    """Holds a (..., outputs, inputs) weight. Calling it gives the float approximation."""

    values: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        weight = weight.detach()
        largest = weight.abs().amax(-1, keepdim=True)
        scales = torch.where(largest > 0, largest / 127, 1.0)
        self.register_buffer("values", (weight / scales).round().to(torch.int8))
        self.register_buffer("scales", scales)

    def forward(self) -> Tensor:
        return self.values * self.scales


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear | GroupedLinear) -> None:
        super().__init__()
        self.weight = Int8Weight(layer.weight)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight(), self.bias)


class Int8LSTM(nn.Module):
    def __init__(self, layer: nn.LSTM) -> None:
        super().__init__()
        if layer.num_layers > 1 or layer.bidirectional or layer.proj_size or not layer.bias:
            raise ValueError(f"only a plain one-layer LSTM can be quantised, not {layer}")
        self.batch_first = layer.batch_first
        self.input_weight = Int8Weight(layer.get_parameter("weight_ih_l0"))
        self.hidden_weight = Int8Weight(layer.get_parameter("weight_hh_l0"))
        self.input_bias = layer.get_parameter("bias_ih_l0")
        self.hidden_bias = layer.get_parameter("bias_hh_l0")

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, hidden, cell = torch.lstm(
            x,
            state,
            [self.input_weight(), self.hidden_weight(), self.input_bias, self.hidden_bias],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=False,
            bidirectional=False,
            batch_first=self.batch_first,
        )
        return output, (hidden, cell)


def quantize_weights(model: nn.Module) -> None:
    """Replace every linear layer and LSTM inside `model` with its INT8 form."""
    for name, child in model.named_children():
        if isinstance(child, nn.Linear | GroupedLinear):
            setattr(model, name, Int8Linear(child))
        elif isinstance(child, nn.LSTM):
            setattr(model, name, Int8LSTM(child))
        else:
            quantize_weights(child)
