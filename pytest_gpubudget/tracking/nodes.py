"""Looking at autograd's nodes without making a deep graph fatal.

torch frees a graph in a loop, but each node that Python has seen by recursion. Some tens of
thousands of those in a row overflow the stack.
"""

from typing import Any

from pytest_gpubudget.tracking.internals import (
    current_autograd_node,
    current_graph_task_id,
    sequence_nr_of,
)

#: The most nodes that are looked at in one backward pass, or along one path of a graph.
MOST = 10_000
_OUTSIDE = None, -1


class _Seen:
    """The latest backward pass, its latest node, and how many it has had."""

    task = number = -1
    count = 0


_SEEN = _Seen()


def running() -> tuple[Any, int]:
    """The node that is being derived, and its number; no node outside backward or far into it."""
    seen = _SEEN
    if seen.count >= MOST and current_graph_task_id() <= seen.task:
        return _OUTSIDE
    if (node := current_autograd_node()) is None:
        return _OUTSIDE
    if (number := sequence_nr_of(node)()) != seen.number:
        if (task := current_graph_task_id()) > seen.task:
            seen.task, seen.count = task, 0
        seen.number, seen.count = number, seen.count + 1
    return node, number
