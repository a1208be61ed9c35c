"""What a measurement is compared with, as the messages put it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Against:
    #: The torch version that runs now.
    torch: str
    #: None for the stored baseline.
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.revision or "the baseline"

    @property
    def to_accept(self) -> str:
        return "" if self.revision else " If it is intended, accept it with --update-baselines."

    @property
    def to_keep(self) -> str:
        return "" if self.revision else " Keep it with --update-baselines."

    def version_note(self, recorded: str) -> str:
        if recorded == self.torch:
            return ""
        return f"; the baseline is from torch {recorded}, this is {self.torch}"
