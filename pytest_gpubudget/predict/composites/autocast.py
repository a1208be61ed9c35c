"""CUDA's autocast lists (ATen/autocast_mode.h), in place of the CPU's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import RELEASE
from pytest_gpubudget.tracking.operators import by_name, find, overriding, tensors_in

LOWER_PRECISION = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addbmm addmm addmv addr baddbmm bmm
    chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv gru_cell lstm_cell
    rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell
    scaled_dot_product_attention _scaled_dot_product_flash_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor reciprocal rsqrt sinh softplus tan group_norm layer_norm native_layer_norm
    cdist cosine_similarity dist frobenius_norm.dim nuclear_norm nuclear_norm.dim pdist
    renorm binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss
    kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
    nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
""" + ("rms_norm" if RELEASE >= (2, 12) else "")
#: These get dtype=float32, unless they were given a dtype.
FLOAT32_RESULT = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
#: The same for operators without that argument, by the overload that has it.
_WITH_A_DTYPE = {
    "norm.Scalar": "norm.ScalarOpt_dtype",
    "norm.ScalarOpt_dim": "norm.ScalarOpt_dim_dtype",
}
WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
)
#: The CPU casts for these, though it need not, and CUDA does not.
_UNCAST = """
    cross_entropy_loss avg_pool3d max_pool3d adaptive_max_pool3d _adaptive_avg_pool3d max_unpool2d
    max_unpool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    replication_pad3d cat stack adaptive_avg_pool3d fractional_max_pool2d fractional_max_pool3d
    grid_sampler_2d grid_sampler_3d
"""
_KEYS = internals.DispatchKeySet(internals.DispatchKey.AutocastCPU)
_INSIDE = threading.local()
IsHosts = Callable[[list[Tensor]], bool]


class _Casts:
    def __init__(self) -> None:
        #: Weights in lower precision, until the outermost autocast block ends.
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def lower(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*self._cast(args, torch.get_autocast_dtype("cpu")), **kwargs)

    def float32(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*self._cast(args, torch.float32), **kwargs)

    def float32_result(self, func: Any, args: Any, kwargs: Any) -> Any:
        if _is_eligible(args[0]) and by_name(func, args, kwargs)["dtype"] is None:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)

    def with_a_dtype(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not _is_eligible(args[0]):
            return func(*args, **kwargs)
        twin = find(_WITH_A_DTYPE[func.name().removeprefix("aten::")])
        return twin(**by_name(func, args, kwargs), dtype=torch.float32)

    def widest(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_wide = any(tensor.dtype is torch.float32 for tensor in tensors_in(args))
        return (self.float32 if is_wide else self.lower)(func, args, kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, tuple):  # C++ works out a call's arguments from the right.
            return [self._cast(item, dtype) for item in value[::-1]][::-1]
        if isinstance(value, list):
            return [self._cast(item, dtype) for item in value]
        if not _is_eligible(value) or value.dtype is dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and not internals.is_view(value)
        if not (is_weight and value.dtype is torch.float32 and torch.is_autocast_cache_enabled()):
            return value.to(dtype)
        if torch.is_inference_mode_enabled():
            return value.to(dtype)
        if id(value) not in self.cache:
            with torch.enable_grad():
                self.cache[id(value)] = value, value.to(dtype)
        return self.cache[id(value)][1]


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 8


def _kernel(policy: Any, is_hosts: IsHosts, func: Any, *args: Any, **kwargs: Any) -> Any:
    _INSIDE.casting = True
    try:
        with internals.ExcludeDispatchKeyGuard(_KEYS):
            if is_hosts(tensors_in(args)):
                return func(*args, **kwargs)
            return policy(func, args, kwargs)
    finally:
        _INSIDE.casting = False


def is_casting() -> bool:
    """Whether this thread is inside an operator that autocast has taken up."""
    return getattr(_INSIDE, "casting", False)


@contextmanager
def as_on_cuda(is_hosts: IsHosts = lambda _: False) -> Iterator[None]:
    """An operator on the host's tensors is left as it is."""
    casts, clear = _Casts(), torch.clear_autocast_cache
    policies = {
        LOWER_PRECISION: casts.lower,
        FLOAT32: casts.float32,
        FLOAT32_RESULT: casts.float32_result,
        " ".join(_WITH_A_DTYPE): casts.with_a_dtype,
        WIDEST: casts.widest,
    }

    def clear_both() -> None:
        casts.cache.clear()
        clear()

    kernels = {
        func: torch.compiler.disable(partial(_kernel, policy, is_hosts, func))
        for names, policy in policies.items()
        for func in filter(None, map(find, names.split()))
    }
    kernels |= dict.fromkeys(
        filter(None, map(find, _UNCAST.split())), torch.library.fallthrough_kernel
    )
    try:
        with overriding("AutocastCPU", kernels), patched(torch, "clear_autocast_cache", clear_both):
            yield
    finally:
        casts.cache.clear()
