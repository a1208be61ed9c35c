"""The gpu_budget marker and its ini defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_gpubudget.settings import Settings

NAME = "gpu_budget"
KEYWORDS = {
    "mb": "ceiling on peak device memory, in MiB",
    "tolerance": 'allowed excess over mb, "20%" or "16 MiB"',
    "metric": "allocated, reserved or process",
    "host_mb": "ceiling on the growth of resident host memory, in MiB",
    "step_ms": "ceiling on the median step time",
    "slowdown": "smallest slowdown against the baseline that fails, or none",
    "growth": "smallest memory growth against the baseline that fails, or none",
    "work": "smallest growth of an exact counter that fails, or none",
    "rerun": "whether a test may be run again in fresh processes",
}
HELP = (
    f"{NAME}({', '.join(f'{keyword}=' for keyword in KEYWORDS)}): "
    "ceilings on memory and step time, enforced with --gpu-budget."
)

_INI_DEFAULTS = pytest.StashKey[dict[str, Any]]()


def add_ini_to(parser: pytest.Parser) -> None:
    for keyword, meaning in KEYWORDS.items():
        kind: Any = "bool" if keyword == "rerun" else "string"
        text = f"Default for gpu_budget: {meaning}"
        parser.addini(f"gpubudget_{keyword}", text, type=kind, default=None)


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker(NAME) is not None


def uses_profiler(item: pytest.Item) -> bool:
    """Whether the test asks for this plugin's fixture, and not another of the same name."""
    if "profiler" not in getattr(item, "fixturenames", ()):
        return False
    definitions = item._fixtureinfo.name2fixturedefs.get("profiler", ())  # type: ignore[attr-defined]
    return bool(definitions) and definitions[-1].func.__module__ == __package__


def ini_defaults(config: pytest.Config) -> dict[str, Any]:
    """The fields of `Settings` that the ini file sets."""
    if _INI_DEFAULTS not in config.stash:
        given = {k: v for k in KEYWORDS if (v := _read_ini(config, f"gpubudget_{k}")) is not None}
        config.stash[_INI_DEFAULTS] = {}
        if given:
            from pytest_gpubudget.settings import parse_keywords

            try:
                config.stash[_INI_DEFAULTS] = parse_keywords(given)
            except ValueError as error:
                raise pytest.UsageError(f"ini option gpubudget_{error}") from None
    return config.stash[_INI_DEFAULTS]


def _read_ini(config: pytest.Config, name: str) -> object:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError):
        # [tool.pytest] is strictly typed, and both 325 and "1.5 GiB" have to be accepted.
        values = getattr(config, "_inicfg", None) or config.inicfg
        return getattr(values[name], "value", values[name])


def settings_for(item: pytest.Item, has_profiler: bool = False) -> Settings:
    """The closest marker wins, keyword by keyword. Fails the test if one cannot be used."""
    from pytest_gpubudget.settings import Settings, parse_keywords

    fields: dict[str, Any] = {"rerun": has_profiler} | ini_defaults(item.config)
    # Within one node, a base class's marks come first and a pytest.param's last.
    marks = [mark for node in item.listchain() for mark in node.own_markers if mark.name == NAME]
    for mark in marks:
        try:
            if mark.args:
                raise ValueError(f"it takes keywords only, as in {NAME}(mb={mark.args[0]!r})")
            fields |= parse_keywords(mark.kwargs)
        except ValueError as error:
            message = f"{item.nodeid}: bad {NAME} marker: {error}"
            break
    else:
        return Settings(**fields)
    pytest.fail(message, pytrace=False)
