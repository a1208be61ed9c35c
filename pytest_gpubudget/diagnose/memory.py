"""What a peak is made of, and what grew."""

from collections import Counter
from collections.abc import Iterator

from pytest_gpubudget.model.baseline import CompositionBaseline
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.details import Composition, Tensors

#: Kinds of tensor in a baseline, and causes in a message.
_STORED, _SHOWN = 16, 5
#: A cause that is under this share of the largest is left out.
_NEGLIGIBLE = 0.02


def baseline_of(composition: Composition) -> CompositionBaseline:
    categories = {name: size for name, size in composition.categories.items() if size}
    tensors = dict(_by_kind(composition).most_common(_STORED))
    return CompositionBaseline(categories, tensors, composition.raced_bytes is not None)


def _kind(tensors: Tensors) -> str:
    """Without line and module, so that moving and renaming are not growth."""
    shape = "x".join(map(str, tensors.shape or ())) or "scalar"
    return f"{tensors.category} {tensors.operator or '-'} {tensors.dtype or '-'} {shape}"


def _family(kind: str) -> str:
    return kind.rpartition(" ")[0]


def _by_kind(composition: Composition) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensors in composition.tensors:
        sizes[_kind(tensors)] += tensors.size_bytes
    return sizes


def growth(now: Composition, old: CompositionBaseline) -> list[tuple[Tensors, float]]:
    """The bytes by which each group grew. Where a shape replaced another, only the difference."""
    # A kind that the baseline lacks may have been there, and too small to be stored.
    unstored = min(old.tensors.values()) if len(old.tensors) >= _STORED else 0
    sizes = _by_kind(now)
    gained: Counter[str] = Counter()
    excess = {kind: max(0, size - old.tensors.get(kind, 0)) for kind, size in sizes.items()}
    for kind, size in sizes.items():
        excess[kind] *= kind in old.tensors or size > unstored
        gained[_family(kind)] += excess[kind]
    lost: Counter[str] = Counter()
    for kind, size in old.tensors.items():
        lost[_family(kind)] += max(0, size - sizes[kind])
    found = []
    for tensors in now.tensors:
        kind = _kind(tensors)
        if excess[kind] and (kept := 1 - lost[_family(kind)] / gained[_family(kind)]) > 0:
            found.append((tensors, kept * excess[kind] * tensors.size_bytes / sizes[kind]))
    return found


def causes(now: Composition, old: CompositionBaseline | None) -> Iterator[Finding]:
    """The peak by category, and a cause for each line and module, the largest first."""
    yield Finding("composition", now=now, old=old)
    grown = growth(now, old) if old else []
    rows: dict[object, list[tuple[Tensors, float]]] = {}
    sizes = grown or [(tensors, tensors.size_bytes) for tensors in now.tensors]
    for each, size in sorted(sizes, key=lambda cause: -cause[1]):
        rows.setdefault((each.line, each.module, each.category), []).append((each, size))
    totals = sorted(((sum(s for _, s in row), row) for row in rows.values()), key=lambda p: -p[0])
    if totals:
        yield Finding("largest_growth" if grown else "largest_tensors")
    for total, ((most, _), *others) in totals[:_SHOWN]:
        if total >= _NEGLIGIBLE * totals[0][0]:
            facts = {"tensors": most, "has_others": bool(others), "is_growth": bool(grown)}
            yield Finding("tensors", size=total, line=most.line, **facts)
