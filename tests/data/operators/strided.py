"""Calls on inputs and gradients of each layout. Prints the bytes that each pass requests.

python -m data.operators.strided
"""

import json
import warnings

import torch
from torch import nn
from torch.nn import functional as fn

from .traces import LAYOUTS, figures, laid_out, run, take_the_workspaces, this_side

SEQUENCES, COLOUR, FEATURES = (16, 64, 512), (8, 3, 64, 64), (8, 32, 32, 32)
#: By the shape of x.
CALLS = {
    SEQUENCES: """
        x.max(); x.min(); x.argmax(); x.argmin(1); x.amax(); x.max(1); torch.aminmax(x.detach())
        x.softmax(1); x.softmax(-1); x.log_softmax(-1); x.detach().cumsum(1, dtype=torch.float64)
        torch.normal(x.detach(), 1.0); torch.normal(0.0, x.detach())
        torch.normal(x.detach(), x.detach())
        fn.adaptive_avg_pool1d(x, 7); fn.adaptive_max_pool1d(x, 7); fn.adaptive_avg_pool2d(x, 7)
        fn.adaptive_max_pool2d(x, 7); fn.pad(x, (3, 3), "reflect"); fn.pad(x, (3, 3), "replicate")
        fn.interpolate(x, 700); fn.interpolate(x, 700, mode="linear")
        fn.interpolate(x, 700, mode="nearest-exact")
        fn.layer_norm(x, (512,)); fn.rms_norm(x, (512,)); norm(x.bfloat16()); norm(x.half(), False)
        x.detach().index_put((labels(x)[0],), x.detach()[0], accumulate=True); x[0] @ x[0, 0]
        fn.cross_entropy(x, labels(x)); fn.cross_entropy(x, labels(x), reduction="none")
        fn.multi_margin_loss(x[0], labels(x[0]), reduction="none")
    """,
    **dict.fromkeys(
        (COLOUR, FEATURES),
        """
        fn.interpolate(x, 100); fn.interpolate(x, x.shape[2:])
        fn.interpolate(x, 20, mode="nearest-exact")
        fn.interpolate(x, 100, mode="bilinear"); fn.interpolate(x, x.shape[2:], mode="bilinear")
        fn.interpolate(x, 100, mode="bicubic"); fn.interpolate(x, 20, mode="area")
        fn.interpolate(x, 20, mode="bilinear", antialias=True)
        fn.interpolate(x, 20, mode="bicubic", antialias=True)
        fn.adaptive_avg_pool2d(x, 7); fn.adaptive_max_pool2d(x, 7); fn.adaptive_avg_pool3d(x, 3)
        fn.adaptive_max_pool3d(x, 3); fn.pad(x, (1,) * 6, "reflect"); fn.rms_norm(x, x.shape[-1:])
        norm(x.bfloat16()); norm(x.bfloat16(), False); fn.nll_loss(x, labels(x), reduction="none")
        """,
    ),
}


def labels(scores):
    return torch.zeros(len(scores), *scores.shape[2:], dtype=torch.int64, device="cuda")


def norm(x, trains=True):
    """cuDNN does not take these, and its scratch is not the real one on the virtual GPU."""
    layer = (nn.BatchNorm1d if x.dim() == 3 else nn.BatchNorm2d)(x.shape[1], device="cuda")
    with torch.backends.cudnn.flags(enabled=False):
        return layer.train(trains)(x)


def requested(side, call, shape, inputs, gradients):
    x = laid_out(torch.ones(shape, device="cuda", requires_grad=True), inputs)
    rows = run(side, eval(f"lambda x: {call}", globals() | {"fn": fn}), (x,), {}, None, gradients)
    return [row.get("error") or figures(row["trace"]) for row in rows]


def main():
    warnings.simplefilter("ignore")
    others = [name for name in LAYOUTS if name != "own"]
    pairs = [(name, "own") for name in LAYOUTS] + [("own", name) for name in others]
    found = {}
    with this_side() as side, side.session():
        take_the_workspaces()
        for shape, calls in CALLS.items():
            for call in calls.strip().replace("\n", ";").split(";"):
                for pair in pairs:
                    label = f"{call.strip()} of {shape}, {pair}"
                    found[label] = requested(side, call, shape, *pair)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
