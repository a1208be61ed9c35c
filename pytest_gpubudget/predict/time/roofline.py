"""A kernel's time on a card: about the longest of its traffic, arithmetic and indexing."""

from dataclasses import dataclass

from pytest_gpubudget.model.cards import Card, Speeds
from pytest_gpubudget.model.gpu_time import Reason
from pytest_gpubudget.predict.time.kernel import Kernel, Precision


@dataclass(frozen=True)
class Constants:
    """What real kernels reach. benchmarks/gpu_times.py fits them to published step times."""

    #: Shares of the data sheet's TFLOPS. A GeForce's tensor cores are held to half their rate,
    #: which is easy to reach; cards with 128 float32 lanes a multiprocessor cannot feed them all.
    halved_tensor_cores: float = 0.98
    fp32: float = 0.83
    doubled_fp32: float = 0.7
    #: A further share, under a low power limit.
    throttled: float = 0.62
    #: What a tile of half the width costs more.
    narrow: float = 0.15
    #: Shares of the bandwidth: in one stream, row by row, and further under a low power limit.
    stream: float = 0.92
    rows: float = 0.75
    throttled_memory: float = 0.78
    #: How much faster a GeForce indexes than its data sheet's clock, which it runs above, implies.
    boost: float = 1.3
    #: The nanoseconds that a thread waits for each load, where no other thread fills the time.
    load_ns: float = 270
    #: The host's microseconds for an operator, with the Python and the views around it.
    launch_us: float = 38


FITTED = Constants()
#: Assumed, as no published step shows it: what any kernel takes to start and to end.
KERNEL_S = 2.5e-6
#: Assumed too, as only one published model runs on them: the share that other tensor cores reach.
_TENSOR_CORES = 0.7
#: Read from single kernels on an H100: a multiprocessor's cycles for one strided element, the share
#: of a product's rate that fused attention gets, and that of the cache which outlasts a kernel.
_ELEMENT_CYCLES, _FUSED, _CACHE = 0.72, 0.63, 0.5
#: Read there too: that share for float32, which fused attention has to split first.
_FUSED_SPLIT = 0.39
#: How a kernel's limits combine: 1 would be their sum, and infinity their maximum.
_OVERLAP = 3


def seconds(kernel: Kernel, card: Card, speeds: Speeds, constants: Constants) -> float:
    limits = (limit(kernel, card, speeds, constants) for limit in (_moving, _computing, _indexing))
    longest_s = sum(limit_s**_OVERLAP for limit_s in limits) ** (1 / _OVERLAP)
    return float(kernel.repeats * (KERNEL_S + longest_s))


def _moving(kernel: Kernel, card: Card, speeds: Speeds, constants: Constants) -> float:
    share = constants.rows if kernel.kind == "rows" else constants.stream
    # What the kernel before has left in the level 2 cache comes about twice as fast.
    # Of much more than the cache holds, it has left next to nothing.
    cache_bytes = card.cache_bytes * _CACHE
    cached_bytes = min(kernel.size_bytes, cache_bytes**2 / max(1, kernel.size_bytes))
    size_bytes = kernel.size_bytes - cached_bytes / 2
    share *= constants.throttled_memory if speeds.is_throttled else 1
    return max(size_bytes / (card.gb_per_s * 1e9 * share), kernel.loads * constants.load_ns / 1e9)


def _computing(kernel: Kernel, card: Card, speeds: Speeds, constants: Constants) -> float:
    flops = kernel.flops
    if kernel.kind == "product":
        flops *= 1 + constants.narrow * (128 / kernel.width - 1)
    elif kernel.kind == "fused" and not (_is_geforce(speeds) and kernel.precision != "fp32"):
        flops /= _FUSED_SPLIT if kernel.precision == "split" else _FUSED
    # The last wave of tiles leaves half of the card idle. With few tiles, smaller ones are used.
    flops *= 1 + min(3, card.multiprocessors / 2 / max(kernel.tiles, 1e-9))
    return flops / _flops_per_s(kernel.precision, card, speeds, constants)


def _indexing(kernel: Kernel, card: Card, speeds: Speeds, constants: Constants) -> float:
    """It follows the multiprocessors and their clock. Further float32 lanes do not help."""
    cycles_per_s = speeds.fp32 * 1e12 / 2 / (128 if card.capability >= (8, 6) else 64)
    cycles_per_s *= constants.throttled if speeds.is_throttled else 1
    cycles_per_s *= constants.boost if _is_geforce(speeds) else 1
    return kernel.elements * _ELEMENT_CYCLES / cycles_per_s


def _is_geforce(speeds: Speeds) -> bool:
    return speeds.fp16 is not None and speeds.fp16 < 3 * speeds.fp32


def _flops_per_s(precision: Precision, card: Card, speeds: Speeds, constants: Constants) -> float:
    on_tensor_cores = speeds.tf32 if precision in ("tf32", "split") else speeds.fp16
    if precision == "fp64":
        is_for_science = card.capability in ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))
        tflops = speeds.fp32 * constants.fp32 / (2 if is_for_science else 64)
    elif precision == "fp32" or on_tensor_cores is None:
        is_doubled = card.capability >= (8, 6)
        tflops = speeds.fp32 * (constants.doubled_fp32 if is_doubled else constants.fp32)
    else:
        share = constants.halved_tensor_cores if _is_geforce(speeds) else _TENSOR_CORES
        tflops = on_tensor_cores * share * {"byte": 2, "split": 1 / 3}.get(precision, 1)
    return 1e12 * tflops * (constants.throttled if speeds.is_throttled else 1)


def reason_for(kernel: Kernel) -> Reason:
    if kernel.kind in ("product", "fused"):
        return "plain_cores" if kernel.precision in ("fp32", "fp64") else "tensor_cores"
    return "transposes" if kernel.kind == "transpose" else "memory"
