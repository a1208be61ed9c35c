"""The marker's keywords, checked and converted."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pytest_gpubudget.model import cards, units
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.measurement import Metric
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import MIB, Margin

#: No card has a TiB, and a MiB in bytes is that many MiB.
_BYTES_BY_MISTAKE = 2**40


@dataclass(frozen=True)
class Settings:
    """What one test is held to. None turns a check off."""

    budget_bytes: int | None = None
    tolerance: Margin = Margin()  # noqa: RUF009 (frozen)
    metric: Metric = "allocated"
    host_bytes: int | None = None
    step_s: float | None = None
    slowdown: float | None = THRESHOLDS.slowdown
    gpu_slowdown: float | None = THRESHOLDS.slowdown
    growth: Margin | None = THRESHOLDS.growth
    work: float | None = THRESHOLDS.work
    rerun: bool = False
    #: The card to predict for without a GPU; None judges plain CPU tensor bytes.
    gpu: Card | None = None
    #: The user chose the card, so a test has to fit it.
    must_fit: bool = False
    fake: bool = False
    leaks: Literal["new", "any"] | None = "new"
    #: The most samples in the series of memory, and the steps in one until it is full.
    samples: int = 256
    sample_every: int = 1
    #: How many cards the test's own process uses, and has to itself.
    gpus: int = 1

    def margin(self, figure: str) -> Margin:
        """From which change memory, time or a counter fails, or would with its check on."""
        if figure == "memory":
            return self.growth or THRESHOLDS.growth
        if figure == "time":
            return Margin(self.slowdown or THRESHOLDS.slowdown)
        if figure in ("gpu_time", "gpu_work"):
            return Margin(self.gpu_slowdown or THRESHOLDS.slowdown)
        return Margin(THRESHOLDS.work if self.work is None else self.work)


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


def _ceiling(value: object) -> int:
    size, text = units.parse_size(value), str(value).strip()
    if size >= _BYTES_BY_MISTAKE and (not isinstance(value, str) or text[-1].isdigit()):
        raise SettingError(
            f"a plain number is in MiB, and {text} looks like bytes: write "
            f'"{units.format_size(size / MIB)}", or give the unit if you mean it'
        )
    return size


def _growth(value: object) -> Margin | None:
    return None if _is_none(value) else units.parse_margin(value)


def _work(value: object) -> float | None:
    return None if _is_none(value) else units.parse_share(value)


def _metric(value: object) -> str:
    name = value.strip().lower() if isinstance(value, str) else None
    if name not in get_args(Metric):
        raise SettingError(f'expected "allocated", "reserved" or "process", got {value!r}')
    return str(name)


def _leaks(value: object) -> str | None:
    if _is_none(value) or value is False:
        return None
    if not isinstance(value, str) or (name := value.strip().lower()) not in ("new", "any"):
        raise SettingError(f'expected "new", "any" or None, got {value!r}')
    return name


def _whole(least: int) -> Parser:
    def parse(value: object) -> int:
        text = str(value).strip() if isinstance(value, int | str) else ""
        if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= least):
            raise SettingError(f"expected a whole number of at least {least}, got {value!r}")
        return int(text)

    return parse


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
    "mb": ("budget_bytes", _positive_or_none(_ceiling)),
    "tolerance": ("tolerance", units.parse_margin),
    "metric": ("metric", _metric),
    "host_mb": ("host_bytes", _positive_or_none(_ceiling)),
    "step_ms": ("step_s", _positive_or_none(units.parse_duration)),
    "slowdown": ("slowdown", _positive_or_none(units.parse_share)),
    "gpu_slowdown": ("gpu_slowdown", _positive_or_none(units.parse_share)),
    "growth": ("growth", _growth),
    "work": ("work", _work),
    "rerun": ("rerun", _flag),
    "gpu": ("gpu", _card),
    "fake": ("fake", lambda value: value is not None and _flag(value)),
    "leaks": ("leaks", _leaks),
    "samples": ("samples", _whole(least=16)),
    "sample_every": ("sample_every", _whole(least=1)),
    "gpus": ("gpus", _whole(least=1)),
}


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
                fields |= {"must_fit": True} if keyword == "gpu" else {}
            except ValueError as error:
                raise SettingError(f"{keyword}: {error}") from None
        else:
            close = difflib.get_close_matches(keyword.lower(), _KEYWORDS, n=1)
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise SettingError(f"unknown keyword {keyword!r} ({hint}known: {', '.join(_KEYWORDS)})")
    return fields
