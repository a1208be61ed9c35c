"""Putting findings into words.

A template names the finding's facts, and the fields of its check. `{value:size}` gives a unit, and
`{gpu:?, for $}` is left out unless the fact is there. `{other}` is what was compared with.
"""

import string
from collections.abc import Callable
from typing import Any

from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.model.measurement import NO_LINE
from pytest_gpubudget.model.units import (
    counted,
    format_change,
    format_duration,
    format_excess,
    format_size,
)
from pytest_gpubudget.report import causes

_SIZES = "{value:size} > {reference:size} ({excess})"
_MOVED = "{reference:size} → {value:size} ({excess})"
_TIMES = "{reference:time} → {value:time}"
_OVER = "{value:time} > {reference:time} ({excess:change})"
_WHERE, _GPU = "{worst:?, on $}", "{gpu:?, predicted for $}"
_AGAIN = "record it again with --update-baselines"
_FULL_RUNS = "--gpu-budget-full-runs records enough for a verdict"
_BY_CHANCE = "in too few of the steps to tell that from other batches or a rare event"
_REDRAWN = "They seem to be drawn from other random numbers: give your data a generator of its own"
_STAGE = (
    "predicted for {gpu}: {is_work:?the card's work }{then:time} → {now:time}, "
    "×{ratio:.1f} with no more FLOPs"
)
_IN_TURNS = "not gated, as a step now has a turn of each optimizer{record}"
_UNTIMED = "Step time was not compared:"
_TRACED = "it ran under coverage or a debugger, which changes its speed"

SENTENCES: dict[str, str | Callable[..., str]] = {
    "text": "{text}",
    # Budgets
    "cpu_peak": "CPU tensor bytes" + _WHERE,
    "measured_peak": "{metric} GPU memory, measured" + _WHERE,
    "predicted_peak": "{metric} GPU memory" + _GPU + _WHERE,
    "in_budget": "{value:size} is within the budget of {reference:size}, {kind}",
    "in_tolerance": "{value:size} is within the tolerance over {reference:size}, {kind}",
    "over_budget": "GPU budget exceeded: " + _SIZES + ", {kind}",
    "tolerance": "The tolerance allows up to {limit:size}.",
    "unchecked": 'The budget{metric:? on metric="$"} cannot be checked: {why}',
    "straddled": "The budget of {reference:size} cannot be checked: by cuDNN's workspaces, the "
    "peak lies between {least:size} and {most:size}, {kind}",
    "misfit": causes.misfit,
    "does_not_fit": "It {misfit}",
    "may_not_fit": "It {misfit}, but cuDNN's workspaces could explain it",
    "in_host_budget": "Host memory grew by {value:size} of {reference:size}",
    "over_host_budget": f"Host memory budget (host_mb) exceeded: {_SIZES}, growth of "
    "resident memory",
    "host_unreadable": "host_mb cannot be checked: resident memory is not readable",
    "gpu_ran_out": "GPU budget exceeded: out of memory. The test asked for {asked}"
    "{held:size? while it held $}{reference:size?; its budget is $}.",
    "host_ran_out": "The host ran out of memory, not a GPU. The test asked for {asked}."
    "{on_cpu:? To predict a training that is too large for this machine, mark it fake=True.}",
    "raised": "{error}\nAt {file}:{number}: {source}",
    "inherited": "Earlier tests added {size:size} to shared fixtures, which could explain it: run "
    "this test on its own.",
    "peak_step": "The peak fell in step {step} of {steps}.",
    "held_before": "Held before the test began: {held:list}.",
    "fixture": "{name} {size:size}",
    "used_tensors": "tensors that it used {size:size}",
    "not_derived": "Not derived, so the real peak may differ: {names:list}.",
    "in_ceiling": "The median step of {value:time} is within step_ms, {reference:time}",
    "over_ceiling": "Step time budget (step_ms) exceeded: " + _OVER,
    "in_gpu_ceiling": "The step predicted for {gpu}, {value:time} and at most {most:time}, is "
    "within step_ms, {reference:time}",
    "over_gpu_ceiling": "Step time budget (step_ms) exceeded: {value:time} > {reference:time}, "
    "predicted for {gpu}. Even the low end of its range is {least:time}",
    "may_be_over_ceiling": "The median step is over step_ms, " + _OVER + ", but {doubt}",
    "waiting": "waiting for a core, or the spread between runs, could explain it",
    "tracking": "tracking could explain it; rerun=True times the test without it",
    "traced": _TRACED,
    # Memory against a baseline
    "peaks": _MOVED + ", {kind}{torch:version}{unseen:size?; without $ from before the test, which "
    "the baseline lacks until it is recorded again}{ratio:.3f?; ×$, which is exact}"
    "{is_chance:?; the garbage collector freed a reference cycle at other moments}",
    "same_memory": "Memory matches {other}: {figures}",
    "shrank": "Memory improved: {figures}.{keep}",
    "grew": "Memory grew against {other}: {figures}",
    "peak_of_other_batches": "Memory grew, but only by batches that are larger than any in "
    "{other}: {figures}. " + _REDRAWN,
    "peak_of_threads": "Memory grew, but by no more than other threads held, whose timing is "
    "chance: {figures}. A budget (mb=) still applies",
    "peak_of_a_search": "Memory grew, but by no more than the workspace that cudnn.benchmark "
    "chose, which can be another in each run: {figures}. A budget (mb=) still applies",
    "peak_of_the_host": "Memory grew, but the test puts nothing on the GPU and has no marker, so "
    "all its tensors count, and in {other} they did not: {figures}",
    "all_on_the_host": "The test puts nothing on the GPU, so all its tensors count as if they were "
    "there.",
    "growth_fails": "Growth fails from {size:size}.{accept}",
    "more_parameters": "The rules of prediction have changed too, but the model's parameters are "
    "×{ratio:.1f}.",
    "more_flops": "The rules of prediction have changed too, but a step's FLOPs are ×{ratio:.1f}.",
    "fragmented": "The allocator reserves more than for {other}, though the tensors do not need "
    "it: " + _MOVED + ", {kind}",
    "reserved_by": causes.reserved_by,
    "defragment": "No cached block fits a request that is larger than those before. Run the "
    "largest batch first, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "uncompared": "Memory cannot be compared: {why}",
    "nothing_seen": "Memory cannot be compared: no tensor was seen in {other}",
    "other_case": "Nothing to compare with: in {other} this id had other parameters, as pytest "
    "numbers cases by their position",
    "no_memory_baseline": "No memory baseline: record one with --update-baselines{others}",
    "other_peaks": " (peaks from {names:list} are not comparable with {own})",
    "memory_new": "memory none → {value:size}" + _GPU,
    "memory_kept": "memory unchanged at {value:size}" + _GPU,
    "memory_moved": "memory " + _MOVED + _GPU,
    "memory_unrecorded": "No memory baseline recorded: {why}",
    "grown_fixture": "an earlier test grew a shared fixture; update this test on its own",
    # Leaks
    "no_leak": "No leak in {steps} steps",
    "too_few_samples": "A leak cannot be seen in under {least} sampled steps",
    "leaks": causes.leaks,
    "made_by": "  made by {line}  {source:source}",
    "held_by": "  held by {holder}",
    "budget_ahead": "  the budget would be hit after {steps:,} more steps",
    "detach": "Detach what you keep, or keep .item().",
    "new_leak": "It is new since {other}.{accept}",
    "known_leak": "{parts:clauses}",
    # Counters
    "counter": causes.counter,
    "recompiles": "recompiles {old} → {new} in {steps} steps",
    "same_work": "The counters match {other}: {operators:,} operators a step",
    "less_work": "Less work in a step: {counters:clauses}.{keep}",
    "more_work": "More work in a step than {other}: {counters:clauses}",
    "work_steps_differ": "The work has grown, but " + _BY_CHANCE + ": {counters:clauses}",
    "other_order": "{grown}. The order of the tests could explain that, as this one's only step "
    "uses what others leave behind: give it a second step",
    "work_outweighed": "More work in a step, but in less time: {counters:clauses}",
    "work_for_waits": "More work in a step, but with fewer waits for the GPU: {counters:clauses}",
    "other_torch": "As the baseline is from torch {then} and this is {now}, this is only reported. "
    "{work}",
    "calls": lambda name, old, new, line: f"  {name} {old:g} → {new:g} a step, {line or NO_LINE}",
    "line_count": causes.line_count,
    "most_work": lambda name, site, line: f"  most {causes.COUNTERS[name]}: {site}",
    "work_fails": "Growth fails from {floor:percent}.{accept}",
    "no_counters": "No counters in the baseline: record them with --update-baselines",
    "uncounted": "Work was not counted: {why}",
    "work_new": "work none → {operators:,} operators a step",
    "work_kept": "work unchanged{on:? on torch $}",
    "work_moved": "{counters:list}",
    # Time against a baseline
    "times": "{change:change} ({basis}); raw median step " + _TIMES + ", reference step "
    "{pace:change}{threads:?$}{narrowed:?$}{torch:version}",
    "one_run": "95% prediction interval {interval:range}; one run has no p",
    "fresh_runs": "95% CI {interval:range}, p = {p:.2g}, {runs:#fresh run} against {old_runs}",
    "threads": "; torch had {then:#thread} then, {now} now",
    "one_thread": "; timed on one thread{then:? then}",
    "pairs": _TIMES + ", ×{ratio:.3f} ({change:change}, 95% CI {interval:range}, p = {p:.2g}, "
    "{pairs:#pair} of runs)",
    "few_runs": "{change:change} at the same pace ({runs:#run} against {old_runs}); raw median "
    "step " + _TIMES,
    "same_time": "Step time matches {other}: {figures}",
    "faster": "Faster than {other}: step time {figures}",
    "time_improved": "Step time improved: {figures}.{keep}",
    "slower": "Slower than {other}: step time {figures}",
    "slowdown_fails": "A slowdown fails from {floor:percent}.{accept}",
    "time_of_other_batches": "{slower}. Larger batches could explain that. " + _REDRAWN,
    "beyond_noise": "No noise explains that, so it fails without more runs: {why}",
    "not_timed_again": "It could not be timed again: {why}",
    "far_slower": "Slower than {other}: step time " + _TIMES + ", ×{ratio:.1f}"
    "{was_tracked:?, tracking included}{torch:version}",
    "no_fresh_run_needed": "No noise explains that, so it fails without a fresh run.{accept}",
    "unconfirmed": "Step time {figures}. Not confirmed: {why}",
    "too_few_runs": "Step time {figures}. That is too few to tell: " + _FULL_RUNS,
    "hidden": "Step time {figures}. Noise hides the answer: {noise}. The smallest slowdown that "
    "could have been seen is {least:reach}",
    "contention": "other processes kept the test's threads waiting for a core",
    "lower_clock": "the GPU's clock was {now} MHz, and {then} MHz for the baseline",
    "faster_machine": "the machine ran {ratio:.1f} times as fast as for the baseline",
    "busy_baseline": "the baseline was recorded on a busy machine; record it again",
    "runs_vary": "the baseline's runs vary by {then:.1%}{today:.1%?, today's by $}, and "
    "{drift:.1%} of drift is allowed for",
    "pairs_vary": "the pairs vary by {spread:.1%}",
    "time_uncompared": _UNTIMED + " {why}",
    "only_traced": f"{_UNTIMED} {_TRACED}, and {{why}}",
    "only_tracked_steps": f"{_UNTIMED} a report has only steps under tracking, coverage or a "
    f"debugger. {_FULL_RUNS}",
    "other_blocks": f"{_UNTIMED} only one of the reports has the GPU's steps timed in blocks",
    "other_threads": f"{_UNTIMED} only one of the reports has the steps timed on one thread. "
    + _FULL_RUNS,
    "no_more_runs": "the report has no more runs; " + _FULL_RUNS,
    "run_failed": "{why}. If the test cannot run twice, mark it rerun=False",
    "run_lacks_it": "a fresh run lacked this measurement",
    "run_traced": "a fresh process was under coverage or a debugger",
    "no_time_baseline": "No timing baseline for this hardware: record one with --update-baselines"
    "{others:list? (times from $ are not comparable)}",
    "recorded": "{value:time} ±{spread:.1%}{is_narrowed:? on one thread}",
    "time_new": "step time none → {after}",
    "time_kept": "step time unchanged at {reference:time} ({change:change} at the same pace)",
    "time_moved": "step time {reference:time} → {after} ({change:change} at the same pace)",
    "coarse_moved": "step time " + _TIMES,
    "now_in_blocks": "step time {before:time} → {after} (now timed in blocks of steps)",
    "now_otherwise": "step time {before:time} → {after} (now timed in another way)",
    "time_disturbed": "Step time recorded as {after}, but {noise}",
    "time_stays": "The timing baseline stays at {reference:time}, as {noise}",
    "time_unrecorded": "No timing baseline recorded: {why}",
    # The predicted GPU time against a baseline
    "gpu_times": "predicted for {gpu}: " + _TIMES + " a {is_mean:?mean }step ({change:change}); "
    "the card's work {busy_then:time} → {busy_now:time}{busy_change:change? ($)}",
    "same_gpu_time": "GPU time matches {other}, {figures}",
    "gpu_steps_differ": "GPU time has grown, but " + _BY_CHANCE + ": {figures}",
    "gpu_took_over": "GPU time has grown by work that the host did in {other}, {figures}",
    "gpu_regrouped": "Faster on the GPU than {other}, though its passes over memory take longer at "
    "this size, {figures}",
    "gpu_faster": "Faster on the GPU than {other}, {figures}.{keep}",
    "gpu_slower": "Slower on the GPU than {other}, {figures}",
    "gpu_busier": "More work for the GPU than in {other}, though the host has less, {figures}",
    "slower_before": "Slower on the GPU than {other} until the first step ends, " + _STAGE,
    "slower_after": "Slower on the GPU than {other} after the last step, " + _STAGE,
    "stage_fails": "Outside the counted steps, a slowdown fails from ×{factor:g}.{accept}",
    "stages_moved": "GPU time outside the counted steps recorded" + _GPU,
    "time_outweighed": "The CPU's time is not judged, as its kernels say nothing of a GPU's, and "
    "the predicted step has improved. {slower}",
    "gpu_time_new": "GPU step none → {value:time}" + _GPU,
    "gpu_time_kept": "GPU step unchanged at {value:time}",
    "gpu_time_moved": "GPU step " + _TIMES + _GPU,
    "gpu_time_grew": lambda is_work: (
        "\nWhere the " + ("card's work" if is_work else "step") + " grew"
    ),
    "gpu_time_goes": "\nWhere the time goes",
    "gpu_line": causes.gpu_line,
    "time_not_derived": "Not derived, so the real time may differ: {names:list}.",
    # A revision, or another report
    "new_test": "The test is new: it does not exist in {other}",
    "new_measurement": "The measurement is new: it does not exist in {other}",
    "revision_failed": "Not compared with {other}: {why}",
    "not_in_report": "It is not in {other}",
    "unlike_peaks": "Peaks in {other} are not comparable: they are {kind}",
    "unlike_times": "Times in {other} are not comparable: they are from {key}",
    # Causes
    "composition": causes.composition,
    "largest_growth": "Largest growth",
    "largest_tensors": "Largest tensors",
    "tensors": causes.tensors,
    "cycle": "Only the garbage collector frees what {line} makes: {holder}.",
    "time_grew": "\nWhere the step grew, in an instrumented run",
    "time_goes": "\nWhere the time goes, in an instrumented run",
    "setting": "  setting   {name}: {old} → {new}",
    "time_in": causes.time_in,
    "advice": causes.advice,
    # What was not checked
    "no_data": "time is not measured on tensors without data",
    "no_rerun": "time fails only if repeated steps take {factor:g} times as long, as rerun is off",
    "no_rerun_to_count": "work is not counted on a GPU, as rerun is off",
    "cpu_ceiling": "step_ms applies on a CPU only with --gpu-budget-device=cpu",
    "ceiling_in_range": "step_ms is not checked, as the real step may lie on either side of it",
    "lone_step": "counters and GPU time are not gated: the only step includes the set-up, and "
    "those of {other} do not{record}",
    "other_counted_steps": f"counters are {_IN_TURNS}",
    "other_timed_steps": f"time is {_IN_TURNS}",
    "no_gpu_time_baseline": "the predicted GPU time is not gated, as {other} has none{record}",
    "other_time_model": "the predicted GPU time is not gated, as {other} is from other rules or "
    "other figures for the card{record}",
    "other_rules": "the baseline is from other rules of prediction, so only a much larger model "
    "can fail: " + _AGAIN,
    "unredirected": "time is not gated, as its baseline was taken without the predicted GPU: "
    + _AGAIN,
    # Warnings
    "renamed": "it was compared with the baseline of {former}, as it seems to have been renamed or "
    "moved: --update-baselines records it under its own name",
    "more_gpus": "it used {used} GPUs; mark it gpus={used}, so that no other test measures on them",
    "outside": "outside the measured steps the test peaked at {size:size}{cause}"
    "{is_over:?, over its budget}: measure that with profiler.measure()",
    "made_outside": " ({size:size} from {line})",
    "shared_grew": "an earlier test grew the shared {what} {name!r} by {size:size}, so this test's "
    "peak may depend on the order of the tests",
    "imported_plainly": "{module} was imported as if there were no GPU, as it failed with the "
    "predicted one ({why})",
}
_UNITS: dict[str, Callable[[Any], str]] = {
    "size": format_size,
    "time": format_duration,
    "change": format_change,
    "range": lambda ends: " to ".join(map(format_change, ends)),
    "percent": lambda share: f"{share * 100:g}%",
    "reach": lambda share: f"{share:.0%}" if share < 10 else "over 1000%",
    "source": causes.shortened,
}


def message(check: Check, against: Against) -> str:
    """Its finding on the first line, and its notes below."""
    wording = _Wording(against, vars(check))
    if check.value is not None and check.reference:
        wording.known["excess"] = format_excess(check.value, check.reference)
    return "\n".join(filter(None, map(wording.of, (check.finding, *check.notes))))


def sentence(finding: Finding, against: Against) -> str:
    return _Wording(against, {}).of(finding)


class _Wording(string.Formatter):
    def __init__(self, against: Against, fields: dict[str, Any]) -> None:
        self._torch, is_stored = against.torch, against.revision is None
        self.known = fields | {
            "other": against.revision or "the baseline",
            "accept": " If it is intended, accept it with --update-baselines." * is_stored,
            "record": ": record it with --update-baselines" * is_stored,
            "keep": " Keep it with --update-baselines." * is_stored,
        }

    def of(self, finding: Finding) -> str:
        if callable(template := SENTENCES[finding.reason]):
            return template(**finding.facts)
        return self.vformat(template, (), self.known | finding.facts)

    def format_field(self, value: Any, format_spec: str) -> str:
        unit, is_optional, around = format_spec.partition("?")
        if value is None or (is_optional and not value):
            return ""
        if isinstance(value, Finding):
            text = self.of(value)
        elif unit in ("list", "clauses"):
            parts = (self.format_field(each, "").strip() for each in value)
            text = (", " if unit == "list" else "; ").join(parts)
        elif unit == "version":
            text = f"; the baseline is from torch {value}, this is {self._torch}"
            text *= value != self._torch
        elif unit.startswith("#"):
            text = counted(value, unit[1:])
        else:
            text = _UNITS[unit](value) if unit in _UNITS else format(value, unit)
        return around.replace("$", text) if is_optional else text
