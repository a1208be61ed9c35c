"""Error rates of the rules for counters and peaks whose steps differ, on simulated steps.

python benchmarks/varying_steps.py    # about five minutes
"""

import math
import random
import statistics
from itertools import accumulate

from msgspec.structs import replace
from tabulate import tabulate

from pytest_gpubudget.gate.rules import memory, steps, work
from pytest_gpubudget.model.checks import Against
from pytest_gpubudget.model.details import Composition, Sample
from pytest_gpubudget.model.measurement import COUNTERS, Count, Measurement, Memory, Work
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin

TRIALS, NUMBERS = 2000, (2, 4, 9, 19, 64)
MODEL_BYTES = 100 * 2**20


def episodes(rng, number):
    """Their lengths are noisy, and drift as an agent learns."""
    drift = accumulate(rng.gauss(0.02, 0.1) for _ in range(number))
    return [round(20 * math.exp(level + rng.gauss(0, 0.5))) + 1 for level in drift]


#: What so many steps cost.
DRAWS = {
    "lengths of 100 to 150": lambda rng, n: rng.choices(range(100, 151), k=n),
    "lengths of 16 to 512": lambda rng, n: rng.choices(range(16, 513), k=n),
    "one of two branches": lambda rng, n: rng.choices((100, 300), k=n),
    "one step in ten is heavy": lambda rng, n: rng.choices((100, 1000), (9, 1), k=n),
    "episodes that drift": episodes,
}
#: From the baseline's steps, and from as many that are drawn anew.
CHANGES = {
    "unchanged, other batches": lambda old, anew: anew,
    "+15%, the same batches": lambda old, anew: [1.15 * cost for cost in old],
    "twice, other batches": lambda old, anew: [2 * cost for cost in anew],
}


def steps_of(each):
    return steps.Steps(len(each), min(each), statistics.median_low(each), max(each), each)


def failures(draw, change, number):
    rng, failed = random.Random(number), 0
    for _ in range(TRIALS):
        old, anew = draw(rng, number), draw(rng, number)
        baseline = steps_of(old)._replace(each=steps.stored(steps_of(old)))
        found = steps.change(baseline, steps_of(change(old, anew)), Margin(THRESHOLDS.work))
        failed += found.verdict == "fail"
    return f"{failed / TRIALS:.1%}"


#: Whether the batches are drawn anew, and what becomes of their memory.
GROWTHS = {
    "unchanged, other batches": (True, 1),
    "+15%, the same batches": (False, 1.15),
    "twice, other batches": (True, 2),
}


def measured(lengths, factor):
    """Of a model of 100 MiB. Work follows a batch's length, and part of its memory the square."""
    peaks = [MODEL_BYTES + round(factor * 2**20 * (n + n * n / 500)) for n in lengths]
    counts = dict.fromkeys(COUNTERS, Count.of(lengths[1:]))
    first = dict.fromkeys(COUNTERS, lengths[0])
    return Measurement(
        "",
        Memory(max(peaks)),
        work=Work(len(lengths) - 1, counts, None, {}, {}, {}, first=first),
        composition=Composition("forward", {"parameters": MODEL_BYTES}, (), {}, {}),
        series=tuple(Sample(n, peak, None, 0, 0, 0, 0) for n, peak in enumerate(peaks, 1)),
    )


def memory_failures(draw, is_redrawn, factor, number):
    """By this rule, and by the peaks alone."""
    rng, failed, settings = random.Random(number), [0, 0], Settings()
    for _ in range(TRIALS):
        old, anew = draw(rng, number + 1), draw(rng, number + 1)
        then, now = measured(old, 1), measured(anew if is_redrawn else old, factor)
        plain = memory.baseline_of(then, settings, "")
        for n, baseline in enumerate((replace(plain, work=work.baseline_of(then.work, "")), plain)):
            failed[n] += memory.check(now, settings, baseline, Against("")).verdict == "fail"
    return "{:.1%} ({:.0%})".format(*(count / TRIALS for count in failed))


if __name__ == "__main__":
    rows = [
        (what, kind, *(failures(draw, change, number) for number in NUMBERS))
        for what, change in CHANGES.items()
        for kind, draw in DRAWS.items()
    ]
    print(tabulate(rows, ("fails", "steps", *NUMBERS), disable_numparse=True))
    rows = [
        (what, kind, *(memory_failures(draw, *growth, number) for number in NUMBERS))
        for what, growth in GROWTHS.items()
        for kind, draw in DRAWS.items()
    ]
    print(tabulate(rows, ("memory fails (by the peak alone)", "steps", *NUMBERS)))
