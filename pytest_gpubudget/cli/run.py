"""`gpubudget run`: a script is measured and judged as a test is. The result is a report too."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpubudget.gate.judge import Scope, judge
from pytest_gpubudget.gate.rules import leak
from pytest_gpubudget.gate.trial import Judgement, NoRuns, Trial
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.checks import Against, Finding
from pytest_gpubudget.model.errors import RunError, SettingError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings, parse_keywords
from pytest_gpubudget.model.units import counted, format_size
from pytest_gpubudget.report import document, script
from pytest_gpubudget.report.terminal import inert
from pytest_gpubudget.runs.script.exchange import Outcome, Plan, Progress
from pytest_gpubudget.runs.script.launcher import Ending, launch
from pytest_gpubudget.system import git
from pytest_gpubudget.system.processes import cause_of_death

_NO_RUNS = NoRuns(lambda: RunError("a script is run only once"))
_ELSEWHERE = (
    "its child processes used torch, and only its own is measured: predict one rank with "
    "--fake --ranks=N, or use profiler.spawn in a test"
)


def command_of(arguments: argparse.Namespace) -> list[str]:
    """The script and its own arguments."""
    command: list[str] = arguments.script
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise SettingError("name a script, as in: gpubudget run --steps=3 train.py --its --args")
    if not (arguments.module or os.path.exists(command[0])):
        is_python = os.path.basename(command[0]).startswith(("python", "torchrun", "accelerate"))
        hint = "; name the script alone, without a launcher" if is_python else ""
        raise SettingError(f"{command[0]}: there is no such file{hint}")
    return command


def plan_of(arguments: argparse.Namespace) -> Plan:
    name = cards.DEFAULT if arguments.gpu is None else arguments.gpu
    for option in ("steps", "ranks"):
        if (count := getattr(arguments, option)) is not None and count < 1:
            raise SettingError(f"--{option}: expected at least 1, got {count}")
    if arguments.ranks and not arguments.fake:
        raise SettingError("--ranks needs --fake, as the other ranks and their data do not exist")
    try:
        own = cards.parse_definitions([name]) if "=" in name else []
    except SettingError as error:
        raise SettingError(f"--gpu: {error}") from None
    try:
        fields = parse_keywords({"gpu": own[0].name if own else name, "mb": arguments.mb}, own)
    except SettingError as error:
        raise SettingError(f"--{error}") from None
    settings = Settings(**fields, fake=arguments.fake, slowdown=None)
    is_predicted = settings.fake or (arguments.gpu is not None and settings.gpu is not None)
    return Plan(settings, arguments.steps, may_use_a_gpu=not is_predicted, ranks=arguments.ranks)


def run(command: list[str], is_module: bool, plan: Plan) -> tuple[int, dict[str, Any] | None]:
    """Runs it, and prints what was found. Returns the exit status and the report, if any."""
    ending = launch(["-m" if is_module else "--", *command], plan, _show_progress)
    name, outcome = command[0], ending.outcome or Outcome()
    status, heading = _status(ending.status, outcome), f"{name} {_how_it_ended(ending)}"
    measurement = outcome.measurement
    if measurement is None or not (
        measurement.memory.peak_allocated_bytes or outcome.out_of_memory
    ):
        print(f"gpubudget run: {inert(heading)}. {_what_is_known(ending, plan)}", file=sys.stderr)
        return status or 2, None
    judgement = _judged(measurement, outcome, plan.settings, is_whole=not status)
    record = document.build_record(judgement, plan.settings, outcome.environment, {}, [], True)
    verdict = "failed" if status or judgement.failed else "passed"
    tests = [(name, verdict, heading if status else None, record)]
    report = document.build(tests, mode="check", commit=git.head(Path()))
    print("", *script.render(report, heading, outcome.steps, is_whole=not status), sep="\n")
    return status or int(judgement.failed), report


def _status(scripts: int, outcome: Outcome) -> int:
    """The script's own, with a signal as a shell reports it."""
    if outcome.obstacle:
        return 2
    if outcome.was_stopped:
        return 0
    if scripts and outcome.error == KeyboardInterrupt.__name__:  # Python may say 1, a misfit's.
        return 128 + signal.SIGINT
    return scripts if scripts >= 0 else 128 - scripts


def _judged(
    measurement: Measurement, outcome: Outcome, settings: Settings, is_whole: bool
) -> Judgement:
    """There is no baseline, so only the budget and the size of the card can fail."""
    against = Against(outcome.environment["torch"])
    trial = Trial([measurement], settings, _NO_RUNS, against)
    judgement = judge(trial, lambda _: None, Scope())
    if not is_whole:  # A part of the work can be over a limit, but cannot pass it.
        judgement.checks = [check for check in judgement.checks if check.verdict == "fail"]
    if (ran_out := outcome.out_of_memory) is not None:
        judgement.add(replace(ran_out, finding=script.ran_out(ran_out.finding)))
    leaking, _ = leak.check(measurement, settings, None)
    if leaking is not None and leaking.finding.reason == "leaks":
        judgement.warnings.append(Finding("known_leak", parts=(leaking.finding, *leaking.notes)))
    memory = measurement.memory
    notes = [memory.incomplete, memory.elsewhere and _ELSEWHERE, outcome.obstacle]
    notes += memory.prediction.assumed if memory.prediction else ()
    judgement.warnings += [Finding("text", text=note) for note in notes if note]
    return judgement


def _how_it_ended(ending: Ending) -> str:
    outcome, progress = ending.outcome, ending.progress
    steps = outcome.steps if outcome else progress.steps if progress else 0
    after = f"after {counted(steps, 'optimizer step')}" if steps else "without an optimizer step"
    if outcome is not None and outcome.was_stopped:
        return f"was stopped {after}"
    if outcome is not None and outcome.error and ending.status:
        return f"raised {after}: {outcome.error.rstrip('.')}"
    return f"ended {after}" + (f", with {cause_of_death(ending.status)}" if ending.status else "")


def _what_is_known(ending: Ending, plan: Plan) -> str:
    """Of a script that has left no measurement, or one without a peak."""
    outcome, progress = ending.outcome, ending.progress
    if progress is None:
        return "Nothing was measured: it did not import torch in its own process."
    if outcome is None:
        is_too_large = ending.status == -9 and not plan.settings.fake
        known = f"Until then: {_so_far(progress)}." if progress.steps else "Nothing was measured."
        return known + " --fake predicts without the memory." * is_too_large
    memory = outcome.measurement.memory if outcome.measurement else None
    why = outcome.obstacle or (memory and memory.elsewhere and _ELSEWHERE)
    if not why and plan.settings.gpu is not None:
        more = " until then" if ending.status else " (--gpu=none measures tensors on the CPU)"
        why = f"it put no tensor on the GPU{more}"
    return f"Nothing was measured: {why or 'it made no tensor'}."


def _so_far(progress: Progress) -> str:
    if not progress.steps:
        return "no optimizer step yet"
    text = counted(progress.steps, "optimizer step")
    text += f", peak {format_size(progress.peak_bytes)}" if progress.peak_bytes else ""
    return text + (
        f", predicted for {progress.card}" if progress.peak_bytes and progress.card else ""
    )


def _show_progress(progress: Progress, seconds: float) -> None:
    print(f"gpubudget run: {seconds:.0f} s, {_so_far(progress)}", file=sys.stderr, flush=True)
