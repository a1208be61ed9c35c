"""How much slower or faster the machine is for one test, from the parts of the reference step."""

import math
from collections.abc import Mapping, Sequence

from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.measurement import Work

REFERENCE_VERSION = 2
PARTS = ("python", "dispatch", "products", "memory")
#: The parts that use all of torch's threads.
THREADED = ("dispatch", "products", "memory")
#: The left matrix of the "products" part, and the vector of the "memory" part.
PRODUCT_SHAPE = (128, 384)
MEMORY_ELEMENTS = 2**19

#: What a run has that took no reference step, as one beside a revision.
_NOT_TAKEN = {"python": 1.0}
#: A step feels a change of pace a little less than the reference does: to this power.
FOLLOWED = 0.95
#: No neighbour slows torch this many times more than Python: the rest is torch's own doing.
_TORCH_LIMIT = 1.6
#: The share of any step that waits for its code and objects, which the counters do not see.
_UNCOUNTED_MEMORY = 0.1


def weights_for(
    work: Work | None, busy_s: float, reference_s: Mapping[str, float]
) -> dict[str, float]:
    """Each kind of work's share of a step, from its counters and the parts' rates."""
    products = 0.15 if "products" in reference_s else 0.0
    memory = 0.3 if "memory" in reference_s else 0.0
    if work is not None and busy_s > 0:
        rows, inner = PRODUCT_SHAPE
        rounds = work.counts["flops"].median / (2 * rows * rows * inner)
        passes = work.counts["bytes"].median / (3 * 4 * MEMORY_ELEMENTS)
        # Real products wait for memory more than the reference's, and so are less steady.
        products = min(0.7, rounds * reference_s.get("products", 0) / busy_s)
        if memory:
            memory = min(1 - products, _UNCOUNTED_MEMORY + passes * reference_s["memory"] / busy_s)
    rest = 1 - products - memory
    shares = (rest / 2, rest / 2, products, memory)
    return {part: round(share, 2) for part, share in zip(PARTS, shares, strict=True)}


def moved_parts(then: TimeBaseline, threads: int, torch: str, version: int) -> Sequence[str]:
    """Another torch, or number of threads, moves the parts of the reference that use them."""
    if then.torch != torch or then.reference_version != version:
        return PARTS[1:]
    return THREADED if then.threads != threads else ()


def pace(
    now: Mapping[str, float], then: Mapping[str, float], weights: Mapping[str, float]
) -> float:
    """How many times as long the work takes now. A part that is missing moves as Python does."""
    if _NOT_TAKEN in (now, then):
        return 1.0
    python = now["python"] / then["python"]
    total = 0.0
    for part, weight in weights.items():
        ratio = now[part] / then[part] if part in now and part in then else python
        if part != "memory":
            ratio = min(ratio, _TORCH_LIMIT * python)
        total += weight * math.log(ratio)
    return math.exp(total / sum(weights.values()))


def rescale(seconds: float, busy: float, pace: float) -> float:
    """The time without the change of pace. Sleep and I/O do not follow the machine's pace."""
    return seconds * (1 - busy + busy / pace)
