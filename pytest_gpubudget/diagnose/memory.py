"""What a peak is made of, and what grew."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_gpubudget.details import CATEGORIES, Composition, CompositionBaseline, Tensors
from pytest_gpubudget.diagnose.text import shortened
from pytest_gpubudget.units import format_size

#: Kinds of tensor in a baseline, and causes in a message.
_STORED, _SHOWN = 16, 5
#: A cause that is under this share of the largest is left out.
_NEGLIGIBLE = 0.02


def baseline_of(composition: Composition) -> CompositionBaseline:
    categories = {name: size for name, size in composition.categories.items() if size}
    return CompositionBaseline(categories, dict(_by_kind(composition).most_common(_STORED)))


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


def explain(now: Composition, old: CompositionBaseline | None) -> str:
    grown = growth(now, old) if old else []
    causes = grown or [(tensors, tensors.size_bytes) for tensors in now.tensors]
    lines = ["", *_table(now, old)]
    if causes:
        lines += ["Largest growth" if grown else "Largest tensors"]
        lines += _causes(causes, sign="+" if grown else "")
    return "\n".join(lines)


def _table(now: Composition, old: CompositionBaseline | None) -> Iterator[str]:
    yield f"{f'At the peak ({now.phase})':<24}" + (f"{'now':>12}{'baseline':>12}" if old else "")
    for name in CATEGORIES:
        size, before = now.categories[name], old.categories.get(name, 0) if old else 0
        if size or before:
            row = f"  {name:<22}{format_size(size):>12}"
            if old is not None:
                change = ("+" if size > before else "-") + format_size(abs(size - before))
                row += f"{format_size(before):>12}{change if size != before else '':>13}"
            yield row.rstrip()


def _causes(causes: list[tuple[Tensors, float]], sign: str) -> Iterator[str]:
    """A row for each line and module, with the tensors that weigh most in it."""
    rows: dict[object, list[tuple[Tensors, float]]] = {}
    for tensors, size in sorted(causes, key=lambda cause: -cause[1]):
        rows.setdefault((tensors.line, tensors.module, tensors.category), []).append(
            (tensors, size)
        )
    totals = [(sum(size for _, size in row), row) for row in rows.values()]
    totals.sort(key=lambda pair: -pair[0])
    for total, row in totals[:_SHOWN]:
        if total >= _NEGLIGIBLE * totals[0][0]:
            yield f"  {sign + format_size(total):>12}  {_described(row[0][0], len(row) > 1)}"


def _described(tensors: Tensors, has_others: bool) -> str:
    what = str(tensors.category)
    if tensors.shape is not None:
        what += f" {tensors.shape} {tensors.dtype}"
    what += f" × {tensors.count}" * (tensors.count > 1) + " and others" * has_others
    where = (
        (tensors.line, shortened(tensors.source or "")) if tensors.line else ("made out of sight",)
    )
    return "  ".join(filter(None, (*where, tensors.module, what)))
