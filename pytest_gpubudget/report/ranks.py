"""What the reports say about several ranks, or several cards in one process."""

from collections.abc import Iterator

from pytest_gpubudget.model.units import counted, format_duration, format_size
from pytest_gpubudget.report.figures import Json, kind_of
from pytest_gpubudget.report.summary import size_or_dash


def table(measurement: Json) -> tuple[tuple[str, ...], list[list[str]]]:
    peak = f"peak, {kind_of(measurement)}"
    if not (found := measurement["distributed"]):
        rows = [
            [
                name,
                size_or_dash(peaks["peak_allocated_bytes"]),
                size_or_dash(peaks["peak_reserved_bytes"]),
            ]
            for name, peaks in measurement["memory"]["devices"].items()
        ]
        return ("GPU", peak, "reserved"), rows
    headers = ("rank", "device", peak, "step time", "in collectives", "sent in a step")
    return headers, [_row(rank) for rank in found["ranks"]]


def _row(rank: Json) -> list[str]:
    talk = rank["communication"]
    is_timed = talk and talk["seconds"] is not None
    return [
        *(str(rank["rank"]), rank["device"], size_or_dash(rank["peak_allocated_bytes"])),
        "-" if rank["step_s"] is None else format_duration(rank["step_s"]),
        f"{format_duration(talk['seconds'])} ({talk['share']:.0%})" if is_timed else "-",
        size_or_dash(talk and talk["bytes_sent"]),
    ]


def _bytes_sent_by_all(rank: Json) -> int | None:
    sent: int | None = (rank["communication"] or {}).get("bytes_sent_by_all")
    return sent


def _on_the_link(time: Json) -> str:
    _, waited_s = time["reasons"].get("link", (0, 0))
    step, link = format_duration(time["step_s"][1]), format_duration(time["link_s"])
    text = f"Predicted for {time['gpu']}: collectives take {link} of a step of {step}"
    if not waited_s:
        return f"{text}, hidden behind other work"
    return (
        f"{text}, and the card waits for {format_duration(min(waited_s, time['link_s']))} of that"
    )


def sentences(measurement: Json) -> Iterator[str]:
    if not (found := measurement["distributed"]):
        return
    parts = [counted(found["world_size"], "rank")]
    if stands_for_all := any(_bytes_sent_by_all(rank) is not None for rank in found["ranks"]):
        parts.append("only rank 0 has run, and the others are taken to do as it does")
        parts.append(f"together they send {format_size(found['bytes_sent'])} in a step")
    if found["world_size"] > 1 and not stands_for_all:
        late = found["straggler"]
        parts.append("no straggler" if late is None else f"rank {late} is the straggler")
    if measurement["items_per_s"]:
        parts.append(f"{measurement['items_per_s']:,.0f} items a second in all")
    if (efficiency := found["scaling_efficiency"]) is not None:
        parts.append(f"scaling efficiency {efficiency:.0%}, {found['scaling_source']}")
    yield "; ".join(parts)
    if (time := measurement.get("gpu_time")) and time.get("link_s"):
        yield _on_the_link(time)
    if 0 < len(found["gpus"]) < len(found["ranks"]):
        shared = (f"{name} {format_size(size)}" for name, size in found["gpus"].items())
        yield f"By GPU, if its ranks peak at once: {', '.join(shared)}"
