"""Calls whose results lie on the card, on the host or on both. Prints where each tensor is.

python -m data.operators.places
"""

import copy
import io
import json
import pickle
import warnings

import numpy as np
import torch
from torch import distributions, nn
from torch.nn import functional as fn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils._pytree import tree_leaves

from .traces import this_side

#: x is on the card and needs a gradient, i has indices there, and h is on the host.
CALLS = """
    packed(); packed(enforce_sorted=False); rnn.pad_packed_sequence(packed())
    rnn.pad_packed_sequence(packed(), total_length=9); packed().cpu(); packed().cpu().cuda()
    nn.GRU(4, 4).cuda()(packed()); rnn.pack_sequence([x, x[:2]]); rnn.pad_sequence([x, x[:2]])
    rnn.unpack_sequence(packed()); torch.autograd.grad(packed().data.sum(), x)
    x.new_zeros(2); x.new_tensor([1]); x.new([1]); x.new(2, 2); x.new_full((2,), 1); h.new_ones(2)
    x.new_zeros(2, device="cpu"); h.new_zeros(2, device="cuda"); torch.zeros_like(x, device="cpu")
    torch.ones_like(x); torch.randn_like(h, device=x.device); torch.empty_like(i); x.new_empty(0)
    torch.tensor(x); torch.as_tensor(x); torch.asarray(x); torch.as_tensor(x, device="cpu")
    torch.tensor([x[0, 0], x[0, 1]]); torch.Tensor(x); torch.as_tensor(x, dtype=torch.half)
    torch.as_tensor(np.ones(2), device=x.device); torch.from_numpy(np.ones(2)).to(x)
    torch.from_dlpack(h); x.data; x.detach(); h.type_as(x)
    x.type_as(h); x.type(torch.FloatTensor); x.type(torch.long); x.type(x.type()); h.to(x.dtype)
    x.to(h); h.to(0); x.to("cpu", torch.half); x.to(copy=True); x.cpu().pin_memory(); x.T; x.real
    h.sum() * x; x * h.sum(); h.sum() * x.sum(); torch.where(x > 0, h.sum(), x); x.sum() ** 2
    torch.where(x > 0, 1, 0); x.clamp(h.sum().item()); x.masked_fill(x > 0, h.sum()); 2 ** x
    x[h[0].long()]; x[[0, 1]]; x[np.arange(2)]; x[h.sum().long() * 0]; x[i]; x[i, i]; x[None, ..., 0]
    torch.arange(4); torch.arange(4, device=x.device); torch.full((2,), 1.0, device=0)
    torch.eye(2, out=x.new_empty(0)); torch.zeros(2, out=x.new_empty(0)); torch.randperm(4, device=0)
    torch.normal(x, 1.0); torch.normal(0.0, 1.0, (2,)); torch.bernoulli(x.detach()); torch.rand_like(x)
    torch.randint_like(i, 4); torch.meshgrid(i, i, indexing="ij"); torch.broadcast_tensors(x, i)
    torch.atleast_3d(x, h); torch.cartesian_prod(i, i); torch.block_diag(x, x); torch.vander(i)
    torch.tensor_split(x, h[0, :1].long()); x.repeat_interleave(2, 0); x.quantile(0.5); torch.histc(x)
    torch.bucketize(x, x[0]); torch.searchsorted(x[0], 0.5); torch.isin(i, 1); torch.isclose(x, x)
    torch.gradient(x); torch.trapezoid(x); torch.diff(x); torch.combinations(i, 1); x.flip(0)
    torch.unravel_index(i, (2, 2)); x.argsort(); x.topk(1); x.max(0); x.aminmax(); x.diag(); x.trace()
    fn.one_hot(i, 4); fn.affine_grid(x[None, :2, :3], (1, 1, 2, 2), False); fn.pad(x, (1, 1))
    fn.gumbel_softmax(x, hard=True); fn.embedding_bag(i[None], x); fn.fractional_max_pool2d(x[None], 2, 2)
    torch.ops.aten.add(x, x); torch.ops.aten.zeros([2], device=x.device); torch.nested.as_nested_tensor([x, x])
    copy.copy(x); copy.deepcopy((x, h)); pickle.loads(pickle.dumps((x, h))); saved((x, h))
    saved(x, map_location="cpu"); saved(h, map_location="cuda"); saved(x, map_location=lambda s, _: s)
    saved(h, map_location=lambda s, _: s.cuda()); saved(x, map_location={"cuda:0": "cpu"})
    saved(h, map_location=x.device); nn.Parameter(x); nn.Parameter(h); torch.utils.data.default_collate([(x, h, 1)] * 2)
    torch.empty(0, device=0).set_(x.untyped_storage()); x.detach().view(torch.int32); x.as_subclass(torch.Tensor)
    x.detach().to_sparse(); torch.sparse_coo_tensor(i[None], x[0]); torch.complex(x, x).imag
    torch.get_rng_state(); torch.cuda.get_rng_state(); torch.Generator("cuda").get_state()
    torch.rand(2, device=0, generator=torch.Generator("cuda")); torch.cuda.FloatTensor([1])
    torch.hann_window(4, device=0); torch.fft.fftfreq(4, device=0); torch.triu_indices(2, 2, device=0)
    torch.linspace(0, 1, 2, device=0); torch.scalar_tensor(1, device=0); torch.signal.windows.hann(4, device=0)
    torch.autograd.grad((x.cpu() * 2).sum(), x); torch.func.grad(torch.sum)(x); torch.vmap(torch.sin)(x)
    torch.func.jacrev(torch.sin)(x[0]); torch.func.jacfwd(torch.sin)(x[0]); torch.func.vjp(torch.sin, x)[0]
    torch.vmap(beside)(x); torch.vmap(beside)(h); torch.func.jvp(beside, (x,), (x,)); torch.func.functionalize(beside)(x)
    torch.func.vjp(beside, x)[0]; torch.func.hessian(lambda x: beside(x)[0].sum())(x[0]); torch.vmap(torch.Tensor.cpu)(x)
    torch.func.grad(lambda x: x.cpu().sum())(x); torch.func.grad(lambda h: h.cuda().sum())(h)
    torch.autograd.functional.jacobian(torch.sin, x[0]); torch.autograd.functional.hvp(torch.sum, x, x)
    distributions.Normal(x, 1.0).scale; distributions.Normal(0.0, 1.0).sample(); distributions.Uniform(x, 9.0).sample()
    distributions.Bernoulli(logits=x).enumerate_support(); distributions.Beta(x, x).sample()
    distributions.Categorical(logits=x).enumerate_support(); distributions.Gamma(x, 1.0).rsample()
    state(nn.BatchNorm1d(4).cuda()); state(nn.BatchNorm1d(4).cuda().cpu()); state(nn.Linear(4, 4, device=0).half())
    state(nn.Linear(4, 4, device="meta").to_empty(device="cuda")); state(nn.utils.skip_init(nn.Linear, 4, 4, device=0))
    state(parametrizations.weight_norm(layer())); state(prune.random_unstructured(layer(), "weight", 0))
    state(parametrizations.spectral_norm(layer())); state(copy.deepcopy(layer())); state(saved(layer(), weights_only=False))
    state(torch.jit.script(layer())); state(torch.jit.script(nn.Linear(4, 4)).cuda()); torch.jit.trace(layer(), x)(x)
    state(torch.optim.swa_utils.AveragedModel(layer())); state(nn.DataParallel(layer())); nn.DataParallel(layer())(h)
    nn.utils.parameters_to_vector(layer().parameters()); nn.utils.clip_grad_norm_([], 1.0); state(loaded(False))
    state(loaded(True)); stepped(torch.optim.Adam); stepped(torch.optim.Adam, fused=True); stepped(torch.optim.NAdam)
    stepped(torch.optim.Adam, capturable=True); stepped(torch.optim.Adagrad); stepped(torch.optim.ASGD)
    stepped(torch.optim.SGD, momentum=0.9); stepped(torch.optim.Adafactor); stepped(torch.optim.Rprop)
    torch.amp.GradScaler().scale(x); nn.Transformer.generate_square_subsequent_mask(4, device=0); swapped()
"""  # noqa: E501
CALLS = [each.strip() for each in CALLS.strip().replace("\n", ";").split(";")]


def saved(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def beside(x):
    return x.sin(), torch.ones(2, device=x.device), torch.ones(2).to(x), x.cuda(), x.cpu()


def layer():
    return nn.Linear(4, 4).cuda()


def state(module):
    return list(module.state_dict().values())


def loaded(assign):
    (module := layer()).load_state_dict(nn.Linear(4, 4).state_dict(), assign=assign)
    return module


def stepped(kind, **options):
    """Its state, and that of another which has loaded it from the host."""
    module = layer()
    one, other = (kind(module.parameters(), **options) for _ in range(2))
    module.weight.sum().backward()
    one.step()
    other.load_state_dict(saved(one.state_dict(), map_location="cpu"))
    return [each.state[module.weight] for each in (one, other)]


def swapped():
    one, other = torch.ones(2), torch.ones(2, device="cuda")
    torch.utils.swap_tensors(one, other)
    (moved := torch.ones(2)).data = one
    return one, other, moved


def places(call):
    x = torch.ones(4, 4).cuda().requires_grad_()
    names = {"x": x, "h": torch.ones(4, 4), "i": torch.arange(4).cuda()}
    names["packed"] = lambda **how: rnn.pack_padded_sequence(x.expand(2, 4, 4), [4, 3], True, **how)
    modules = (copy, pickle, distributions, parametrizations, prune)
    names |= {each.__name__.rpartition(".")[2]: each for each in modules}
    try:
        found = tree_leaves(eval(call, {**globals(), **names, "np": np, "fn": fn}))
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    return [each.device.type for each in found if isinstance(each, torch.Tensor)]


def main():
    warnings.simplefilter("ignore")
    distributions.Distribution.set_default_validate_args(False)  # It reads values.
    found = {}
    with this_side() as side:
        for call in CALLS:
            with side.session():
                found[call] = places(call)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
