"""The generators of cuDNN's dropout between an RNN's layers, which torch keeps for the process.

A test that runs alone pays for them. After another test, its own would only replace that one's.
"""

import torch

from pytest_gpubudget.devices.cuda import card_peaks
from pytest_gpubudget.tracking import internals

#: They are 48 bytes each, for a whole number of blocks on each multiprocessor.
_BLOCK_BYTES = 48 * 256


def set_aside(device: torch.device) -> object:
    """Those of an earlier test, if there are any. While they are held, a test's own add to them."""
    grain = _BLOCK_BYTES * torch.cuda.get_device_properties(device).multi_processor_count
    own = (segment for segment in card_peaks.segments() if segment["device"] == device.index)
    blocks = (block for segment in own for block in segment["blocks"])
    sizes = (block["requested_size"] for block in blocks if block["state"] == "active_allocated")
    if not torch.backends.cudnn.enabled or all(size % grain for size in sizes):
        return None
    # Putting the random state back also has torch make new generators at their next use.
    with torch.random.fork_rng([device]), torch.inference_mode(False), torch.enable_grad():
        layers = torch.nn.RNN(1, 1, 2, dropout=0.5, device=device)
        output, _ = layers(torch.ones(1, 1, 1, device=device))
        return internals.saved_dropout_state_of(output.grad_fn)
