"""Having torch.compile trace the operators that it would on CUDA, where the CPU's differ."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.optim import Optimizer

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.composites import (
    attention,
    autocast,
    generated,
    higher_order,
    provenance,
    whereabouts,
)
from pytest_gpubudget.predict.composites.recipes import RECIPES, Recipe
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.predict.device.residence import memory_of
from pytest_gpubudget.predict.device.triton_kernels import in_graphs as triton_calls
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import compiled, internals
from pytest_gpubudget.tracking.operators import by_name, find, overriding, tensors_in

#: Inductor takes the other composite operators apart in the same way on every device.
_DIFFERING = ("dropout", "scaled_dot_product_attention")
#: Or the host would decide: its timings which products are seen, and its threads what is fused.
_INDUCTOR = {"max_autotune_gemm_backends": "ATEN", "cpp.fallback_scatter_reduce_sum": False}


def as_on_cuda(card_now: Callable[[], Card | None]) -> AbstractContextManager[None]:
    """Whatever is compiled while there is a card, be it in a fixture or in a timed step."""

    def around_a_compile() -> AbstractContextManager[None]:
        card = card_now()
        return nullcontext() if card is None or torch.compiler.is_exporting() else _tracing(card)

    return compiled.around_each_compile(around_a_compile)


@contextmanager
def _tracing(card: Card) -> Iterator[None]:
    attention.register_kernels()
    kernels = {find(name): partial(_trace, card, find(name), RECIPES[name]) for name in _DIFFERING}
    inductor = internals.find("compile_fx_inner")
    with (
        overriding("AutogradCPU", kernels),
        autocast.as_on_cuda(),
        _placing_optimizer_state(),
        whereabouts.answering() as places,
        triton_calls.recognised(),
        internals.replaced("compile_fx_inner", partial(_lower, inductor, places)),
        # The key of that cache is made before attention's back end is chosen.
        internals.replaced("should_use_local_autograd_cache", lambda: False),
        # Through no other may a plain run be handed these graphs.
        _cached_apart(card),
        internals.config.patch(_INDUCTOR),
        # Convolutions are made channels last by the rules for a GPU, and not always.
        internals.replaced("SUPPORTED_MKLDNN_DEVICES", ()),
    ):
        yield


@contextmanager
def _placing_optimizer_state() -> Iterator[None]:
    """A compiled optimizer's state is made while it is traced, where no mode sees that."""

    def placing(make: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(make)
        def make_and_place(optimizer: Optimizer, group: Any, *args: Any, **kwargs: Any) -> Any:
            result = make(optimizer, group, *args, **kwargs)
            if (redirector := Redirector.current) is not None:
                with internals.DisableTorchFunction():
                    for weight in filter(redirector.has, group["params"]):
                        state = tensors_in(optimizer.state.get(weight, {}).values())
                        for tensor in filter(torch.Tensor.dim, state):  # Not a count of steps.
                            redirector.residence.put(memory_of(tensor))
            return result

        return make_and_place

    _, name = internals.place("init_group")
    with ExitStack() as stack:
        for kind in vars(torch.optim).values():
            if isinstance(kind, type) and name in vars(kind):
                stack.enter_context(added(kind, name, placing(vars(kind)[name])))
        yield


def _cached_apart(tag: object) -> Any:
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {tag}")


def _lower(
    inductor: Callable[..., Any], places: whereabouts.Places, module: Any, *args: Any, **kwargs: Any
) -> Any:
    higher_order.fuse_flex_attention(module)
    # For a CPU, that setting would only keep buffers for longer.
    with (
        _cached_apart(provenance.digest(module)),
        internals.config.patch({"triton.cudagraphs": False}),
    ):
        provenance.note(graph := inductor(module, *args, **kwargs))
    generated.adapt(graph, kwargs.get("static_input_idxs", ()), places.names_the_card)
    return graph


def _trace(card: Card, func: Any, recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    is_unusual = internals.are_functorch_transforms_active() or any(
        tensor.is_nested or internals.is_traceable_wrapper_subclass(tensor)
        for tensor in tensors_in(args)
    )
    result = None if is_unusual else recipe(card, by_name(func, args, kwargs))
    return func.decompose(*args, **kwargs) if result is None else result
