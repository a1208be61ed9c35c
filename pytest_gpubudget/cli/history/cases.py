"""Following the cases that pytest numbers, whose ids shift when one is added or removed."""

from collections import defaultdict
from collections.abc import Mapping

from pytest_gpubudget.baselines.store import without_its_case
from pytest_gpubudget.model.measurement import Numbered

#: Its file, and its name there without a case.
_Test = tuple[str, str]


class Cases:
    """Is shown the points from the latest to the earliest, and names each case by its last id."""

    def __init__(self) -> None:
        #: For each test, by the names of its cases: the id and the digests that each had first.
        self._tests: dict[_Test, dict[str, tuple[str, Numbered | None]]] = defaultdict(dict)

    def names(self, found: Mapping[str, Numbered | None], at: str) -> dict[str, str]:
        """By the ids of one point."""
        by_test: dict[_Test, dict[str, Numbered | None]] = defaultdict(dict)
        for nodeid, numbered in found.items():
            module, _, name = nodeid.partition("::")
            by_test[module, without_its_case(name)][nodeid] = numbered
        names: dict[str, str] = {}
        for test, cases in by_test.items():
            names |= _match(cases, self._tests[test], at)
        return names


def _match(
    cases: Mapping[str, Numbered | None], later: dict[str, tuple[str, Numbered | None]], at: str
) -> dict[str, str]:
    """By their parameters, or else by their ids where they were only edited. Updates `later`."""
    by_digest = {numbered.own: name for name, (_, numbered) in later.items() if numbered}
    names = {
        nodeid: by_digest.pop(numbered.own)
        for nodeid, numbered in cases.items()
        if numbered and numbered.own in by_digest
    }
    taken = set(names.values())
    by_id = {nodeid: (name, each) for name, (nodeid, each) in later.items() if name not in taken}
    for nodeid, numbered in cases.items():
        if nodeid not in names:
            name, then = by_id.get(nodeid, (None, None))
            if name is None or (then and then.is_another_than(numbered)):
                name = f"{nodeid} until {at}" if nodeid in later else nodeid
            names[nodeid] = name
        later.pop(names[nodeid], None)  # Of two cases with one id, the earlier one comes last.
        later[names[nodeid]] = nodeid, numbered
    return names
