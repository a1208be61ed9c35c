"""What `profiler.compare` gives the test."""

from collections.abc import Callable
from typing import NoReturn

from pytest_gpubudget.model.details import Variant


class Comparison:
    """`comparison["sgd"]` is that variant's figures, with its ratios to the baseline."""

    def __init__(
        self,
        baseline: str,
        variants: tuple[Variant, ...] = (),
        unmeasured: Callable[[str], NoReturn] | None = None,
    ) -> None:
        self.baseline = baseline
        self._variants = {variant.name: variant for variant in variants}
        self._unmeasured = unmeasured

    @property
    def variants(self) -> dict[str, Variant]:
        __tracebackhide__ = True
        if self._unmeasured is not None:
            self._unmeasured("a comparison")
        return dict(self._variants)

    def __getitem__(self, name: str) -> Variant:
        return self.variants[name]

    @property
    def fastest(self) -> str:
        return max(self.variants.values(), key=lambda variant: variant.speed).name

    @property
    def leanest(self) -> str | None:
        known = [variant for variant in self.variants.values() if variant.peak_mb]
        return min(known, key=lambda variant: variant.peak_mb or 0).name if known else None

    @property
    def most_stable(self) -> str:
        """The one whose step time varies least."""
        return min(self.variants.values(), key=lambda variant: variant.spread).name

    def __repr__(self) -> str:
        return f"Comparison({', '.join(self._variants) or 'not measured'})"
