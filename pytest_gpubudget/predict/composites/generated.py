"""Running what Inductor has generated for the CPU as the card would run its own."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from pytest_gpubudget.predict.allocator import Owner
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.predict.device.residence import TAGS, Owned, memory_of
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import tensors_in

#: All such graphs share one.
_POOL = Owner()
_Generated = Callable[[list[Any]], Any]


def adapt(graph: Any, static: Collection[int], names_the_card: bool) -> None:
    """`static` has the positions of the inputs whose addresses stay, such as weights."""
    if not getattr(graph, "current_callable", None):
        return
    graph.current_callable = partial(_placing, graph.current_callable, names_the_card)
    # As with mode="reduce-overhead". torch gives up on a graph that changes its other inputs.
    if internals.config.triton.cudagraphs and set(graph.mutated_input_idxs) <= set(static):
        graph.current_callable = partial(_as_a_cuda_graph, graph.current_callable, set(static))


def _placing(generated: _Generated, names_the_card: bool, inputs: list[Any]) -> Any:
    """A graph runs on one side as a whole. No operator tells which."""
    if (redirector := Redirector.current) is None:
        return generated(inputs)
    if (tracer := Tracer.at_work()) is not None:
        is_the_hosts = not names_the_card and tracer.placement.are_the_hosts(tensors_in(inputs))
        with patched(tracer.placement, "is_in_a_hosts_graph", is_the_hosts):
            return generated(inputs)
    if not (names_the_card or redirector.has(*tensors_in(inputs))):
        return generated(inputs)
    # The graph frees its inputs as it goes, and hands some on for the backward pass.
    hosts = [each for each in _memory(inputs) if not TAGS.has(each[0])]
    results = generated(inputs)
    TAGS.put(each for each in _memory(results) if each not in hosts)
    return results


def _as_a_cuda_graph(generated: _Generated, static: set[int], inputs: list[Any]) -> Any:
    """Its memory is as when torch records the graph, which it does with workspaces of its own."""
    if (tracer := Tracer.at_work()) is None or not tracer.placement.would_run_there(
        tensors_in(inputs)
    ):
        return generated(inputs)
    tracer.release_workspaces()
    with tracer.allocating_for(_POOL), tracer.launcher.replaying():
        for n in range(len(inputs)):
            if n not in static and tracer.placement.would_run_there(tensors_in(inputs[n : n + 1])):
                inputs[n] = internals.find("clone_preserve_strides")(inputs[n])
        results = generated(inputs)
    tracer.release_workspaces()
    return results


def _memory(values: Iterable[Any]) -> list[Owned]:
    with internals.DisableTorchFunction():
        return [owned for tensor in tensors_in(values) for owned in memory_of(tensor)]
