"""The kernels of losses and distances."""

from collections.abc import Iterator

from pytest_gpubudget.predict.time.kernel import Call, Kernel, one_pass, rule, summing, touched

#: The threads that take one pair of points, however few their coordinates.
_THREADS_OF_A_PAIR = 256


@rule("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
def _averaging(call: Call) -> Iterator[Kernel]:
    """Each element's loss is written out first."""
    source = call.inputs[0]
    yield one_pass([*call.inputs, source])
    if call.given["reduction"]:
        yield from summing(source, None, (), call.card)


@rule("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _picking(call: Call) -> Iterator[Kernel]:
    """To reduce rows, one block of 32 to 1,024 threads takes them all, about 16 for a thread."""
    target, is_backward = call.given["target"], "grad_output" in call.given
    if is_backward:
        yield Kernel("stream", touched(*call.outputs))
    rows = target.numel() if target.dim() == 1 and call.given["reduction"] else 0
    in_turn = rows / min(max(rows / 16, 32), 1024)
    yield Kernel("rows", 2 * touched(target), loads=in_turn * (2 if is_backward else 3.5))


@rule("_ctc_loss", "_ctc_loss_backward")
def _aligning(call: Call) -> Iterator[Kernel]:
    """Each frame of a sequence waits for the one before."""
    frames = len(call.given["log_probs"])
    yield Kernel("rows", touched(*call.inputs, *call.outputs), loads=2 * frames)


@rule("_cdist_forward", "_pdist_forward")
def _distances(call: Call) -> Iterator[Kernel]:
    pairs, coordinates = call.outputs[0].numel(), call.inputs[0].shape[-1]
    elements = pairs * max(coordinates, _THREADS_OF_A_PAIR)
    yield Kernel("strided", touched(*call.inputs, *call.outputs), elements=elements)


@rule("_cdist_backward", "_pdist_backward")
def _distances_backward(call: Call) -> Iterator[Kernel]:
    """It writes out the gradient of every pair, and then sums them."""
    above, points = call.inputs[:2]
    elements = above.numel() * points.shape[-1] * (2 if "pdist" in call.given else 1)
    yield Kernel("strided", elements * points.element_size(), elements=elements)
    yield Kernel("stream", elements * points.element_size())
