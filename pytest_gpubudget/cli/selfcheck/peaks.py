"""Each training's peak three times: read from torch, measured by the plugin, and predicted."""

import gc
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil
import torch

from pytest_gpubudget.cli.selfcheck import calibration, suite
from pytest_gpubudget.cli.selfcheck.runner import Batch, Job, Record, Runner, why_missing
from pytest_gpubudget.cli.selfcheck.workloads.trainings import TRAININGS
from pytest_gpubudget.devices.environment import usable_cores
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.tracking import internals

#: The optimizer's state is there from the second call, and a CUDA graph replays from the third.
CALLS = 3
#: How far the plugin may be from torch. A search leaves other free blocks behind than a repeat.
TOLERANCE, TOLERANCE_AFTER_SEARCH = 0.001, 0.02
#: What one process may need, on the card and on the host.
_CARD_BYTES, _HOST_BYTES = 6144 * MIB, 4096 * MIB

_TEST = f"""\
@pytest.mark.gpu_budget(rerun=False, leaks=None, fake=os.environ["SELFCHECK_FAKE"] == "True")
def test_peak(profiler):
    step = trainings.TRAININGS[os.environ["SELFCHECK_CASE"]](profiler.device)
    profiler(step, warmup=1, steps={CALLS - 1})
"""


def run(runner: Runner, device: torch.device, environment: Record, names: Sequence[str]) -> Record:
    folder = suite.write(Path(tempfile.mkdtemp(dir=runner.folder)), _TEST)
    card = environment["card"]
    records: Record = {name: {"torch": {}, "plugin": {}, "predicted": {}} for name in names}
    shared: list[Batch] = []
    alone: list[Batch] = []
    predictions: list[Batch] = []
    for name in sorted(names, key=lambda name: not TRAININGS[name].compile_mode):  # Slowest first.
        record, case = records[name], TRAININGS[name]
        job = partial(_job, runner, name)
        predictions.append([job(record, "predicted", partial(_predicted, folder, card))])
        if device.type != "cuda":
            record["torch"]["not_run"] = record["plugin"]["not_run"] = "there is no card"
            continue
        # cuDNN's search takes what memory is free, and picks by the clock.
        (alone if case.cudnn_benchmark else shared).extend(
            [
                [job(record, "torch", partial(_read_from_torch, name, device))],
                [job(record, "plugin", partial(_measured, folder, name, device))],
            ]
        )
    cores = min(usable_cores(), psutil.virtual_memory().available // _HOST_BYTES)
    on_card = min(cores * 3 // 4, card["memory_bytes"] // _CARD_BYTES)
    runner.in_turn(*alone)
    runner.run(
        (shared, 1 if environment["is_exclusive"] else on_card),
        (predictions, cores // 2 if shared else cores),
    )
    return {name: record | judge(name, record) for name, record in records.items()}


def predict(runner: Runner, card: Record, names: Sequence[str]) -> Record:
    """By name, what `run` saves as `predicted`, for the card of a saved campaign."""
    found = run(runner, torch.device("cpu"), {"card": card, "is_exclusive": False}, names)
    return {name: record["predicted"] for name, record in found.items()}


def judge(name: str, record: Record) -> Record:
    """The true peaks, the verdict on the plugin's, and the prediction's error."""
    searches, plugin = TRAININGS[name].searches, record["plugin"]
    truth = plugin.get("repeat", {}) if searches else record["torch"]
    truth = {key: truth.get(key) for key in ("allocated_bytes", "reserved_bytes")}

    def off_by(side: Record, key: str) -> float | None:
        return side[key] / truth[key] - 1 if side.get(key) and truth[key] else None

    if "error" in plugin and not why_missing(record["torch"]):
        verdict = "fail"
    elif why_missing(plugin) or not truth["allocated_bytes"]:
        verdict = "error" if "error" in record["torch"] else "not run"
    else:
        keys = ["allocated_bytes"] if searches else list(truth)
        limit = TOLERANCE_AFTER_SEARCH if searches else TOLERANCE
        errors = [off_by(plugin, key) for key in keys]
        verdict = "pass" if all(e is not None and abs(e) <= limit for e in errors) else "fail"
    error = off_by(record["predicted"], "allocated_bytes")
    return {"truth": truth, "verdict": verdict, "prediction_error": error}


def compiler_cache(runner: Runner, name: str, side: str = "plugin") -> dict[str, str]:
    """Each side begins with an empty one, so that each meets the autotuning."""
    folder = runner.folder / "compiled" / side / name
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}


def _job(runner: Runner, name: str, record: Record, side: str, work: partial[Record]) -> Job:
    environ = compiler_cache(runner, name, side) | {
        "SELFCHECK_CASE": name,
        "SELFCHECK_FAKE": str(side == "predicted" and TRAININGS[name].fake),
        # Peaks are a process's own, so these runs need not take turns on the card.
        "GPU_LOCK_DIR": tempfile.mkdtemp(dir=runner.folder),
    }
    if side == "predicted":
        environ["CUDA_VISIBLE_DEVICES"] = ""
    return Job(record[side], work, 180, environ)


def _read_from_torch(name: str, device: torch.device) -> Record:
    torch.cuda.set_device(device)
    held = torch.cuda.memory_allocated()
    step = TRAININGS[name](device)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(CALLS):
        step()
    torch.cuda.synchronize()
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated() - held,
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "requested_bytes": torch.cuda.memory_stats().get("requested_bytes.all.peak"),
        "held_before_bytes": held,
    }


def _measured(folder: Path, name: str, device: torch.device) -> Record:
    torch.cuda.set_device(device)
    memory = _under_pytest(folder, f"--gpu-budget-device={device}")["memory"]
    found = _peaks_of(memory) | {"process_bytes": memory["peak_process_bytes"]}
    if TRAININGS[name].searches:  # Another process might settle on other kernels.
        torch.compiler.reset()
        gc.collect()
        internals.find("cuda_clearCublasWorkspaces")()
        torch.cuda.empty_cache()
        found["repeat"] = _read_from_torch(name, device)
    return found


def _predicted(folder: Path, described: Record) -> Record:
    card = calibration.card_from(described)
    options = ["--gpu-budget-device=cpu", f"--gpu-budget-gpu={card.name}"]
    if calibration.data_sheet_of(card) is None:
        options += ["-o", f"gpubudget_cards={cards.definition_of(card)}"]
    measurement = _under_pytest(folder, *options)
    memory = measurement["memory"]
    trust = {key: memory["prediction"][key] for key in ("not_derived", "error_range")}
    return _peaks_of(memory) | trust | {"step_ms": measurement["gpu_step_ms"]}


def _under_pytest(folder: Path, *options: str) -> Record:
    (test,) = suite.run(folder, "--gpu-budget", *options)
    return dict(test["measurements"][0])


def _peaks_of(memory: Record) -> Record:
    return {
        "allocated_bytes": memory["peak_allocated_bytes"],
        "reserved_bytes": memory["peak_reserved_bytes"],
        "incomplete": memory["incomplete"],
        "unavailable": memory["unavailable"],
    }
