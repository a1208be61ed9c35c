"""The marker's keywords, checked and converted."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pytest_gpubudget import cards, units
from pytest_gpubudget.cards import Card
from pytest_gpubudget.errors import SettingError
from pytest_gpubudget.model import Metric
from pytest_gpubudget.units import MIB, Margin

DEFAULT_GROWTH = Margin(share=0.02, size_bytes=MIB)


@dataclass(frozen=True)
class Settings:
    """What one test is held to. None turns a check off."""

    budget_bytes: int | None = None
    tolerance: Margin = Margin()  # noqa: RUF009 (frozen)
    metric: Metric = "allocated"
    host_bytes: int | None = None
    step_s: float | None = None
    slowdown: float | None = 0.10
    growth: Margin | None = DEFAULT_GROWTH
    work: float | None = 0.10
    rerun: bool = False
    #: The card to predict for without a GPU; None judges plain CPU tensor bytes.
    gpu: Card | None = None
    fake: bool = False


Parser = Callable[[object], Any]


def _is_none(value: object) -> bool:
    # An ini file can only spell None as a word.
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "off"))


def _positive_or_none(parse: Parser) -> Parser:
    def parse_checked(value: object) -> Any:
        if _is_none(value):
            return None
        parsed = parse(value)
        if parsed == 0:
            raise SettingError(f"must be above zero (None turns the check off), got {value!r}")
        return parsed

    return parse_checked


def _growth(value: object) -> Margin | None:
    return None if _is_none(value) else units.parse_margin(value)


def _work(value: object) -> float | None:
    return None if _is_none(value) else units.parse_share(value)


def _metric(value: object) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name not in get_args(Metric):
        raise SettingError(f'expected "allocated", "reserved" or "process", got {value!r}')
    return str(name)


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"expected True or False, got {value!r}")
    return value


def _card(value: object, own: Sequence[Card] = ()) -> Card | None:
    if _is_none(value) or value is False:
        return None
    if not isinstance(value, str):
        raise SettingError(f'expected the name of a card, such as "A100", got {value!r}')
    return cards.find(value, own)


_KEYWORDS: dict[str, tuple[str, Parser]] = {
    "mb": ("budget_bytes", _positive_or_none(units.parse_size)),
    "tolerance": ("tolerance", units.parse_margin),
    "metric": ("metric", _metric),
    "host_mb": ("host_bytes", _positive_or_none(units.parse_size)),
    "step_ms": ("step_s", _positive_or_none(units.parse_duration)),
    "slowdown": ("slowdown", _positive_or_none(units.parse_share)),
    "growth": ("growth", _growth),
    "work": ("work", _work),
    "rerun": ("rerun", _flag),
    "gpu": ("gpu", _card),
    "fake": ("fake", lambda value: value is not None and _flag(value)),
}

# Names of the fixed interface whose feature does not exist. Turning one off is accepted, as
# that is what happens; asking for one is an error, so that nobody believes it is checked.
_UNSUPPORTED = {"leaks": "leak detection"}


def parse_keywords(
    keywords: Mapping[str, object], own_cards: Sequence[Card] = ()
) -> dict[str, Any]:
    """The fields of `Settings` that these keywords set."""
    fields = {}
    for keyword, value in keywords.items():
        if keyword in _KEYWORDS:
            name, parse = _KEYWORDS[keyword]
            try:
                fields[name] = _card(value, own_cards) if keyword == "gpu" else parse(value)
            except ValueError as error:
                raise SettingError(f"{keyword}: {error}") from None
        elif keyword not in _UNSUPPORTED:
            close = difflib.get_close_matches(keyword.lower(), _KEYWORDS, n=1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise SettingError(f"unknown keyword {keyword!r} ({hint}known: {', '.join(_KEYWORDS)})")
        elif not (_is_none(value) or value is False):
            raise SettingError(
                f"{keyword}={value!r}: {_UNSUPPORTED[keyword]} is not supported by this version"
            )
    return fields
