"""One event file of scalars. Test ids are tags in it, and never part of a path."""

import hashlib
import io
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.report import figures
from pytest_gpubudget.report.summary import Json, label_of
from pytest_gpubudget.report.text import one_line
from pytest_gpubudget.system.files import write_atomically


def write(document: Json, folder: Path) -> None:
    when = datetime.fromisoformat(document["date"]).timestamp() if document["date"] else 0.0
    writer = RecordWriter(data := io.BytesIO())
    writer.write(Event(wall_time=when, file_version="brain.Event:2").SerializeToString())
    for test in document["tests"]:
        for measurement in test["measurements"]:
            # TensorBoard groups charts by what comes before the first slash.
            group = one_line(label_of(test, measurement["name"])).replace("/", "\N{DIVISION SLASH}")
            for title, step, value in _scalars(measurement):
                scalar = Summary.Value(tag=f"{group}/{one_line(title)}", simple_value=value)
                event = Event(wall_time=when, step=step, summary=Summary(value=[scalar]))
                writer.write(event.SerializeToString())
    digest = hashlib.sha256(data.getvalue()).hexdigest()[:8]
    write_atomically(folder / f"events.out.tfevents.{when:.0f}.gpubudget.{digest}", data.getvalue())


def _scalars(measurement: Json) -> Iterator[tuple[str, int, float]]:
    kind = figures.kind_of(measurement)
    for figure in figures.of(measurement):
        yield f"{figure.title} ({figure.unit})", 0, figure.value
    for step, seconds in enumerate(measurement["times_s"], 1):
        yield "by step/time (ms)", step, seconds * 1e3
    for step, loss in enumerate(measurement["losses"], 1):
        yield "by step/loss", step, float(loss)
    for sample in measurement["series"]:
        sizes = {"peak": sample["peak_bytes"], "at its end": sample["live_bytes"]}
        for name, size in (sizes | (sample["categories"] or {})).items():
            if size is not None:
                yield f"by step/memory, {kind} (MiB)/{name}", sample["step"], size / MIB
    for rank in measurement["distributed"]["ranks"] if measurement["distributed"] else ():
        if rank["peak_allocated_bytes"] is not None:
            yield f"by rank/peak, {kind} (MiB)", rank["rank"], rank["peak_allocated_bytes"] / MIB
        if (talk := rank["communication"]) and talk["seconds"] is not None:
            yield "by rank/time in collectives (ms)", rank["rank"], talk["seconds"] * 1e3
