"""Calls at the sizes of real training. Each case returns a function and its arguments.

docs/operators.md says how to record them for the installed torch.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from packaging.version import Version
from torch import Tensor, nn
from torch.nn import functional as fn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .traces import figures, run, take_the_workspaces, this_side

RECORDED = Path(__file__).with_name("recorded.json")
RELEASE = ".".join(torch.__version__.split(".")[:2])
BF16, FP16 = torch.bfloat16, torch.float16


def x(*shape, dtype=torch.float32):
    return torch.full(shape, 0.5, dtype=dtype, device="cuda", requires_grad=True)


def half(*shape):
    return x(*shape, dtype=BF16)


def fixed(*shape, dtype=torch.float32):
    return x(*shape, dtype=dtype).detach()


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64, device="cuda")


def mask(*shape):
    return torch.ones(shape, dtype=torch.bool, device="cuda")


def turned(*shape, make=x):
    """With its last two dimensions swapped in memory."""
    whole = make(*shape[:-2], shape[-1], shape[-2])
    return whole.detach().mT.requires_grad_(whole.requires_grad)


def last(*shape):
    """Channels last."""
    return fixed(shape[0], *shape[2:], shape[1]).movedim(-1, 1).requires_grad_()


def gapped(*shape):
    return fixed(*shape, 2)[..., 0].requires_grad_()


def cast(function, dtype=BF16):
    def call(*args):
        with torch.autocast("cuda", dtype):
            return function(*args)

    if isinstance(function, nn.Module):
        function.cuda()
    return call


def then_turned(function):
    """Its gradient arrives with other strides."""

    def call(*args):
        result = function(*args)
        result.register_hook(lambda above: above.mT.contiguous().mT)
        return result

    return call


def inferring(module, *args, **kwargs):
    module.cuda().eval()
    return (torch.no_grad()(lambda: module(*args, **kwargs)),)


def stepping(kind, **options):
    weights = [x(256, 256), x(512, 128), x(256)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = kind(weights, lr=0.1, **options)
    return (lambda: [optimizer.step(), optimizer.step()],)


def clipping(**options):
    weights = [x(1024, 256), x(512, 128), x(256)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return (partial(nn.utils.clip_grad_norm_, weights, 1.0, **options),)


def attention(query, key=None, bias=None, dtype=torch.float32, **options):
    parts = [x(*shape, dtype=dtype) for shape in (query, key or query, key or query)]
    return partial(fn.scaled_dot_product_attention, **options), *parts, bias


def plainly(function, *args):
    return sdpa_kernel(SDPBackend.MATH)(function), *args


def put(source, index, values):
    return source.index_put((index,), values, accumulate=True)


def encoder(**options):
    return nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, **options)


HEADS, SHARED, IMAGES, VOLUMES = (
    (2, 8, 200, 64),
    (2, 2, 200, 64),
    (8, 32, 28, 28),
    (2, 8, 9, 16, 16),
)
CASES = {
    # Products
    "mm of a matrix with gaps": lambda: (torch.mm, gapped(256, 128), x(128, 64)),
    "linear of a turned input": lambda: (nn.Linear(128, 256), turned(8, 64, 128)),
    "linear of a turned input, no bias": lambda: (nn.Linear(128, 256, False), turned(8, 64, 128)),
    "linear under autocast": lambda: (cast(nn.Linear(256, 256)), x(8, 64, 256)),
    "a weight that is used twice": lambda: (
        lambda source, weight: fn.linear(fn.linear(source, weight), weight),
        x(8, 512),
        x(512, 512),
    ),
    "tied embeddings": lambda: (
        lambda words, weight: fn.linear(fn.embedding(words, weight), weight),
        ids(8),
        x(2000, 64),
    ),
    "matmul of a batch": lambda: (torch.matmul, x(8, 64, 128), x(1, 128, 32)),
    "bilinear": lambda: (nn.Bilinear(32, 48, 8), x(256, 32), x(256, 48)),
    "cdist": lambda: (partial(torch.cdist, p=1.0), x(4, 64, 32), x(1, 96, 32)),
    "cdist by products": lambda: (torch.cdist, x(128, 32), x(96, 32)),
    "cdist of many": lambda: (partial(torch.cdist, p=1.0), x(256, 8), x(2048, 8)),
    "pdist of many": lambda: (fn.pdist, x(1500, 4)),
    "pdist": lambda: (fn.pdist, x(64, 32)),
    # Reductions and scans
    "sum of columns": lambda: (partial(torch.sum, dim=0), x(8192, 128)),
    "sum of everything": lambda: (torch.sum, x(2048, 1024)),
    "sum of a mask": lambda: (torch.sum, mask(1024, 256)),
    "any of everything": lambda: (torch.any, mask(4096, 1024)),
    "amax of columns": lambda: (partial(torch.amax, dim=0), x(8192, 128)),
    "var of columns": lambda: (partial(torch.var, dim=0), x(8192, 128)),
    "var_mean": lambda: (partial(torch.var_mean, dim=1), x(512, 256)),
    "argmax of everything": lambda: (torch.argmax, x(2048, 1024)),
    "aminmax of everything": lambda: (torch.aminmax, fixed(2048, 1024)),
    "norm of everything": lambda: (torch.norm, x(2048, 1024)),
    "max of everything": lambda: (torch.max, x(512, 256)),
    "count_nonzero": lambda: (torch.count_nonzero, fixed(512, 256)),
    "logsumexp": lambda: (partial(torch.logsumexp, dim=1), x(512, 256)),
    "cumsum of rows": lambda: (partial(torch.cumsum, dim=1), turned(512, 256)),
    "cumsum of a vector": lambda: (partial(torch.cumsum, dim=0), x(500_000)),
    "cumsum of a mask": lambda: (partial(torch.cumsum, dim=1), mask(512, 256)),
    "cummax": lambda: (partial(torch.cummax, dim=1), turned(512, 256)),
    "logcumsumexp": lambda: (partial(torch.logcumsumexp, dim=1), turned(512, 256, make=fixed)),
    "renorm": lambda: (torch.renorm, fixed(512, 256), 2, 0, 1.0),
    # Sorting
    "sort of short rows": lambda: (torch.sort, x(512, 256)),
    "sort of long rows": lambda: (torch.sort, x(16, 32_000)),
    "sort of many long rows": lambda: (torch.sort, fixed(160, 5000)),
    "sort of long columns": lambda: (partial(torch.sort, dim=0), fixed(8000, 16)),
    "sort of a vector": lambda: (torch.sort, x(500_000)),
    "sort of whole numbers": lambda: (torch.sort, ids(500_000)),
    "sort of 16-bit rows": lambda: (torch.sort, half(16, 32_000)),
    "topk of short rows": lambda: (torch.topk, x(4096, 64), 2),
    "topk of long rows": lambda: (torch.topk, x(16, 32_000), 50),
    "topk of a vector": lambda: (torch.topk, x(500_000), 10_000),
    "topk of turned rows": lambda: (torch.topk, turned(512, 64), 2),
    "kthvalue": lambda: (torch.kthvalue, turned(512, 256), 2),
    "median": lambda: (torch.median, fixed(512, 256)),
    "median of rows": lambda: (torch.median, x(512, 256), 0),
    "mode": lambda: (torch.mode, fixed(256, 512), 0),
    "searchsorted": lambda: (torch.searchsorted, fixed(1000), turned(512, 256, make=fixed)),
    "bucketize": lambda: (torch.bucketize, turned(512, 256, make=fixed), fixed(1000)),
    "isin": lambda: (torch.isin, ids(512, 256), ids(4)),
    "randperm": lambda: (partial(torch.randperm, 200_000, device="cuda"),),
    "multinomial": lambda: (torch.multinomial, fixed(16, 32_000), 1),
    "multinomial of several": lambda: (torch.multinomial, fixed(16, 32_000), 8),
    "multinomial with replacement": lambda: (torch.multinomial, fixed(16, 32_000), 8, True),
    # Indexing
    "index of rows": lambda: (Tensor.__getitem__, x(1000, 64), ids(20_000)),
    "index of a few rows": lambda: (Tensor.__getitem__, x(1000, 64), ids(500)),
    "index of columns": lambda: (lambda t, i: t[:, i], x(64, 1000), ids(8000)),
    "index of elements": lambda: (lambda t, i, j: t[i, j], x(512, 256), ids(400, 1), ids(1, 300)),
    "index apart": lambda: (lambda t, i: t[i, :, i], x(64, 32, 64), ids(8000)),
    "index by int32": lambda: (Tensor.__getitem__, x(1000, 64), ids(20_000).int()),
    "index_put": lambda: (lambda t, i, v: t.index_put((i,), v), x(1000, 64), ids(900), x(900, 64)),
    "index_put that adds": lambda: (put, x(1000, 64), ids(20_000), x(64)),
    "index_select": lambda: (torch.index_select, x(1000, 64), 0, ids(20_000)),
    "index_add": lambda: (torch.index_add, x(1000, 64), 0, ids(20_000), x(20_000, 64)),
    "index_reduce": lambda: (torch.index_reduce, x(999, 64), 0, ids(5000), x(5000, 64), "mean"),
    "gather": lambda: (torch.gather, x(512, 1000), 1, ids(512, 8)),
    "scatter": lambda: (torch.scatter, x(512, 1000), 1, ids(512, 8), x(512, 8)),
    "scatter_reduce": lambda: (
        torch.scatter_reduce,
        x(99, 64),
        0,
        ids(999, 64),
        x(999, 64),
        "mean",
    ),
    "take": lambda: (torch.take, x(512, 256), ids(1000)),
    "masked_scatter": lambda: (
        torch.masked_scatter,
        fixed(512, 256),
        mask(512, 1),
        fixed(512, 256),
    ),
    "embedding": lambda: (nn.Embedding(5000, 64), ids(8, 128)),
    "embedding of turned ids": lambda: (nn.Embedding(5000, 64), turned(8, 128, make=ids)),
    "embedding of many ids": lambda: (nn.Embedding(5000, 64), ids(32, 512)),
    "embedding of a few words": lambda: (nn.Embedding(50, 64), ids(32, 512)),
    "embedding by frequency": lambda: (nn.Embedding(5000, 64, scale_grad_by_freq=True), ids(999)),
    "embedding_bag": lambda: (nn.EmbeddingBag(5000, 64), ids(512, 32)),
    "embedding_bag of sums": lambda: (nn.EmbeddingBag(5000, 64, mode="sum"), ids(512, 32)),
    "embedding_bag of maxima": lambda: (nn.EmbeddingBag(5000, 64, mode="max"), ids(512, 32)),
    "one_hot": lambda: (fn.one_hot, ids(512), 1000),
    "cat": lambda: (lambda *parts: torch.cat(parts, 1), x(512, 256), turned(512, 64), half(512, 8)),
    "roll": lambda: (torch.roll, x(8, 28, 28, 32), (3, 3), (1, 2)),
    "roll of a turned input": lambda: (torch.roll, turned(512, 256), 3, 1),
    "repeat_interleave": lambda: (torch.repeat_interleave, x(512, 256), 4, 1),
    "embedding of a few words in 16 bits": lambda: (nn.Embedding(50, 64, dtype=BF16), ids(32, 512)),
    "tril_indices": lambda: (partial(torch.tril_indices, 256, 256, device="cuda"),),
    "windows": lambda: (Tensor.unfold, x(64, 2000), 1, 16, 8),
    # Element by element
    "dropout": lambda: (fn.dropout, x(512, 256)),
    "logsigmoid": lambda: (fn.logsigmoid, x(512, 256)),
    "maximum": lambda: (torch.maximum, x(512, 256), x(512, 256)),
    "isinf": lambda: (torch.isinf, fixed(512, 256)),
    "isfinite": lambda: (torch.isfinite, fixed(512, 256)),
    "bernoulli": lambda: (torch.bernoulli, half(512, 256)),
    "softmax": lambda: (torch.softmax, turned(512, 256), 1),
    "log_softmax": lambda: (then_turned(fn.log_softmax), turned(512, 256), 1),
    "softmax from float16": lambda: (torch.softmax, x(512, 256, dtype=FP16), 1, torch.float32),
    "log_softmax from float16": lambda: (
        fn.log_softmax,
        x(512, 256, dtype=FP16),
        1,
        3,
        torch.float,
    ),
    # Normalisation
    "layer_norm": lambda: (then_turned(nn.LayerNorm(256).cuda()), turned(512, 256)),
    "layer_norm in 16 bits": lambda: (nn.LayerNorm(256, dtype=BF16), half(512, 256)),
    "layer_norm of many rows": lambda: (nn.LayerNorm(16), x(100_000, 16)),
    "rms_norm": lambda: (then_turned(fn.rms_norm), turned(512, 256), [256], x(256)),
    "rms_norm in 16 bits": lambda: (nn.RMSNorm(256, dtype=BF16), half(512, 256)),
    "rms_norm under autocast": lambda: (cast(fn.rms_norm), half(512, 256), [256]),
    "group_norm": lambda: (nn.GroupNorm(8, 32), x(*IMAGES)),
    "group_norm in 16 bits": lambda: (nn.GroupNorm(8, 32, dtype=BF16), half(*IMAGES)),
    "group_norm, channels last": lambda: (nn.GroupNorm(8, 32), last(*IMAGES)),
    "batch_norm": lambda: (nn.BatchNorm2d(32), x(*IMAGES)),
    "batch_norm of a turned input": lambda: (nn.BatchNorm2d(32), turned(*IMAGES)),
    "batch_norm in 16 bits": lambda: (nn.BatchNorm2d(32, dtype=BF16), half(*IMAGES)),
    "batch_norm, channels last": lambda: (nn.BatchNorm2d(32), last(*IMAGES)),
    "batch_norm, frozen": lambda: (nn.BatchNorm2d(32).eval(), x(*IMAGES)),
    "batch_norm of rows": lambda: (nn.BatchNorm1d(256), x(2048, 256)),
    "batch_norm of a few rows": lambda: (nn.BatchNorm1d(256), x(64, 256)),
    "batch_norm of 16-bit rows": lambda: (nn.BatchNorm1d(256), half(2048, 256)),
    "instance_norm": lambda: (nn.InstanceNorm2d(32, affine=True), x(*IMAGES)),
    "weight_norm": lambda: (torch._weight_norm, x(512, 256), x(512, 1)),
    # Images
    "max_pool2d": lambda: (fn.max_pool2d, turned(*IMAGES), 2),
    "max_pool2d, channels last": lambda: (fn.max_pool2d, last(*IMAGES), 2),
    "max_pool3d": lambda: (fn.max_pool3d, turned(*VOLUMES), 2),
    "avg_pool2d": lambda: (fn.avg_pool2d, turned(*IMAGES), 2),
    "avg_pool3d": lambda: (fn.avg_pool3d, last(*VOLUMES), 2),
    "avg_pool3d in 16 bits": lambda: (fn.avg_pool3d, half(*VOLUMES), 2),
    "adaptive_avg_pool2d": lambda: (then_turned(fn.adaptive_avg_pool2d), turned(*IMAGES), 7),
    "adaptive_avg_pool3d": lambda: (then_turned(fn.adaptive_avg_pool3d), last(*VOLUMES), 4),
    "adaptive_max_pool2d": lambda: (fn.adaptive_max_pool2d, last(*IMAGES), 7),
    "adaptive_max_pool3d": lambda: (fn.adaptive_max_pool3d, last(*VOLUMES), 4),
    "max_unpool2d": lambda: (fn.max_unpool2d, last(*IMAGES), ids(*IMAGES), 2),
    "nearest": lambda: (then_turned(fn.interpolate), turned(*IMAGES), 56),
    "nearest, channels last": lambda: (fn.interpolate, last(*IMAGES), 56),
    "nearest in three dimensions": lambda: (fn.interpolate, last(*VOLUMES), 20),
    "bilinear upsampling": lambda: (then_turned(nn.Upsample(56, mode="bilinear")), turned(*IMAGES)),
    "bilinear, channels last": lambda: (nn.Upsample(56, mode="bilinear"), last(*IMAGES)),
    "bicubic, channels last": lambda: (nn.Upsample(56, mode="bicubic"), last(*IMAGES)),
    "trilinear, channels last": lambda: (nn.Upsample(20, mode="trilinear"), last(*VOLUMES)),
    "reflection padding": lambda: (then_turned(nn.ReflectionPad2d(2)), last(*IMAGES)),
    "replication padding": lambda: (then_turned(nn.ReplicationPad2d(2)), last(*IMAGES)),
    "unfold": lambda: (then_turned(fn.unfold), last(*IMAGES), 3),
    "pixel_shuffle": lambda: (fn.pixel_shuffle, last(*IMAGES), 2),
    "grid_sample": lambda: (fn.grid_sample, x(*IMAGES), x(8, 20, 20, 2)),
    # Losses
    "cross_entropy": lambda: (fn.cross_entropy, x(512, 1000), ids(512)),
    "cross_entropy of turned scores": lambda: (fn.cross_entropy, turned(8, 999, 64), ids(8, 64)),
    "cross_entropy under autocast": lambda: (cast(fn.cross_entropy), half(512, 1000), ids(512)),
    "nll_loss": lambda: (fn.nll_loss, turned(512, 1000), ids(512)),
    "nll_loss of images": lambda: (fn.nll_loss, last(*IMAGES).detach(), ids(8, 28, 28)),
    "mse_loss": lambda: (fn.mse_loss, x(512, 256), fixed(512, 256)),
    "huber_loss": lambda: (fn.huber_loss, x(512, 256), fixed(512, 256)),
    "binary_cross_entropy": lambda: (fn.binary_cross_entropy, x(512, 256), fixed(512, 256)),
    "with logits": lambda: (nn.BCEWithLogitsLoss(), x(512, 256), fixed(512, 256)),
    "with weighted logits": lambda: (
        nn.BCEWithLogitsLoss(pos_weight=fixed(9)),
        x(999, 9),
        fixed(999, 9),
    ),
    "soft_margin_loss": lambda: (fn.soft_margin_loss, x(512, 256), fixed(512, 256)),
    "multi_margin_loss": lambda: (fn.multi_margin_loss, x(4096, 10), ids(4096)),
    "multilabel_margin_loss": lambda: (fn.multilabel_margin_loss, x(4096, 10), ids(4096, 10)),
    # Attention
    "flash attention": lambda: attention(HEADS, dtype=BF16, dropout_p=0.1),
    "flash attention, grouped": lambda: attention(HEADS, SHARED, dtype=BF16, enable_gqa=True),
    "flash attention, one query": lambda: attention((2, 8, 1, 64), (2, 8, 2048, 64), dtype=BF16),
    "flash attention, few heads": lambda: attention((1, 2, 1024, 64), dtype=BF16),
    "efficient attention": lambda: attention(HEADS),
    "efficient attention, dropout": lambda: attention(HEADS, dropout_p=0.1),
    "efficient attention, masked": lambda: attention(HEADS, bias=mask(200, 200), dtype=BF16),
    "efficient attention, wide": lambda: attention(
        (2, 2, 200, 256), bias=mask(200, 200), dtype=BF16
    ),
    "efficient attention, 128 wide": lambda: attention(
        (2, 2, 200, 128), bias=mask(200, 200), dtype=BF16
    ),
    "efficient attention, wide float32": lambda: attention((2, 2, 200, 256)),
    "efficient attention, 96 wide": lambda: attention((2, 2, 200, 96)),
    "efficient attention, learned bias": lambda: attention(HEADS, bias=x(1, 8, 200, 200)),
    "grouped attention in float32": lambda: attention(HEADS, SHARED, enable_gqa=True),
    "grouped attention, masked": lambda: attention(
        HEADS, SHARED, mask(200, 200), BF16, enable_gqa=True
    ),
    "attention on three dimensions": lambda: attention(HEADS[1:], dtype=BF16),
    "attention on three dimensions, masked": lambda: attention(HEADS[1:], bias=mask(8, 200, 200)),
    "plain attention": lambda: plainly(*attention(HEADS, bias=mask(200, 200))),
    "encoder": lambda: (encoder(), x(8, 100, 128)),
    "encoder in inference": lambda: inferring(encoder(), fixed(8, 100, 128)),
    "encoder in inference, norm first": lambda: inferring(
        encoder(norm_first=True, activation="gelu"), fixed(8, 100, 128)
    ),
    "encoder in inference, masked": lambda: inferring(
        encoder(), fixed(8, 100, 128), src_key_padding_mask=~mask(8, 100)
    ),
    "self-attention in inference": lambda: inferring(
        encoder().self_attn, *[fixed(8, 100, 128)] * 3
    ),
    # Cells
    "lstm cell": lambda: (nn.LSTMCell(128, 256), x(64, 128)),
    "lstm cell under autocast": lambda: (cast(nn.LSTMCell(128, 256)), x(64, 128)),
    "gru cell": lambda: (nn.GRUCell(128, 256), x(64, 128), x(64, 256)),
    "gru cell of many rows": lambda: (nn.GRUCell(32, 64), x(2000, 32)),
    "lstm cell of many rows": lambda: (nn.LSTMCell(32, 64), x(2000, 32)),
    "gru cell, no bias": lambda: (nn.GRUCell(128, 256, False), x(64, 128)),
    # Optimizers
    "sgd": lambda: stepping(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "adamw": lambda: stepping(torch.optim.AdamW),
    "fused adamw": lambda: stepping(torch.optim.AdamW, fused=True),
    "capturable adam": lambda: stepping(torch.optim.Adam, capturable=True),
    "capturable adam, one by one": lambda: stepping(
        torch.optim.Adam, capturable=True, foreach=False
    ),
    "capturable rmsprop": lambda: stepping(torch.optim.RMSprop, capturable=True),
    "capturable nadam": lambda: stepping(torch.optim.NAdam, capturable=True),
    "adagrad": lambda: stepping(torch.optim.Adagrad),
    "fused sgd": lambda: stepping(torch.optim.SGD, momentum=0.9, fused=True),
    "fused adam": lambda: stepping(torch.optim.Adam, fused=True),
    "unscaling": lambda: (
        torch._amp_foreach_non_finite_check_and_unscale_,
        [fixed(999)],
        fixed(1),
        fixed(1),
    ),
    "rescaling": lambda: (torch._amp_update_scale_, fixed(1), ids(1).int(), fixed(1), 2.0, 0.5, 9),
    "clipping": clipping,
    "foreach_max": lambda: (torch._foreach_max, [fixed(1024, 256), fixed(256)]),
}


def trace(side, name):
    with side.session():
        take_the_workspaces()
        function, *args = CASES[name]()
        return run(side, function, args, {})


def summary(rows):
    """For forward and backward: the peak, and what is left."""
    assert not any("error" in row for row in rows), rows
    return [figure for row in rows for figure in figures(row["trace"])]


def recorded():
    """For each case and release of torch, its summary on the virtual GPU."""
    return {
        name: {release: row for releases, row in rows.items() for release in releases.split()}
        for name, rows in json.loads(RECORDED.read_text()).items()
    }


def record():
    if not torch.cuda.is_available():
        sys.exit("this needs the virtual GPU")
    known, lines = recorded(), []
    with this_side() as side:
        for name in CASES:
            rows, alike, passes = known.get(name, {}), {}, trace(side, name)
            if "error" in passes[-1]:
                print(f"torch {RELEASE} cannot run {name!r}: {passes[-1]['error']}")
            else:
                rows[RELEASE] = summary(passes)
            for release, row in sorted(rows.items(), key=lambda pair: Version(pair[0])):
                alike.setdefault(tuple(row), []).append(release)
            lines.append(json.dumps({name: {" ".join(v): k for k, v in alike.items()}})[1:-1])
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
