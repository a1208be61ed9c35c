"""Every number that decides a verdict. docs/timing.md and docs/memory.md give the reasons."""

from dataclasses import dataclass

from pytest_gpubudget.model.units import MIB, Margin


@dataclass(frozen=True)
class Thresholds:
    #: The smallest changes that fail, unless a marker says otherwise.
    slowdown: float = 0.10
    growth: Margin = Margin(share=0.02, size_bytes=MIB)  # noqa: RUF009 (frozen)
    work: float = 0.10
    #: An update leaves a figure alone that moved by less than this share.
    unchanged: float = 0.005
    #: A leak that the baseline has is new again at this many times its rate.
    worse_leak: float = 2
    #: Under other rules of prediction, only a model this many times as large fails.
    much_larger: float = 1.5
    #: From this many steps the median step's counters speak for all; below it, the lightest's.
    many_steps: int = 10
    #: Steps that differ fail if none has shrunk, and chance would make them grow so this rarely.
    steps_alpha: float = 0.01
    #: The standard errors by which other batches may move a mean step.
    deviations: float = 3
    #: So many batches that only grow were sorted.
    sorted_steps: int = 5
    #: What a counter has to gain in a mean step: about one in each, and not a log now and then.
    least_count: float = 0.75
    #: What precedes or follows a loop fails from this factor on its predicted time.
    stages: float = 3
    #: Operators that grow by views alone fail from this factor.
    views: float = 2
    #: A lone step may include the test's assertions, so it may read this many more values.
    assertions: int = 3
    #: A step that has got faster may gain the syncs of a `GradScaler`, one for each optimizer.
    scalers_syncs: int = 2
    #: One recompile is how torch.compile learns that a shape varies.
    recompiles: int = 1
    #: Counters that move by little for no fault of the code have to grow by this as well.
    bus_bytes: int = 4096
    segments: float = 1.0
    #: A CPU is about a hundred times slower, so FLOPs on the host count from this share of all.
    host_flops: float = 0.01
    #: Reserved memory comes in segments of 20 MiB and more, so its unused part fails from this.
    fragmentation: Margin = Margin(share=0.25, size_bytes=64 * MIB)  # noqa: RUF009 (frozen)
    #: Fresh runs in a baseline, and those that have to be over a ceiling on time.
    runs: int = 8
    ceiling_runs: int = 3
    #: A time fails only after one of these numbers of runs. The looks share the error rate.
    looks: tuple[int, ...] = (8, 16)
    alpha: float = 0.0005
    #: The same against a revision, in pairs of runs.
    pair_looks: tuple[int, ...] = (6, 12, 18)
    pair_alpha: float = 0.003
    #: A check that could not have seen this many times its floor is inconclusive, not a pass.
    blind: float = 3
    #: A shared host's own speed changes twofold. So without a t-test, a step fails from these
    #: factors: if it is not run again, if fresh runs failed, and between two saved reports.
    coarse: float = 3
    beyond_noise: float = 4
    few_runs: float = 2
    #: From this speed-up a step is timed on all of torch's threads.
    threads_worth_it: float = 1.4


THRESHOLDS = Thresholds()
