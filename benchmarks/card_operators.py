"""The calls in card_operators.txt as steps, at three sizes. No rule is written from the last."""

from pathlib import Path

import torch
from torch.nn import functional as F

LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
CALLS = [line for line in LINES if line and not line.startswith("#")]
SIZES = ("float32", "bfloat16", "unseen")
SHAPES = {
    "tokens": ((16, 512, 768), (4, 2048, 1024), (48, 200, 384)),
    "image": ((32, 64, 56, 56), (8, 256, 32, 32), (4, 96, 120, 160)),
    "wave": ((16, 128, 4096), (64, 512, 256), (8, 48, 16000)),
    "volume": ((2, 32, 32, 48, 48), (4, 64, 16, 32, 32), (1, 24, 40, 64, 64)),
    "matrix": ((4096, 2048), (1024, 4096), (3000, 1536)),
    "logits": ((2048, 8192), (256, 50304), (6000, 1000)),
    "vector": ((2**22,), (2**19,), (1_600_000,)),
    "table": ((20_000, 128), (4096, 512), (100_000, 64)),
    "ids": ((2**17,), (2**14,), (320_000,)),
    "points": ((2048, 64), (512, 128), (1500, 32)),
    "frames": ((400, 32, 64), (1000, 8, 32), (250, 48, 500)),
    "small_rows": ((256, 128), (1024, 64), (100, 300)),
    "square": ((512, 512), (128, 128), (900, 900)),
    "squares": ((64, 64, 64), (256, 16, 16), (24, 100, 100)),
    "tiny": ((16384, 3, 3), (1024, 8, 8), (5000, 4, 4)),
}
#: As wide as they are for the operators that have no kernel for 16 bits.
IN_FLOAT32 = {"points", "cube", "frames", "square", "squares", "tiny"}


class Inputs(dict):
    """Makes a tensor when a call first names it."""

    def __init__(self, size):
        super().__init__(torch=torch, F=F, len=len)
        self.is_half = size == "bfloat16"
        self.shapes = shapes = {name: each[SIZES.index(size)] for name, each in SHAPES.items()}
        shapes["tokens2"], shapes["row"] = shapes["tokens"], shapes["tokens"][2:]
        batch, channels, *plane = shapes["image"]
        shapes["channels"], shapes["grid"] = (channels,), (batch, *plane, 2)
        shapes["edges"] = (*shapes["ids"], shapes["table"][1])
        shapes["cube"] = (16, *shapes["points"][1:] * 2)
        steps, words, _ = shapes["frames"]
        self["lengths"] = ([steps] * words, [steps // 8] * words)
        #: How many values each may take, and its shape.
        self.indices = {
            "ids": (shapes["table"][0], shapes["ids"]),
            "labels": (min(shapes["logits"][1], shapes["table"][0]), shapes["logits"][:1]),
            "places": (shapes["tokens"][1], shapes["tokens"]),
            "pixels": (channels, (batch, *plane)),
            "letters": (20, (words, steps // 8)),
        }

    def __missing__(self, name):
        self[name] = self.made(name)
        return self[name]

    def made(self, name):
        if name in self.indices:
            return torch.randint(int(name == "letters"), *self.indices[name], device="cuda")
        if name == "mask":
            return torch.rand(self.shapes["tokens"], device="cuda") < 0.5
        if name == "hann":
            return torch.hann_window(512, device="cuda")
        if name == "graph":
            ends = torch.stack([self["ids"], self["ids"].flip(0)])
            nodes, weights = self.shapes["table"][0], torch.ones_like(ends[0], dtype=torch.float32)
            return torch.sparse_coo_tensor(ends, weights, (nodes, nodes)).coalesce()
        dtype = torch.bfloat16 if self.is_half and name not in IN_FLOAT32 else torch.float32
        if name in ("host", "pinned"):
            return torch.ones(self.shapes["matrix"], dtype=dtype, pin_memory=name == "pinned")
        tensor = torch.rand(self.shapes[name], dtype=dtype, device="cuda")
        if name in ("square", "squares", "tiny"):  # Symmetric and positive definite.
            side = tensor.shape[-1]
            tensor = (tensor + tensor.mT) / side + 2 * torch.eye(side, device="cuda")
        if name == "image" and self.is_half:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return (tensor * 2 - 1 if name == "grid" else tensor).requires_grad_()


def build(size, *call):
    inputs, code = Inputs(size), compile("/".join(call), "<call>", "eval")

    def step():
        result = eval(code, {}, inputs)
        if getattr(result, "requires_grad", False):
            leaves = [each for each in inputs.values() if getattr(each, "requires_grad", False)]
            torch.autograd.grad(result, leaves, result.detach(), allow_unused=True)

    return step
