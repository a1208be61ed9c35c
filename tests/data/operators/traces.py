"""The requests that one call makes: of torch's allocator with a card, else of the prediction's."""

import contextlib
import itertools
import warnings

import torch
from torch.autograd.profiler_legacy import profile
from torch.utils._pytree import tree_leaves

from pytest_gpubudget import Profiler
from pytest_gpubudget.model import cards
from pytest_gpubudget.predict.allocator import Allocator
from pytest_gpubudget.predict.device.stand_ins import standing_in
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking.operators import tensors_in

#: With a wait for the card, these read values that the virtual GPU has not computed.
READING = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}


class Measured:
    """A trace has the bytes of each request, and their negative for each free."""

    def session(self, card="A100"):
        """Backward's own thread would free its tensors at no fixed time."""
        return torch.autograd.set_multithreading_enabled(False)

    @contextlib.contextmanager
    def recording(self, row):
        torch.cuda.memory._record_memory_history(context=None)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as said, profile() as calls:
                warnings.simplefilter("always")
                yield
            row["waits"] = waits = sum("synchronizing" in str(each.message) for each in said)
            row["values"] = bool(waits) and any(
                call.name in READING for call in calls.function_events
            )
            signs = {"alloc": 1, "free_requested": -1}
            events = torch.cuda.memory._snapshot()["device_traces"][0]
            row["trace"] = [signs[e["action"]] * e["size"] for e in events if e["action"] in signs]
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.memory._record_memory_history(None)


class Predicted:
    """Its traces also have the name of each operator, after its requests."""

    @contextlib.contextmanager
    def session(self, card="A100"):
        allocate, free, run = Allocator.allocate, Allocator.free, Tracer.run
        self.trace, self.reads_values, sizes = [], False, {}

        def allocating(allocator, size, *args):
            sizes[block := allocate(allocator, size, *args)] = size
            self.trace.append(size)
            return block

        def freeing(allocator, block):
            self.trace.append(-sizes.pop(block))
            free(allocator, block)

        def running(tracer, operator, args, *rest):
            result, *facts = run(tracer, operator, args, *rest)
            tracer.backlog.catch_up()
            func = operator.func
            with torch._C.DisableTorchFunction():
                given = tensors_in((*args, result))
                if any(t.layout != torch.strided or tracer.has(t.untyped_storage()) for t in given):
                    self.reads_values |= reads_values(func, args)
                    if not getattr(func, "is_view", False):
                        self.trace.append(func.name().partition(".")[0].rpartition("::")[2])
            return result, *facts

        with (
            patched(Allocator, "allocate", allocating),
            patched(Allocator, "free", freeing),
            patched(Tracer, "run", running),
            Profiler("cpu", gpu=card).measure(),
        ):
            yield

    @contextlib.contextmanager
    def recording(self, row):
        tracer = Tracer.current
        tracer.settle()
        tracer.requests.not_derived.clear()
        self.trace, self.reads_values = [], False
        tracer.work.by_line.clear()
        yield
        tracer.settle()
        counts = tracer.work.by_line.items()
        row["waits"] = sum(amount for (name, _), amount in counts if name == "gpu_syncs")
        row.update(
            trace=self.trace[:], named=sorted(tracer.requests.not_derived), values=self.reads_values
        )


def reads_values(func, args):
    if "index" in func.name() and isinstance(args[1], list):
        return any(index.element_size() == 1 for index in tensors_in(args[1]))
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*func.tags})


def innermost(dim, tensor):
    return tensor.movedim(dim, -1).contiguous().movedim(-1, dim) if tensor.dim() > 1 else tensor


#: As `transpose`, `permute`, `chunk` and the gradient of `sum` leave a tensor.
LAYOUTS = {
    "own": lambda tensor: tensor,
    "turned": lambda tensor: innermost(-2, tensor),
    "channels-last": lambda tensor: innermost(1, tensor),
    "gaps": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]],
    "expanded": lambda tensor: tensor.flatten()[:1].clone().expand(tensor.shape),
}


def laid_out(tensor, layout):
    if tensor.is_nested or tensor.layout != torch.strided or not tensor.dim() or not tensor.numel():
        return tensor
    return LAYOUTS[layout](tensor.detach()).requires_grad_(tensor.requires_grad)


def run(side, function, args, kwargs, autocast=None, gradients="own"):
    """A row for forward, and one for backward. `autocast` is a dtype, and `gradients` a layout."""
    rows = [{}]
    try:
        inputs = tree_leaves((args, kwargs))
        if isinstance(function, torch.nn.Module):
            inputs += function.cuda().parameters()
        with side.recording(rows[0]), torch.autocast("cuda", autocast, bool(autocast)):
            results = function(*args, **kwargs)
        inputs, results = (
            [t for t in tensors_in(part) if t.requires_grad]
            for part in (inputs, tree_leaves(results))
        )
        if inputs and results:
            rows.append({})
            above = [laid_out(torch.ones_like(result), gradients) for result in results]
            with side.recording(rows[1]):
                above += torch.autograd.grad(results, inputs, above, allow_unused=True)
    except Exception as error:
        rows[-1]["error"] = f"{type(error).__name__}: {error}"[:200]
    return rows


def take_the_workspaces():
    """Of cuBLAS, which would dwarf any sample."""
    x = torch.ones(16, 16, device="cuda", requires_grad=True)
    x.register_hook(lambda above: torch.addmm(above[0], above, above))
    torch.addmm(x[0], x, x).sum().backward()


@contextlib.contextmanager
def this_side(card="A100"):
    if torch.cuda.is_available():
        yield Measured()
    else:
        with standing_in(cards.find(card)):
            yield Predicted()


def figures(trace):
    """The most bytes that the call added at any time, and what it left."""
    sizes = [event for event in trace if isinstance(event, int)]
    return max(itertools.accumulate(sizes, initial=0)), sum(sizes)
