"""What cuDNN asks for to run an RNN.

Its sizes are not published. These are the terms that cuDNN 9.19's answers on an H100 fall into.
"""

from typing import NamedTuple

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.composites.rnn_layers import GATES
from pytest_gpubudget.predict.kernels.plan import Given, Plan, Results, copies, rule, size

RNNS = "cuDNN RNNs"
_BYTES_OF_A_LAYER = 8 * MIB
#: A generator of 48 bytes for each of 1,024 threads.
_DROPOUT_BYTES_OF_A_MULTIPROCESSOR = 48 * 1024


class Sizes(NamedTuple):
    gates: int
    layers: int
    directions: int
    #: The steps of all sequences together, and the sequences.
    rows: int
    batch: int
    #: The widths of a row: of the input, of the state, and of its projection or else 0.
    inputs: int
    hidden: int
    projected: int
    #: Whether a layer's weights stay in one multiprocessor, and one kernel runs all of its steps.
    is_persistent: bool


def sizes_of(given: Given) -> Sizes:
    source, first, last = given["input"], given["states"][0], given["states"][-1]
    gates, (_, batch, hidden), inputs = GATES[given["kind"]], last.shape, source.shape[-1]
    projected = first.shape[-1] if first.shape[-1] != hidden else 0
    is_plain = not (projected or given["batch_sizes"])
    has_kernel = is_plain and source.dtype in (torch.float32, torch.float16)
    return Sizes(
        *(gates, given["num_layers"], 1 + given["bidirectional"]),
        *(source.numel() // inputs, batch, inputs, hidden, projected),
        is_persistent=has_kernel and hidden <= (384 if gates == 1 else 192),
    )


def workspace_bytes(given: Given) -> int:
    """In training, both passes get what the more demanding one needs."""
    gates, layers, directions, rows, batch, inputs, hidden, projected, is_persistent = sizes_of(
        given
    )
    states = (1 if directions == 1 else 6) + 4 * gates * is_persistent
    width = inputs + directions * (gates * hidden + projected) + states * hidden
    if given["train"]:
        is_deep = layers > 1
        of_inputs = 3 * inputs + (2 + is_deep) * hidden + (projected or hidden) + projected
        of_states = 2 * inputs + (4 if directions == 1 else 10 + 2 * is_deep) * hidden
        held = {4: 12, 3: 14, 1: 9}[gates] * hidden * is_persistent
        width = max(width, max(directions * of_inputs, of_states) + held)
    states = layers * directions * batch * hidden * (3 + 2 * directions + 5 * (gates == 4))
    fixed_bytes = layers * directions * _BYTES_OF_A_LAYER + sum(map(size, given["weights"]))
    return int(fixed_bytes + (rows * width + states) * given["input"].element_size())


def reserve_bytes(given: Given) -> int:
    """Each layer's gates and state; between layers, the output and a bit of dropout's mask."""
    if not given["train"]:
        return 0
    gates, layers, directions, rows, _, _, hidden, projected, _ = sizes_of(given)
    of_a_layer = {4: 5, 3: 6, 1: 1}[gates] * hidden + (projected and hidden + projected)
    width_bytes = (layers * of_a_layer + (layers - 1) * hidden) * given["input"].element_size()
    mask_bits = (layers - 1) * hidden * bool(given["dropout"])
    return int(directions * rows * (8 * width_bytes + mask_bits) // 8 + 256)


@rule("_rnn")
def _layers(given: Given, results: Results, card: Card) -> Plan:
    """torch cannot flatten weights of bfloat16, so each call copies them and keeps the copy."""
    is_copied = given["input"].dtype is torch.bfloat16
    copy_bytes = sum(map(size, given["weights"])) * is_copied
    generators = card.multiprocessors * _DROPOUT_BYTES_OF_A_MULTIPROCESSOR
    return Plan(
        before=copies(given["input"]),
        after=[workspace_bytes(given)],
        sizes={len(results) - 1: reserve_bytes(given) + copy_bytes},
        lasting=("cuDNN's dropout", generators) if given["train"] and given["dropout"] else None,
        not_derived=RNNS,
    )


@rule("_rnn_backward")
def _layers_backward(given: Given, results: Results, card: Card) -> Plan:
    before = copies(given["input"], *given["above"])
    return Plan(before=before, after=[workspace_bytes(given)], not_derived=RNNS)
