"""One side of benchmarks/operators.py: runs torch's samples, and writes down their allocations.

With a card it reads them from torch's allocator, and without one from the prediction.
"""

import gc
import itertools
import json
import re
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import foreach_binary_op_db as binary
from torch.testing._internal.common_methods_invocations import foreach_other_op_db as other
from torch.testing._internal.common_methods_invocations import foreach_pointwise_op_db as pointwise
from torch.testing._internal.common_methods_invocations import foreach_reduce_op_db as reducing
from torch.testing._internal.common_methods_invocations import foreach_unary_op_db as unary
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from data.operators import cases
from data.operators.traces import laid_out, run, take_the_workspaces, this_side

SAMPLES = 8
#: The dtype of the inputs, and of autocast.
VARIANTS = {
    "float32": (torch.float32, None),
    "autocast": (torch.float32, torch.bfloat16),
    "autocast of bfloat16": (torch.bfloat16, torch.bfloat16),
}


def on_the_card(layout, value):
    """With the strides that it has in this layout."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return "cuda"
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach().cuda().requires_grad_(value.requires_grad)
    value = laid_out(value, layout)
    whole = value.detach().as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
    moved = whole.cuda().as_strided(value.shape, value.stride(), value.storage_offset())
    return moved.detach().requires_grad_(value.requires_grad)


def is_empty(arguments):
    return any(isinstance(a, torch.Tensor) and not a.numel() for a in tree_leaves(arguments))


def spread(samples, arguments):
    """Evenly over the samples, and always with the last. Empty tensors would skip the kernel."""
    samples = [s for s in itertools.islice(samples, 200) if not is_empty(arguments(s))]
    return samples[:: -max(1, -(-len(samples) // SAMPLES))][::-1]


def operator_calls(info, dtype):
    supported = info.supported_dtypes("cpu")
    if dtype is torch.float32 and dtype not in supported:
        dtype = next(
            (d for d in (torch.int64, torch.complex64, torch.bool) if d in supported), None
        )
    if dtype not in supported:
        return []
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    options = {"num_input_tensors": [3]} if info.name.startswith("_foreach") else {}
    function = info.op or info.method_variant
    samples = info.sample_inputs("cpu", dtype, requires_grad=trains, **options)
    samples = spread(samples, lambda sample: (sample.input, sample.args))
    for sample in samples:
        if options:
            sample.kwargs.pop("disable_fastpath", None)
    return [(function, (s.input, *s.args), s.kwargs) for s in samples]


def module_calls(info, dtype):
    calls = []
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(info, "cpu", dtype, True, training)
        for sample in spread(samples, lambda sample: sample.forward_input.args):
            built, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).to(dtype).train(training)
            calls.append((module, given.args, given.kwargs))
    return calls


def describe(args, kwargs):
    def short(value):
        if not isinstance(value, torch.Tensor):
            return str(value) if isinstance(value, torch.device) else value
        is_plain = value.layout != torch.strided or value.is_contiguous()
        return f"{str(value.dtype)[6:]}{list(value.shape)}{'' if is_plain else value.stride()}"

    return str(tree_map(short, (*args, kwargs))).replace("'", "")[:240]


def sweep(inputs, gradients, make_calls, info, side):
    calls = {}
    for variant, (dtype, autocast) in VARIANTS.items():
        torch.manual_seed(0)
        with mock.patch("torch.cuda.is_available", lambda: False):  # The same on both sides.
            made = make_calls(info, dtype)
        for number, call in enumerate(made):
            calls[f"{variant} {number} {describe(*call[1:])}"] = (*call, autocast)
    move = partial(on_the_card, inputs)
    gc.collect()
    with side.session():
        take_the_workspaces()
        return {
            label: run(side, function, *tree_map(move, given), autocast, gradients)
            for label, (function, *given, autocast) in calls.items()
        }


def case(name, side):
    return {name: cases.trace(side, name)}


def main(path, pattern, *layouts):
    """Goes on after the last entry that was begun, as a missing library may end the process."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    functions = (*op_db, *unary, *binary, *pointwise, *reducing, *other)
    entries = {
        info.full_name: ("operator", partial(sweep, *layouts, operator_calls, info))
        for info in functions
    }
    entries |= {
        info.name: ("module", partial(sweep, *layouts, module_calls, info)) for info in module_db
    }
    # The project's own cases have operators that torch has no samples for. They are in no figure.
    entries |= {f"case: {name}": ("case", partial(case, name)) for name in cases.CASES}
    begun = {json.loads(line)["name"] for line in path.read_text().splitlines()}
    gc.freeze()
    gc.disable()  # It would free one sample's tensors during another.
    with this_side() as side, path.open("a", buffering=1) as output:
        for name, (kind, trace) in entries.items():
            if name not in begun and re.search(pattern, name):
                entry = {"name": name, "kind": kind, "samples": {}}
                print(json.dumps(entry), file=output)
                try:
                    entry["samples"] = trace(side)
                except Exception as error:
                    print(f"{name}: {error!r}"[:200], file=sys.stderr)
                print(json.dumps(entry), file=output)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
