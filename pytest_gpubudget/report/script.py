"""What `gpubudget run` prints: the report of one script, as answers and not as a table."""

from collections.abc import Iterator

from pytest_gpubudget.diagnose import memory as diagnosis
from pytest_gpubudget.model.checks import Against, Finding
from pytest_gpubudget.model.units import format_duration, format_size
from pytest_gpubudget.report import causes, figures, loading, ranks, summary
from pytest_gpubudget.report.figures import Json
from pytest_gpubudget.report.sentences import sentence
from pytest_gpubudget.report.terminal import inert

#: The checks whose answer the line about the card gives.
_ON_THE_FIT = ("does_not_fit", "may_not_fit")


def render(document: Json, heading: str, steps: int, is_whole: bool) -> Iterator[str]:
    """`steps` are those of an optimizer. `is_whole` is False for a script that failed."""
    (test,) = document["tests"]
    (measurement,) = test["measurements"]
    lines = [f"gpubudget run: {heading}", summary.device_line(document) or "", ""]
    if measurement["memory"]["peak_allocated_bytes"]:
        lines += [_peak(measurement["memory"], steps, is_whole)]
        lines += _fit(test, document["environment"], is_whole)
    checks = (check for check in test["checks"] if check["reason"] not in _ON_THE_FIT)
    lines += [check["message"].partition("\n")[0] for check in checks]
    lines += [*_times(measurement, steps), *ranks.sentences(measurement)]
    lines += [*_composition(measurement), *_advice(test)]
    if remarks := list(_remarks(test, steps, is_whole)):
        lines += ["", *remarks]
    return (inert(part).rstrip() for line in lines for part in line.split("\n"))


def ran_out(finding: Finding) -> Finding:
    """A test's finding about running out of memory, worded for a script."""
    facts = finding.facts
    if finding.reason == "host_ran_out":
        text = f"The host ran out of memory, not a GPU: the script asked for {facts['asked']}."
        return Finding("text", text=text + " --fake predicts without it." * facts["on_cpu"])
    held = f" while it held {format_size(facts['held'])}" if facts["held"] else ""
    return Finding("text", text=f"The GPU ran out of memory: it asked for {facts['asked']}{held}.")


def _peak(memory: Json, steps: int, is_whole: bool) -> str:
    text = f"Peak{'' if is_whole else ' until then'}: {format_size(memory['peak_allocated_bytes'])}"
    if memory["peak_reserved_bytes"]:
        text += f" allocated, {format_size(memory['peak_reserved_bytes'])} reserved"
    if steps and memory["peak_step"]:
        return f"{text}, in step {memory['peak_step']}"
    return text + ", after the last step" * bool(steps)


def _fit(test: Json, environment: Json, is_whole: bool) -> Iterator[str]:
    memory = test["measurements"][0]["memory"]
    if said := [c["message"] for c in test["checks"] if c["reason"] in _ON_THE_FIT]:
        yield said[0].partition("\n")[0]
        return
    if not (environment["gpu"] and is_whole) or memory["elsewhere"] or memory["incomplete"]:
        return
    size, room = memory["peak_process_bytes"], environment["gpu_memory_bytes"]
    included = "the allocator's cache and the CUDA context"
    if memory["prediction"]:
        size = figures.needs(memory)
    elif size is None:
        size, included = memory["peak_reserved_bytes"], "the allocator's cache"
    share = f"{format_size(size)} of {format_size(room)}"
    yield f"It fits the {environment['gpu']}: {share}, with {included}"


def _times(measurement: Json, steps: int) -> Iterator[str]:
    what = "Step time" if steps > 1 else "Time, set-up included"
    if (predicted_ms := measurement.get("gpu_step_ms")) is not None:
        card = figures.card_of(measurement)
        yield f"{what}: {format_duration(predicted_ms / 1e3)}, predicted for {card}"
    elif measurement["step_ms"] is not None and not figures.card_of(measurement):
        tracking = ", tracking included" * bool(measurement["step_includes_tracking"])
        yield f"{what}: {format_duration(measurement['step_ms'] / 1e3)}, measured{tracking}"


def _composition(measurement: Json) -> Iterator[str]:
    if (composition := loading.measurement_of(measurement).composition) is not None:
        yield from (sentence(each, Against("")) for each in diagnosis.causes(composition, None))


def _advice(test: Json) -> Iterator[str]:
    """With what is enough, if the peak is over the budget or the card's size."""
    advice = test["measurements"][0]["advice"]
    failed = (c for c in test["checks"] if c["verdict"] == "fail" and c["value"] and c["reference"])
    excess = max((check["value"] - check["reference"] for check in failed), default=0)
    on_memory = [item for item in advice["items"] if item["saving_bytes"]]
    on_time = [item for item in advice["items"] if not item["saving_bytes"]]
    if on_memory and advice["total_bytes"] > max(item["saving_bytes"] for item in on_memory):
        total = {"text": "all together", "saving_bytes": advice["total_bytes"], "saving_s": None}
        on_memory.append(total)
    if excess > 0:
        yield f"\nTo fit, it has to save {format_size(excess)}." + " Try" * bool(on_memory)
    elif on_memory:
        yield "\nTo save memory, try"
    for item in on_memory:
        yield f"  {causes.advised(item)}" + ": enough" * (0 < excess <= item["saving_bytes"])
    if excess > advice["total_bytes"]:
        lead = "That is not enough: it" if on_memory else "It"
        yield f"{lead} needs a smaller model or batch, or more GPU memory."
    if on_time and excess <= 0:
        yield from ("\nTo save time, try", *(f"  {causes.advised(item)}" for item in on_time))


def _remarks(test: Json, steps: int, is_whole: bool) -> Iterator[str]:
    measurement = test["measurements"][0]
    memory = measurement["memory"]
    if memory["source"] == "measured":
        yield "For what the memory is made of, and advice, predict it: name the card with --gpu."
    if is_whole and steps == 1:
        yield "An optimizer's state is there only from the second step, which may need more."
    elif is_whole and steps > 2 and memory["peak_step"] == steps:
        yield "The peak was still rising in the last step, so later ones may need more."
    if memory["prediction"] and (names := memory["prediction"]["not_derived"]):
        yield sentence(Finding("not_derived", names=names), Against(""))
    yield from (f"Warning: {warning}" for warning in test["warnings"])
