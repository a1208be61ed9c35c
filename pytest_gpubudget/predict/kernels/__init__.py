"""What a CUDA kernel allocates that the results of the CPU's do not show.

Each module registers the rules of one family of operators. An operator without a rule allocates
its results and no more.
"""

from typing import Any

from pytest_gpubudget.predict.kernels import (  # noqa: F401
    attention,
    derivatives,
    elementwise,
    images,
    indexing,
    norms,
    products,
    recurrent,
    reducing,
    sorting,
)
from pytest_gpubudget.predict.kernels.checked import CHECKED
from pytest_gpubudget.predict.kernels.plan import RULES, STEADY, Plan, Rule

__all__ = ["COLLECTIVES", "STEADY", "Plan", "Rule", "rule_for"]

COLLECTIVES = "NCCL's buffers and streams"

#: No sample shows these alone. They read a number or change a tensor's description, are
#: another operator under a second name, or their memory is named in other words.
_NEED_NO_CHECK = {
    *("_local_scalar_dense", "is_same_size", "is_set_to", "is_pinned", "record_stream", "set"),
    *("_has_compatible_shallow_copy_type", "_assert_async", "_assert_scalar", "detach"),
    *("_assert_tensor_metadata", "lift_fresh_copy", "_efficientzerotensor", "sym_size"),
    *("_rnn", "_rnn_backward", "_is_any_true", "_is_all_true"),
}


def rule_for(func: Any) -> Rule | None:
    """An operator that was not found right against torch's CUDA code is named in its plan."""
    namespace, _, overload = func.name().rpartition("::")
    name = overload.partition(".")[0]
    if namespace in ("profiler", "prim", "prims"):
        return None
    if "c10d" in namespace or namespace == "fsdp":
        return lambda *_: Plan(not_derived=COLLECTIVES)
    label = f"{namespace}::{name}" if namespace else name
    if namespace not in ("aten", "gpubudget"):
        return lambda *_: Plan(not_derived=label)
    stem = name if name.endswith("__") else name.removesuffix("_")
    rule = RULES.get(overload) or RULES.get(stem)
    if stem in CHECKED or stem in _NEED_NO_CHECK:
        return rule

    def naming(*args: Any) -> Plan:
        plan = rule(*args) if rule else Plan()
        return plan._replace(not_derived=plan.not_derived or label)

    return naming
