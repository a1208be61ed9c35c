"""Seeded random graphs, in which tensors and weights are used several times, in several layouts.

Prints each one's source, the most bytes that it requests, what it leaves, and what is named.

python -m data.operators.graphs FIRST_SEED COUNT
"""

import json
import random
import sys
import warnings

import torch
from torch.nn import functional as fn
from torch.utils.checkpoint import checkpoint

from .traces import figures, run, take_the_workspaces, this_side

N = 48
#: Each makes a cube from the cubes a and b. There are also a weight w, a bias v and indices i.
LINES = """
    a + b; a - b; a * b; a / b; a * 2 + 1; -a; a + v; a * v; a * w; a / v[:, None]; a ** 2; 1 - a
    a.mT; a.transpose(0, 1); a.permute(2, 0, 1); a.contiguous(); a.clone(); a.detach() + b
    a.reshape(-1).view(N, N, N); a.flatten(0, 1).t().reshape(N, N, N); a[:, :1].expand(N, N, N)
    fn.linear(a, w); fn.linear(a, w, v); fn.linear(a, w.t()); a @ w; w @ a; a @ b; a @ b.mT
    torch.einsum('bij,bkj->bik', a, b); torch.einsum('bij,jk->bki', a, w); torch.baddbmm(a, a, b)
    fn.embedding(i, w); w[i]; a[i[0]]; a[:, i[0]]; a.index_select(1, i[0]); a.flip(1); a.roll(1, 2)
    a.gather(2, i[None].expand(N, N, N)); a.index_add(0, i[0], b); a.scatter_add(2, i[..., None], b)
    a.relu(); a.tanh(); a.sigmoid(); fn.gelu(a); fn.silu(a); a.exp(); a.abs(); a.sqrt(); a.rsqrt()
    a.clamp(0, 1); a.log(); fn.softplus(a); fn.leaky_relu(a); fn.elu(a); fn.mish(a); a.sin()
    (a + 1).relu_(); (a * 2).add_(b); (a * 2).mul_(b); fn.silu(a + 1, True); (a + 1).div_(2)
    a.softmax(-1); a.softmax(1); a.log_softmax(-1); fn.normalize(a, dim=-1); a.cumsum(1)
    fn.layer_norm(a, (N,), v, v); fn.layer_norm(a, (N, N)); fn.rms_norm(a, (N,), v)
    fn.group_norm(a, 4, v, v); fn.dropout(a, 0.1); fn.dropout1d(a, 0.1); fn.prelu(a, v)
    a - a.mean(-1, True); a / a.sum(1, True); a * a.var(-1, keepdim=True); a / a.std(0); a - a.max()
    a - a.amax(-1, True); a - a.max(1, True)[0]; a / a.norm(dim=-1, keepdim=True); a + b.sum()
    a * fn.mse_loss(a, b); a * fn.l1_loss(a, b); a + fn.cross_entropy(a, i); a * fn.kl_div(a, b)
    a * fn.cosine_similarity(a, b); a * fn.smooth_l1_loss(a, b); a - a.logsumexp(-1, True)
    torch.where(a > 0, a, b); a.masked_fill(i > 0, 0); a * (b > 0); torch.maximum(a, b); a.tril()
    torch.lerp(a, b, 0.5); torch.addcmul(a, a, b); a.float(); a.half().float(); a.to(b.dtype)
    torch.cat([a[:, :8], b[:, 8:]], 1); torch.cat(a.chunk(2, -1)[::-1], -1); a[:1].repeat(N, 1, 1)
    torch.stack(a.unbind(1)); torch.stack([a, b]).mean(0); fn.pad(a[..., 1:], (1, 0))
    fn.glu(torch.cat([a, b], -1)); a[:, ::2].repeat_interleave(2, 1); put(a, b); put(a.mT, v)
    checkpoint(torch.mul, a, b, use_reentrant=False); checkpoint(lambda x: x.sin() @ w, a, use_reentrant=False)
    fn.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True)[0]
    torch.view_as_real(torch.view_as_complex(a.float().reshape(N, N, -1, 2).contiguous()) * 1j).flatten(2)
"""  # noqa: E501
LINES = [each.strip() for each in LINES.strip().replace("\n", ";").split(";")]
#: How the result `y` is derived.
ENDS = (
    "y.sum().backward()",
    "y.square().mean().backward()",
    "y.mean().backward(retain_graph=True); y.sin().sum().backward()",
    "torch.autograd.grad(y.square().sum(), (x0, w), allow_unused=True)",
    "g = torch.autograd.grad(y.square().sum(), (x0, w), create_graph=True, allow_unused=True)\n"
    "sum(each.square().sum() for each in (*g, y) if each is not None).backward()",
)


def put(target, part):
    result = target.clone()
    result[:, 1] = part[:, 0] if part.dim() > 1 else part
    return result


def source(dice):
    count = dice.randint(1, 5)
    lines = [f"with torch.autocast('cuda', torch.bfloat16, {dice.random() < 0.3}):"]
    for n in range(count):
        a, b = dice.choice([n, dice.randint(0, n)]), dice.randint(0, n)
        lines.append(f"    a, b = x{a}, x{b}; x{n + 1} = {dice.choice(LINES)}")
    lines.append(f"y = x{count} * x{dice.randint(0, count)}")
    lines.append(f"del a, b, {', '.join(f'x{n + 1}' for n in range(count))}")
    return "\n".join([*lines, dice.choice(ENDS)])


def trace(side, text):
    with side.session():
        take_the_workspaces()
        names = {"torch": torch, "fn": fn, "checkpoint": checkpoint, "put": put, "N": N}
        names["i"] = torch.zeros(N, N, dtype=torch.int64).cuda()
        for name, shape in {"x0": (N, N, N), "w": (N, N), "v": (N,)}.items():
            names[name] = torch.full(shape, 0.5, device="cuda", requires_grad=True)
        (row,) = run(side, exec, (text, names), {})
        names.clear()
        return row


def main(first, count):
    warnings.simplefilter("ignore")
    found = []
    with this_side() as side:
        for seed in range(int(first), int(first) + int(count)):
            row = trace(side, text := source(random.Random(seed)))
            found.append([text, row.get("error") or figures(row["trace"]), row.get("named")])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
