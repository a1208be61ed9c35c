"""The steps whose times were published, as ../shared/data/gpu-times/README.md describes them."""

import json
import math
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn import functional as F

DEVICE = "cuda"


def timm_step(row):
    import timm

    timm.layers.set_fused_attn(row["fused_attn"] == "1")
    layout = torch.channels_last if row["layout"] == "nhwc" else torch.contiguous_format
    model = timm.create_model(row["model"]).to(DEVICE, memory_format=layout)
    batch, side = int(row["batch_size"]), int(row["img_size"])
    images = torch.randn(batch, 3, side, side, device=DEVICE).contiguous(memory_format=layout)
    model.train(row["mode"] == "train")
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, nesterov=True, foreach=False)

    @torch.no_grad()
    @torch.autocast(DEVICE, torch.float16)
    def infer():
        model(images)

    def train():
        with torch.autocast(DEVICE, torch.float16):
            scores = model(images)
            targets = torch.randint(scores.shape[1], (batch,), device=DEVICE)
            F.cross_entropy(scores, targets).backward()
        optimizer.step()

    return train if model.training else infer


def transformers_step(row):
    import transformers

    kind = getattr(transformers, row["model_class"])
    config = kind.config_class(**json.loads(row["config"]), attn_implementation="eager")
    model, batch = kind(config).to(DEVICE).train(row["mode"] == "train"), int(row["batch_size"])
    if "seq_len" in row:
        inputs = torch.ones(batch, int(row["seq_len"]), dtype=torch.long, device=DEVICE)
    else:
        inputs = torch.randn(batch, 3, int(row["img_size"]), int(row["img_size"]), device=DEVICE)

    def step():
        with torch.set_grad_enabled(model.training):
            logits = model(inputs)[0]
            if model.training:
                F.cross_entropy(logits.flatten(0, 1), inputs.flatten()).backward()

    return step


class WrittenOutNorm(nn.LayerNorm):
    def forward(self, x):
        deviation = torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + self.eps)
        return self.weight * ((x - x.mean(-1, keepdim=True)) / deviation) + self.bias


class WrittenOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


class Block(nn.Module):
    def __init__(self, norm, gelu, is_fused, width=768, length=1024):
        super().__init__()
        self.norms = nn.ModuleList([norm(width), norm(width)])
        sizes = [3 * width] if is_fused else [width] * 3
        self.projections = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width))
        self.register_buffer("future", torch.ones(length, length, dtype=torch.bool).triu(1))

    def attend(self, x):
        heads = [p(x).unflatten(2, (-1, 64)).transpose(1, 2) for p in self.projections]
        if len(heads) == 1:
            parts = heads[0].chunk(3, 1)
            return F.scaled_dot_product_attention(*parts, dropout_p=0.1, is_causal=True)
        scores = (heads[0] @ heads[1].mT).masked_fill_(self.future, -math.inf)
        return F.dropout((scores / 8).softmax(-1), 0.1) @ heads[2]

    def forward(self, x):
        x = x + F.dropout(self.out(self.attend(self.norms[0](x)).transpose(1, 2).flatten(2)), 0.1)
        return x + F.dropout(self.mlp(self.norms[1](x)), 0.1)


@contextmanager
def matmul_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def gpt_step(row):
    is_manual = row["norm_gelu"] == "manual"
    norm = WrittenOutNorm if is_manual else nn.LayerNorm
    gelu = WrittenOutGelu() if is_manual else nn.GELU("tanh")
    blocks = (Block(norm, gelu, row["attention"] == "sdpa") for _ in range(12))
    body = nn.Sequential(nn.Dropout(0.1), *blocks, norm(768), nn.Linear(768, 50257, bias=False))
    model = nn.ModuleList([nn.Embedding(50257, 768), nn.Embedding(1024, 768), body])
    model.to(DEVICE, torch.bfloat16 if row["precision"] == "bf16" else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=row["adamw"] == "fused" or None)
    batch = torch.ones(int(row["batch_size"]), int(row["seq_len"]), dtype=torch.long)

    @matmul_precision("highest" if row["precision"] == "fp32" else "high")
    def step():
        optimizer.zero_grad()
        tokens, targets = batch.to(DEVICE), batch.to(DEVICE)
        embedded = model[0](tokens) + model[1](torch.arange(tokens.shape[1], device=DEVICE))
        F.cross_entropy(body(embedded).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()

    return step


#: By file: what builds the step of a row.
BUILDERS = {
    "gpt2-changes": gpt_step,
    "language-models": transformers_step,
    "small-batches": transformers_step,
    "timm": timm_step,
}
