"""Saying where a rank is stuck."""

import os
from collections.abc import Sequence

from pytest_gpubudget.tracking import frames

_WAITING = (
    *(
        frames.TORCH + os.path.join("distributed", ""),
        frames.TORCH + os.path.join("nn", "parallel"),
    ),
    frames.TORCH + os.path.join("autograd", "graph.py"),
)


def describe(stack: Sequence[tuple[str, int]]) -> str:
    """From its main thread's files and lines, innermost first."""
    stack = [place for place in stack if not place[0].startswith(frames.OWN)]
    own = next((place for place in stack if frames.is_users(place[0])), None)
    if own is None:
        return "is not in your code"
    doing = "waits for the others at" if stack[0][0].startswith(_WAITING) else "is at"
    return f"{doing} {frames.place(*own)}: {frames.source(*own)}"


def hung(timeout_s: float, setting: str, ranks: Sequence[str]) -> str:
    title = f"The ranks hung, and were stopped after {timeout_s:g} s ({setting}):"
    return "\n".join([title, *(f"  rank {rank} {where}" for rank, where in enumerate(ranks))])
