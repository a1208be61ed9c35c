"""Three trainings, and edits that users make to them. A card says which are slower or larger.

A case is a model and its options, as in `gpt/compile+graphs`. Without its last option, it is
what the edit is compared with.
"""

import itertools
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.utils.checkpoint import checkpoint

#: These are read when CUDA starts.
ENVIRON = {
    "blocking": {"CUDA_LAUNCH_BLOCKING": "1"},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "unsplit": {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32"},
    "rounded": {"PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:4"},
    "deterministic": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
}
BACKENDS = {"math": "MATH", "efficient": "EFFICIENT_ATTENTION", "flash": "FLASH_ATTENTION"}
TOKENS = 1024


class Block(nn.Module):
    def __init__(self, width, has, attend):
        super().__init__()
        self.has, self.attend = has, attend
        self.norms = nn.ModuleList(
            (nn.RMSNorm if "rms" in has else nn.LayerNorm)(width) for _ in "ab"
        )
        parts = 3 if "split-qkv" in has else 1
        self.qkv = nn.ModuleList(nn.Linear(width, 3 * width // parts) for _ in range(parts))
        self.out, inner = nn.Linear(width, width), 4 * width - 3 * ("odd-width" in has)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        normed = self.norms[0](x)
        qkv = [each for layer in self.qkv for each in layer(normed).split(x.shape[-1], -1)]
        attended = self.attend(*(each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in qkv))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        inner = self.up(self.norms[1](x))
        if "own-gelu" in self.has:
            inner = 0.5 * inner * (1 + torch.tanh(0.7979 * (inner + 0.044715 * inner.pow(3))))
        else:
            inner = F.gelu(inner)
        x = x + F.dropout(self.down(inner), 0.1 * ("dropout" in self.has))
        if "layer-sync" in self.has:
            x.detach().mean().item()
        return x


def attention(has):
    def allows(batch, head, query, key):
        return (query >= key) & (query - key < (128 if "window" in has else TOKENS))

    if "flex" in has:
        blocks = flex_attention.create_block_mask(allows, None, None, TOKENS, TOKENS, "cuda")
        compiled = torch.compile(flex_attention.flex_attention)
        return lambda *qkv: compiled(*qkv, block_mask=blocks)
    if not has & {"mask", "by-hand"}:
        return lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)
    mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device="cuda").tril()
    if "mask" in has:
        return lambda *qkv: F.scaled_dot_product_attention(*qkv, mask)
    return lambda q, k, v: (q @ k.mT / 8).masked_fill(~mask, -1e4).softmax(-1) @ v


class Gpt(nn.Module):
    def __init__(self, has):
        super().__init__()
        words, attend = 16384 + ("odd-words" in has), attention(has)
        self.has, self.embed, self.head = has, nn.Embedding(words, 768), nn.Linear(768, words)
        self.blocks = nn.ModuleList(Block(768, has, attend) for _ in range(4))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in self.has else block(x)
        return self.head(x).flatten(0, 1)


def gpt(has):
    tokens = torch.randint(16384, (16, TOKENS))
    return Gpt(has), tokens, tokens.flatten()


def resnet(has):
    import torchvision

    norm = (lambda width: nn.GroupNorm(32, width)) if "group-norm" in has else None
    model = torchvision.models.resnet18(norm_layer=norm)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and "reflect" in has:
            layer.padding_mode = "reflect"
        if isinstance(layer, nn.ReLU):
            layer.inplace = "copying-relu" not in has
        if isinstance(layer, nn.BatchNorm2d) and "frozen-norm" in has:
            layer.eval()
    layout = torch.contiguous_format if "nchw" in has else torch.channels_last
    images = torch.ones(256, 3, 224, 224).contiguous(memory_format=layout)
    return model.to(memory_format=layout), images, torch.arange(256)


def mlp(has):
    def block():
        norm = [nn.LayerNorm(256)] * ("norm" in has)
        return nn.Linear(256, 256), *norm, nn.ReLU(), *[nn.Dropout(0.1)] * ("dropout" in has)

    model = nn.Sequential(*(layer for _ in range(6) for layer in block()), nn.Linear(256, 64))
    return model, torch.randn(64, 256), torch.arange(64)


def optimizer_of(model, has):
    weights = list(model.parameters())
    if "sgd" in has:
        return torch.optim.SGD(weights, 1e-5, momentum=0.9)
    if "adafactor" in has:
        return torch.optim.Adafactor(weights, 1e-5)
    options = {"fused": {"fused": True}, "for-loop": {"foreach": False}}
    options |= {"amsgrad": {"amsgrad": True}, "capturable": {"capturable": True}}
    chosen = {key: value for name in has & set(options) for key, value in options[name].items()}
    groups = [{"params": [each]} for each in weights] if "groups" in has else weights
    return torch.optim.AdamW(groups, 1e-5, **chosen)


def feeding(inputs, targets, has):
    """What gives each step its batch on the card."""
    if "loader" in has:
        rows = torch.utils.data.TensorDataset(inputs.cuda(), targets.cuda())
        return lambda: next(iter(torch.utils.data.DataLoader(rows, len(rows))))
    if not has & {"host", "pinned", "pinning", "prefetch"}:
        inputs, targets = inputs.cuda(), targets.cuda()
        if "new-shapes" in has:
            sizes = itertools.cycle(range(len(inputs), len(inputs) // 2, -1))
            return lambda: (inputs[: (size := next(sizes))], targets[:size])
        return lambda: (inputs, targets)
    targets, inputs = targets.cuda(), inputs if has & {"host", "pinning"} else inputs.pin_memory()
    if "prefetch" not in has:
        source = inputs.pin_memory if "pinning" in has else lambda: inputs
        return lambda: (source().to("cuda", non_blocking="host" not in has), targets)
    side, ahead = torch.cuda.Stream(), [inputs.cuda()]

    def prefetching():
        torch.cuda.current_stream().wait_stream(side)
        ahead[0].record_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            ahead.append(inputs.to("cuda", non_blocking=True))
        return ahead.pop(0), targets

    return prefetching


def loss_of(logits, targets, has):
    if "one-hot" in has:
        return -(F.one_hot(targets, logits.shape[1]) * logits.log_softmax(-1)).sum(-1).mean()
    if "filtered" in has:
        logits, targets = logits[targets >= 0], targets[targets >= 0]
    return F.cross_entropy(logits, targets, label_smoothing=0.1 * ("smoothing" in has))


def settings(stack, has):
    """Each lasts for one step, so that no case changes the next."""
    flags = {"benchmark": "benchmark" in has, "deterministic": "deterministic" in has}
    stack.enter_context(torch.backends.cudnn.flags("no-cudnn" not in has, **flags))
    for name in has & set(BACKENDS):
        stack.enter_context(sdpa_kernel(getattr(SDPBackend, BACKENDS[name])))
    if "anomaly" in has:
        stack.enter_context(torch.autograd.set_detect_anomaly(True))
    if "offload" in has:
        stack.enter_context(torch.autograd.graph.save_on_cpu(pin_memory=True))
    if "tf32" in has:
        torch.set_float32_matmul_precision("high")
        stack.callback(torch.set_float32_matmul_precision, "highest")
    if "deterministic" in has:
        torch.use_deterministic_algorithms(True)
        stack.callback(torch.use_deterministic_algorithms, False)


def afterwards(model, average, loss, has):
    weights = [each.detach() for each in model.parameters()]
    if "item" in has:
        loss.item()
    if "norms" in has:
        for each in weights:
            each.norm().item()
    if "flush" in has:
        torch.cuda.empty_cache()
    if "average" in has:
        torch._foreach_lerp_(average, weights, 0.01)
    if has & {"average-loop", "average-host"}:
        for mean, weight in zip(average, weights, strict=True):
            mean.mul_(0.99).add_(weight.to(mean.device), alpha=0.01)


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda held=step: graph.replay()


def before(name):
    model, _, options = name.rpartition("/")
    return f"{model}/{options.rpartition('+')[0]}"


def environ(name):
    options = name.rpartition("/")[2].split("+")
    return {key: value for each in options for key, value in ENVIRON.get(each, {}).items()}


def build(kind, options=""):
    has = set(options.split("+"))
    model, inputs, targets = {"gpt": gpt, "resnet": resnet, "mlp": mlp}[kind](has)
    model.to("cuda", torch.bfloat16 if "pure" in has else None)
    batch, optimizer, average = feeding(inputs, targets, has), optimizer_of(model, has), None
    if any(name.startswith("average") for name in has):
        place = "cpu" if "average-host" in has else "cuda"
        average = [each.detach().to(place, copy=True) for each in model.parameters()]
    forward = torch.jit.script(model) if "script" in has else model
    if "compile" in has:
        forward = torch.compile(model, mode="reduce-overhead" if "graphs" in has else None)
    is_mixed = not has & {"fp32", "tf32", "pure"} and (kind != "mlp" or has & {"bf16", "fp16"})
    dtype = torch.float16 if "fp16" in has else torch.bfloat16
    scaler = torch.amp.GradScaler(enabled="fp16" in has)
    pieces = 8 if "eighths" in has else 2 if "halves" in has else 1

    def step():
        optimizer.zero_grad(set_to_none="zeroing" not in has)
        with ExitStack() as stack:
            settings(stack, has)
            for inputs, targets in zip(*(each.chunk(pieces) for each in batch()), strict=True):
                with torch.autocast("cuda", dtype, bool(is_mixed), "captured" not in has):
                    loss = loss_of(forward(inputs), targets, has)
                scaler.scale(loss).backward()
        if "clip" in has:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        afterwards(model, average, loss, has)

    return captured(step) if "captured" in has else step


_ANY = """same item norms flush anomaly blocking deterministic fused for-loop groups sgd clip fp16
    smoothing average average-loop halves eighths capturable capturable+captured compile
    compile+graphs"""
_EDITS = {
    "gpt": """fp32 fp32+tf32 pure math efficient flash mask by-hand flex flex+window rms split-qkv
        odd-width odd-words own-gelu dropout layer-sync checkpoint offload one-hot filtered amsgrad
        adafactor zeroing average-host expandable unsplit rounded""",
    "resnet": """fp32 nchw fp32+nchw no-cudnn benchmark group-norm reflect copying-relu frozen-norm
        host pinned pinning prefetch new-shapes new-shapes+benchmark new-shapes+expandable""",
    "mlp": "bf16 norm dropout script loader one-hot filtered host pinned pinning zeroing adafactor",
}
CASES = [
    f"{kind}/{options}"
    for kind, edits in _EDITS.items()
    for options in ("", *_ANY.split(), *edits.split())
]
