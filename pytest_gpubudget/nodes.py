"""Looking at autograd's nodes without making a deep graph fatal.

torch frees a graph in a loop, but each node that Python has seen by recursion. Some tens of
thousands of those in a row overflow the stack.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

#: The most nodes that are looked at in one backward pass, or along one path of a graph.
MOST = 10_000


class _Seen(threading.local):
    task = number = -1
    count = 0


_SEEN = _Seen()


def running() -> Any:
    """The node whose derivative is being worked out; None outside backward, or too far into it."""
    if (task := torch._C._current_graph_task_id()) == -1:
        return None
    if task > _SEEN.task:
        _SEEN.task, _SEEN.count = task, 0
    if _SEEN.count >= MOST or (node := torch._C._current_autograd_node()) is None:
        return None
    if (number := node._sequence_nr()) != _SEEN.number:
        _SEEN.number, _SEEN.count = number, _SEEN.count + 1
    return node
