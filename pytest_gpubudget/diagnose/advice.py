"""What would save memory or time, from this measurement's own figures.

A saving of memory is worked out on the peak of every phase, since another may then be the highest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpubudget.model.details import Category, Composition
from pytest_gpubudget.model.measurement import Measurement

#: Advice that saves less of the peak or of the step than this is not given.
_WORTHWHILE = 0.05
#: Under autocast, what these make stays in float32.
_STAYS_WIDE = {"add", "embedding", "_softmax", "_log_softmax", "mse_loss", "pow", "exp", "sum"}
#: From this share of a step, communication dominates.
_TALKATIVE = 0.3
_MANY_SYNCS, _SLOW_DATA, _IDLE_PERCENT = 3, 0.25, 50

_ON_GPU_TIME = {
    "tf32": 'allow TF32, with torch.set_float32_matmul_precision("high")',
    "autocast": "compute in 16 bits, with torch.autocast",
    "fused_attention": "use fused attention, with F.scaled_dot_product_attention",
    "fused_optimizer": "give the optimizer fused=True",
    "channels_last": "move the model and its images to memory_format=torch.channels_last",
}

Moment = dict[Category, float]
Change = Callable[[float], float]
#: Changes the peak of the named phase.
Effect = Callable[[str, Moment], None]


@dataclass(frozen=True)
class Item:
    kind: str
    text: str
    saving_bytes: int | None = None
    #: Of a step, if all of that cost went.
    saving_s: float | None = None
    #: For a saving of time that is predicted: the card that it is for.
    gpu: str | None = None

    @property
    def subject(self) -> str:
        return "memory" if self.saving_bytes else "gpu_time" if self.gpu else "time"


@dataclass(frozen=True)
class Advice:
    items: tuple[Item, ...]
    #: Of all together, apart from predicted times. It is less than their sum where they overlap.
    total_bytes: int
    total_s: float


def of(measurement: Measurement) -> Advice:
    items, effects, composition = [], [], measurement.composition
    if composition is not None:
        calls = measurement.work.calls if measurement.work else {}
        for kind, text, effect in _on_memory(composition, " ".join(calls)):
            saving = _saving(composition, [effect])
            if saving >= _WORTHWHILE * sum(composition.categories.values()):
                items.append(Item(kind, text, saving_bytes=saving))
                effects.append(effect)
    items.sort(key=lambda item: -(item.saving_bytes or 0))
    total_bytes = max((item.saving_bytes or 0 for item in items), default=0)
    if composition is not None and effects:
        total_bytes = max(total_bytes, _saving(composition, effects))
    on_time = [*_on_communication(measurement), *_on_time(measurement)]
    total_s = sum(item.saving_s or 0 for item in on_time)
    step_s = measurement.run.step_s if measurement.run else 0.0
    return Advice((*items, *on_time, *_on_gpu_time(measurement)), total_bytes, min(total_s, step_s))


def _saving(composition: Composition, effects: Sequence[Effect]) -> int:
    moments: dict[str, Moment] = {name: dict(each) for name, each in composition.phases.items()}
    if "backward" in moments:  # By its end, all the gradients are there.
        ended: Moment = {"activations": 0, "temporaries": 0, "gradients": _gradients(composition)}
        moments["end of backward"] = moments["backward"] | ended
    for phase, moment in moments.items():
        for effect in effects:
            effect(phase, moment)
    peak = max(sum(moment.values()) for moment in moments.values())
    return round(sum(composition.categories.values()) - peak)


def _gradients(composition: Composition) -> int:
    if "optimizer" in composition.phases:
        return composition.phases["optimizer"]["gradients"]
    return composition.categories["parameters"]


def _changing(phases: Sequence[str], changes: Mapping[Category, Change]) -> Effect:
    def effect(phase: str, moment: Moment) -> None:
        if phase in phases:
            for category, change in changes.items():
                moment[category] = max(0, change(moment[category]))

    return effect


def _on_memory(c: Composition, operators: str) -> Iterator[tuple[str, str, Effect]]:
    """In an order in which their effects can be applied one after the other."""
    passes, trains = ("forward", "backward"), "backward" in c.phases
    activations = [tensors for tensors in c.tensors if tensors.category == "activations"]
    # An operator needs its input and its result, whatever is done about the rest.
    working = 2 * max((tensors.size_bytes / tensors.count for tensors in activations), default=0)

    if c.joined_bytes:
        text = "preallocate the result and fill it, instead of joining pieces with cat or stack"
        phase = "forward" if c.phase == "set-up" else c.phase
        category: Category = next(
            (t.category for t in c.tensors if t.operator in ("cat", "stack")), "inputs"
        )
        yield (
            "preallocate",
            text,
            _changing([phase], {category: lambda size: size - c.joined_bytes}),
        )
    if c.phase == "forward" and c.unused_bytes > c.categories["activations"] / 2:
        text = "run the pass that has no backward under torch.no_grad()"
        drop = c.unused_bytes - working
        yield "no_grad", text, _changing(["forward"], {"activations": lambda size: size - drop})
    elif trains:
        yield from _on_activations(c, working)
    if trains and ("zero_" in operators) and c.phases.get("forward", {}).get("gradients"):
        text = "call zero_grad(set_to_none=True)"
        yield "set_to_none", text, _changing(passes, {"gradients": lambda _: 0})
    if "optimizer" in c.phases and "_foreach_" in operators:
        text = "give the optimizer fused=True, or else foreach=False"
        yield "fused", text, _changing(["optimizer"], {"temporaries": lambda _: 0})
    if 2 * c.categories["optimizer state"] >= _gradients(c) > 0:
        text = "use an optimizer with next to no state: SGD without momentum, or Adafactor"
        everywhere = _changing([*c.phases, "end of backward"], {"optimizer state": lambda _: 0})
        in_its_step = _changing(["optimizer"], {"temporaries": lambda _: 0})

        def leaner(phase: str, moment: Moment) -> None:
            everywhere(phase, moment)
            in_its_step(phase, moment)

        yield "optimizer", text, leaner


def _on_activations(c: Composition, working: float) -> Iterator[tuple[str, str, Effect]]:
    passes, total = ("forward", "backward"), c.categories["activations"]
    if not total:
        return
    if c.recomputable:
        name = max(c.recomputable, key=c.recomputable.__getitem__)
        kept = 1 - c.recomputable[name] / total
        yield (
            "checkpoint",
            f"checkpoint {name}",
            _changing(passes, {"activations": lambda s: s * kept}),
        )
    text = "keep activations on the host, with torch.autograd.graph.save_on_cpu()"
    yield "offload", text, _changing(passes, {"activations": lambda size: min(size, working)})
    wide = sum(
        tensors.size_bytes
        for tensors in c.tensors
        if (tensors.category, tensors.dtype) == ("activations", "float32")
        and tensors.operator not in _STAYS_WIDE
    )
    if wide > total / 2 and all(t.dtype not in ("float16", "bfloat16") for t in c.tensors):
        share, casts = 1 - wide / total / 2, c.categories["parameters"] / 2
        yield (
            "mixed_precision",
            "use mixed precision, with torch.autocast",
            _changing(
                passes,
                {"activations": lambda s: s * share + casts, "temporaries": lambda s: s * share},
            ),
        )
    fixed = _of_weights_shape(c)
    yield (
        "accumulate",
        "halve the batch, and accumulate the gradients of both halves",
        _changing(
            passes,
            {
                "activations": lambda size: size / 2,
                "temporaries": lambda size: (size + min(size, fixed)) / 2,
                "gradients": lambda _: _gradients(c),
            },
        ),
    )


def _of_weights_shape(c: Composition) -> int:
    """Temporaries that no batch changes, such as a gradient before it is added to the last."""
    if c.phase not in ("forward", "backward"):
        return 0
    shaped = [(tuple(sorted(t.shape or ())), t) for t in c.tensors]
    weights = {shape for shape, t in shaped if t.category == "parameters"}
    weights -= {shape for shape, t in shaped if t.category in ("activations", "inputs")}
    return sum(
        t.size_bytes for shape, t in shaped if t.category == "temporaries" and shape in weights
    )


def _on_communication(measurement: Measurement) -> Iterator[Item]:
    found, run = measurement.distributed, measurement.run
    talks = [rank.communication for rank in found.ranks if rank.communication] if found else []
    if found is None or run is None or len(talks) < 2:
        return
    # The rank that arrives last waits for nobody, so its time is that of the transfers.
    shares = [talk.share or 0.0 for talk in talks]
    least, most = min(shares), max(shares)
    if found.straggler is not None and most - least >= _WORTHWHILE:
        text = (
            f"even out the work: the others wait for rank {found.straggler} for "
            f"{most - least:.0%} of a step"
        )
        yield Item("straggler", text, saving_s=(most - least) * run.step_s)
    if least >= _TALKATIVE:
        how = "accumulate gradients over two batches under no_sync(), or double each rank's batch"
        if {"all_gather", "reduce_scatter"} <= talks[shares.index(least)].calls.keys():
            how = "double each rank's batch, or communicate in bfloat16 by FSDP's mixed precision"
        text = f"communication takes {least:.0%} of a step: {how}"
        yield Item("communication", text, saving_s=least * run.step_s / 2)


def _on_time(measurement: Measurement) -> Iterator[Item]:
    profile, run, work = measurement.profile, measurement.run, measurement.work
    if profile is None or run is None or profile.steps < 2:
        return
    shares = {phase: seconds / profile.step_s for phase, seconds in profile.phases_s.items()}
    syncs = work.counts["syncs"].median if work else 0
    if work and syncs >= _MANY_SYNCS and shares["synchronisation"] >= _WORTHWHILE / 5:
        text = f"read values back once, not {syncs} times a step ({work.largest['syncs']})"
        yield Item("sync", text, saving_s=shares["synchronisation"] * run.step_s)
    busy = measurement.gpu.utilization_percent if measurement.gpu else None
    if shares["data"] >= _SLOW_DATA and shares["forward"]:
        text = (
            f"load data in more workers, if that is the {shares['data']:.0%} before the model runs"
        )
        yield Item("workers", text, saving_s=shares["data"] * run.step_s)
    elif busy is not None and busy < _IDLE_PERCENT and measurement.total_s >= 1:
        # NVML averages over up to a second, so it says nothing about a shorter measurement.
        text = f"use a larger batch: the GPU is busy for {busy}% of the time"
        yield Item("larger_batch", text, saving_s=(1 - busy / 100) * run.step_s)


def _on_gpu_time(measurement: Measurement) -> Iterator[Item]:
    """A test's model is often so small that the host hides what the real one would gain."""
    if (time := measurement.gpu_time) is None:
        return
    gains = sorted(time.gains.items(), key=lambda pair: (-pair[1].step_s, -pair[1].busy_s))
    for kind, gain in (pair for pair in gains if pair[0] in _ON_GPU_TIME):
        if gain.step_s >= _WORTHWHILE / 2 * time.step_s.median:
            yield Item(kind, _ON_GPU_TIME[kind], saving_s=gain.step_s, gpu=time.gpu)
        elif gain.busy_s >= _WORTHWHILE * time.busy_s.median:
            text = f"{_ON_GPU_TIME[kind]}, to shorten the card's work but not this step"
            yield Item(kind, text, saving_s=gain.busy_s, gpu=time.gpu)
