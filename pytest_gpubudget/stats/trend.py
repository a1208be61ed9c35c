"""Whether a series is still rising at its end."""

import itertools
from collections.abc import Sequence

#: Six rising minima in a row count as growth; chance gives that once in 6! = 720.
_SEGMENTS = 6
LEAST_POINTS = 8


def rise(points: Sequence[tuple[int, float]], least: float = 0.0) -> float | None:
    """The rise a step, from (step, value); None if it has levelled off, or is under `least`.

    The first quarter is warm-up. Only the floor counts, so spikes neither fake nor hide a rise.
    """
    if len(points) < LEAST_POINTS:
        return None
    later = points[len(points) // 4 :]
    edges = [index * len(later) // _SEGMENTS for index in range(_SEGMENTS + 1)]
    floors = [min(later[a:b], key=lambda point: point[1]) for a, b in itertools.pairwise(edges)]
    if any(b[1] - a[1] <= least * (b[0] - a[0]) / 2 for a, b in itertools.pairwise(floors)):
        return None
    rate = (floors[-1][1] - floors[0][1]) / (floors[-1][0] - floors[0][0])
    floor = list(itertools.accumulate((value for _, value in reversed(later)), min))[::-1]
    rises = [0, *(i for i in range(1, len(floor)) if floor[i] - floor[i - 1] > least / 4)]
    longest_pause = max((b - a for a, b in itertools.pairwise(rises)), default=0)
    return rate if rate >= least and len(floor) - 1 - rises[-1] < longest_pause else None
