"""The gpu_budget marker and its ini defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.plugin import options

if TYPE_CHECKING:
    from pytest_gpubudget.model.cards import Card
    from pytest_gpubudget.model.settings import Settings

NAME = "gpu_budget"
KEYWORDS = {
    "mb": "ceiling on peak device memory, in MiB",
    "tolerance": 'allowed excess over mb, "20%" or "16 MiB"',
    "metric": "allocated, reserved or process",
    "host_mb": "ceiling on the growth of resident host memory, in MiB",
    "step_ms": "ceiling on the median step time",
    "slowdown": "smallest slowdown against the baseline that fails, or none",
    "gpu_slowdown": "smallest growth of the predicted GPU time that fails, or none",
    "growth": "smallest memory growth against the baseline that fails, or none",
    "work": "smallest growth of an exact counter that fails, or none",
    "rerun": "whether a test may be run again in fresh processes",
    "gpu": "card to predict for when there is no GPU, or none",
    "fake": "whether to run on tensors with no data",
    "leaks": "which step-by-step growth fails: new, any or none",
    "samples": "the most samples in the series of memory",
    "sample_every": "steps in each sample of that series",
    "gpus": "how many GPUs the test uses, which no other test may measure on meanwhile",
}
HELP = (
    f"{NAME}({', '.join(f'{keyword}=' for keyword in KEYWORDS)}): "
    "ceilings on memory and step time, enforced with --gpu-budget."
)

_INI_DEFAULTS = pytest.StashKey[dict[str, Any]]()
_HAS_PROFILER = pytest.StashKey[bool]()
_SETTINGS = pytest.StashKey[tuple[object, "Settings | str"]]()


def add_ini_to(parser: pytest.Parser) -> None:
    for keyword, meaning in KEYWORDS.items():
        kind: Any = "bool" if keyword in ("rerun", "fake") else "string"
        text = f"Default for gpu_budget: {meaning}"
        parser.addini(f"gpubudget_{keyword}", text, type=kind, default=None)
    text = "Your own cards, one a line: NAME: memory=48 GiB, capability=8.9, multiprocessors=142"
    parser.addini("gpubudget_cards", text, type="linelist")


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker(NAME) is not None


def uses_profiler(item: pytest.Item) -> bool:
    """Whether the test asks for this plugin's fixture, and not another of the same name."""
    if "profiler" not in getattr(item, "fixturenames", ()):
        return False
    definitions = item._fixtureinfo.name2fixturedefs.get("profiler", ())  # type: ignore[attr-defined]
    return bool(definitions) and definitions[-1].func.__module__ == __package__


def is_measured(item: pytest.Item) -> bool:
    """Whether a run that measures would measure it."""
    return item.config.option.gpubudget_all or is_marked(item) or uses_profiler(item)


def is_unmarked(item: pytest.Item) -> bool:
    """Whether it is measured only because of --gpu-budget-all."""
    if not item.config.option.gpubudget_all:
        return False
    return not (is_marked(item) or uses_profiler(item) or item.stash.get(_HAS_PROFILER, False))


def draws_its_inputs(item: pytest.Item) -> bool:
    """Whether it is an unmarked test of Hypothesis, whose figures are others in each run."""
    return is_unmarked(item) and hasattr(getattr(item, "obj", None), "is_hypothesis_test")


def ini_defaults(config: pytest.Config) -> dict[str, Any]:
    """The fields of `Settings` that the ini file and the command line set."""
    if _INI_DEFAULTS not in config.stash:
        given = {k: v for k in KEYWORDS if (v := _read_ini(config, f"gpubudget_{k}")) is not None}
        card, own = options.value_of(config, "gpubudget_gpu"), _own_cards(config)
        fields = _parsed(given, own, "ini option gpubudget_")
        fields |= _parsed({} if card is None else {"gpu": card}, own, "--gpu-budget-")
        config.stash[_INI_DEFAULTS] = fields
    return config.stash[_INI_DEFAULTS]


def _parsed(given: dict[str, Any], own: list[Card], source: str) -> dict[str, Any]:
    if not given:
        return {}
    from pytest_gpubudget.model.settings import parse_keywords

    try:
        return parse_keywords(given, own)
    except ValueError as error:
        raise pytest.UsageError(f"{source}{error}") from None


def _own_cards(config: pytest.Config) -> list[Card]:
    lines = _read_ini(config, "gpubudget_cards")
    if not lines:
        return []
    from pytest_gpubudget.model.cards import parse_definitions

    try:
        lines = lines if isinstance(lines, list) else str(lines).strip().splitlines()
        return parse_definitions(map(str, lines))
    except ValueError as error:
        raise pytest.UsageError(f"ini option gpubudget_cards: {error}") from None


def _read_ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError):
        # [tool.pytest] is strictly typed, and both 325 and "1.5 GiB" have to be accepted.
        values = getattr(config, "_inicfg", None) or config.inicfg
        return getattr(values[name], "value", values[name])


def note_profiler(item: pytest.Item) -> None:
    """The test has got the fixture, which it may have asked for while it ran."""
    item.stash[_HAS_PROFILER] = True


def settings_for(item: pytest.Item) -> Settings:
    """Parsed once, unless a hook or a fixture adds a marker. Fails the test if one is bad."""
    # Within one node, a base class's marks come first and a pytest.param's last.
    marks = [mark for node in item.listchain() for mark in node.own_markers if mark.name == NAME]
    given = item.stash.get(_HAS_PROFILER, False) or uses_profiler(item), *map(id, marks)
    known, settings = item.stash.get(_SETTINGS, (None, ""))
    if known != given:
        item.stash[_SETTINGS] = given, (settings := _settings(item, marks, rerun=given[0]))
    if isinstance(settings, str):
        pytest.fail(f"{item.nodeid}: bad {NAME} marker: {settings}", pytrace=False)
    return settings


def _settings(item: pytest.Item, marks: list[pytest.Mark], rerun: object) -> Settings | str:
    """The closest marker wins, keyword by keyword. A string says what is wrong."""
    from pytest_gpubudget.model import cards
    from pytest_gpubudget.model.settings import Settings, parse_keywords

    fields: dict[str, Any] = {"rerun": rerun, "gpu": cards.find(cards.DEFAULT)}
    fields |= ini_defaults(item.config)
    for mark in marks:
        if mark.args:
            return f"it takes keywords only, as in {NAME}(mb={mark.args[0]!r})"
        try:
            fields |= parse_keywords(mark.kwargs, _own_cards(item.config))
        except ValueError as error:
            return str(error)
    if draws_its_inputs(item):
        fields |= dict.fromkeys(("growth", "work", "slowdown", "gpu_slowdown", "leaks"))
    if fields.get("fake"):  # There is no time to gate.
        fields["rerun"] = False
    return Settings(**fields)


def fixtures_of_measured(items: list[pytest.Item]) -> set[str]:
    measured = filter(is_measured, items)
    return {name for item in measured for name in getattr(item, "fixturenames", ())}
