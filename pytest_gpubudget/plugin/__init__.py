"""The hooks that every pytest run loads. They import nothing heavy until a test needs it."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest
from _pytest.config import ConftestImportFailure

from pytest_gpubudget.plugin import marker, options

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.plugin.stand_in.redirection import Redirection
    from pytest_gpubudget.profiler.profiler import Profiler

#: What a measured test hands to its report, as plain builtins so that it can cross xdist.
RECORD = pytest.StashKey[dict[str, Any]]()

_OBSERVER = "gpubudget-observer"
_PLAIN = "gpubudget-plain"


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)
    marker.add_ini_to(parser)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, object, object]:
    if any(arg.startswith("--gpu-budget-") for arg in args):
        from pytest_gpubudget.plugin.rooting import start_again_if_misled

        if start_again_if_misled(early_config, args):
            return (yield)
    if "PYTEST_XDIST_WORKER" in os.environ and options.leaves_the_card_open(early_config):
        from pytest_gpubudget.plugin.spreading import spread

        spread()
    if "GPUBUDGET_WORKER" in os.environ:
        from pytest_gpubudget.runs.journal import Journal

        Journal.follow_inherited()
    redirection = _redirect(early_config)
    try:
        return (yield)
    except ConftestImportFailure as error:
        if redirection is None:
            raise
        redirection.load_conftests_plainly(error)
        return []


def _redirect(config: pytest.Config) -> Redirection | None:
    is_wanted = options.asks_to_measure(config) or options.value_of(config, "gpubudget_redirect")
    if not is_wanted or options.PLAIN_VARIABLE in os.environ:
        return None
    from pytest_gpubudget.plugin.alone import leftovers, seeding
    from pytest_gpubudget.plugin.stand_in import redirection

    if options.asks_to_measure(config) and not config.pluginmanager.has_plugin(seeding.NAME):
        config.pluginmanager.register(seeding.Seeding(config), seeding.NAME)
        config.pluginmanager.register(leftovers.Leftovers(config))
    if not config.pluginmanager.has_plugin(redirection.NAME):
        config.pluginmanager.register(redirection.Redirection(config), redirection.NAME)
    return redirection.of(config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    if os.environ.pop(options.PLAIN_VARIABLE, None):
        from pytest_gpubudget.plugin.stand_in.plain import PlainWorker

        config.pluginmanager.register(PlainWorker(config), _PLAIN)
    elif "GPUBUDGET_WORKER" in os.environ:
        from pytest_gpubudget.plugin.fresh.worker import Worker

        config.pluginmanager.register(Worker(config), _OBSERVER)
    elif (world := options.world()) is not None:
        from pytest_gpubudget.system import roles

        os.environ[roles.OWNER_VARIABLE] = str(os.getpid())
        if options.is_measuring(config):
            os.environ[roles.ROOT_VARIABLE] = str(os.getppid())
            if world.rank:  # All ranks would write the same file.
                config.option.xmlpath = None
    return (yield)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marker.HELP)
    plugins, option = config.pluginmanager, config.option
    if plugins.has_plugin(_PLAIN):
        return
    redirection = _redirect(config)  # In case a conftest file has loaded this plugin.
    if plugins.has_plugin(_OBSERVER):  # A worker, which reports to the pytest that started it.
        return
    options.validate(config)
    marker.ini_defaults(config)
    world = options.world()
    if options.is_measuring(config) and world is not None:
        from pytest_gpubudget.plugin.torchrun import RankGating

        plugins.register(RankGating(config, world), _OBSERVER)
    elif options.is_measuring(config):
        from pytest_gpubudget.plugin.gating import Gating

        plugins.register(judge := Gating(config), _OBSERVER)
        if redirection is not None and not redirection.is_for_all:
            from pytest_gpubudget.plugin.stand_in.bystanders import Bystanders
            from pytest_gpubudget.plugin.unmarked.fallback import Fallback

            kind = Fallback if option.gpubudget_all else Bystanders
            plugins.register(bystanders := kind(config, redirection))
            judge.fresh.left_out.append(bystanders)
    if hasattr(config, "workerinput") or (world and world.rank):  # One process writes and reports.
        return
    if options.is_measuring(config) or option.gpubudget_strict or option.gpubudget_report:
        from pytest_gpubudget.plugin.session_report import SessionReport

        plugins.register(SessionReport(config))
    else:
        plugins.register(_Reminder())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if RECORD in item.stash:  # From an earlier attempt of a test that is rerun.
        del item.stash[RECORD]
    if marker.is_measured(item) and marker.settings_for(item).fake:
        from pytest_gpubudget.plugin.stand_in.fakes import Fakes

        Fakes.prepare(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if RECORD in item.stash or marker.is_measured(item):
        record = item.stash.get(RECORD, {}) if report.when == "call" else {}
        if marker.is_unmarked(item):
            report.gpubudget_unmarked = True  # type: ignore[attr-defined]
        elif report.skipped:
            from pytest_gpubudget.plugin.reasons import wants_a_gpu

            record = record | ({"skipped_for_gpu": True} if wants_a_gpu(item, report) else {})
        report.gpubudget = record  # type: ignore[attr-defined]
    return report


class _Reminder:
    """Says that budgets were not checked, in a run that measures nothing."""

    def __init__(self) -> None:
        self._tests: set[str] = set()
        self._skipped_for_gpu = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "gpubudget"):
            self._tests.add(report.nodeid)
            self._skipped_for_gpu += "skipped_for_gpu" in report.gpubudget

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._tests:
            from pytest_gpubudget.report.text import not_checked_line, skipped_for_gpu_line

            terminalreporter.write_line(not_checked_line(len(self._tests)))
            if self._skipped_for_gpu:
                terminalreporter.write_line(skipped_for_gpu_line(self._skipped_for_gpu))


@pytest.fixture(scope="session")
def gpubudget_device(pytestconfig: pytest.Config) -> torch.device:
    """The torch.device that budgets are measured on, for models that tests share."""
    from pytest_gpubudget.predict.device.stand_ins import as_shown

    observer = pytestconfig.pluginmanager.get_plugin(_OBSERVER)
    return as_shown(observer.get_device() if observer else options.device(pytestconfig))


@pytest.fixture
def profiler(request: pytest.FixtureRequest) -> Profiler:
    """Runs training under measurement: profiler(step), profiler.steps(loader), .measure(name)."""
    from pytest_gpubudget.profiler.profiler import Profiler

    if observer := request.config.pluginmanager.get_plugin(_OBSERVER):
        measuring: Profiler = observer.profiler_for(request.node)
        return measuring

    def skip(figure: str) -> NoReturn:
        reason = f"{figure} is measured only with --gpu-budget or --update-baselines"
        raise pytest.skip.Exception(reason, _use_item_location=True)

    is_fake = marker.settings_for(request.node).fake
    device = "cpu" if is_fake else request.getfixturevalue("gpubudget_device")
    return Profiler(device, unmeasured=skip, spawner=options.spawner(request.config))
