"""The user's lines behind the code that Inductor generates, which has none of their frames."""

import hashlib
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from torch import fx

from pytest_gpubudget.tracking import frames
from pytest_gpubudget.tracking.ledger import Line

_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_FUSED, _EXTERNAL = re.compile(r"\s*cpp_"), re.compile(r"^[^#]*(extern_kernels|torch\.ops)\.")


def digest(module: fx.GraphModule) -> str:
    """For Inductor's cache, which would keep the old lines of a graph that has only moved."""
    lines = [_users(node.stack_trace) for node in module.graph.nodes]
    return hashlib.sha256(ascii(lines).encode()).hexdigest()


def note(graph: Any) -> None:
    """`graph` is what Inductor has compiled, or taken from its cache."""
    if getattr(graph, "cache_linemap", None):
        frames.GENERATED[f"{graph.cache_key}.py"] = dict(_lines(graph))


def _lines(graph: Any) -> Iterator[tuple[int, Line]]:
    """A fused kernel has the line of its last part. It is called once the next node has begun."""
    texts, before = ["", *graph.source_code.split("\n")], None
    for (start, stack), (end, _) in pairwise([*graph.cache_linemap, (len(texts), None)]):
        own = _users(stack)
        is_external = any(map(_EXTERNAL.search, texts[start:end]))
        for number in range(start, end):
            is_earlier = is_external and _FUSED.match(texts[number])
            if line := before if is_earlier else own or before:
                yield number, line
        before = own or before


def _users(stack: str | None) -> Line | None:
    """The innermost."""
    found = [(file, int(n)) for file, n in _FRAME.findall(stack or "") if frames.is_users(file)]
    return found[-1] if found else None
