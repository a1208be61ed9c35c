"""The options and the price bars that the trading examples share."""

import argparse
import math
import os
from pathlib import Path

import pytest
import torch
from trading.bars import Bars, synthetic_bars
from trading.parquet import BarsError, read_bars

_OWN_BARS = pytest.StashKey[Bars]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("trading", "trading examples")
    group.addoption(
        "--bars",
        type=Path,
        metavar="FILE.parquet",
        help="train on your own bars, with columns open, high, low, close and volume "
        "(default: synthetic bars)",
    )
    group.addoption(
        "--batch-scale",
        type=_positive_number,
        default=1.0,
        metavar="FLOAT",
        help="multiply every batch size; 2 breaks the budgets (default: 1)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        # When another program takes a core, two threads can be tens of times slower than one.
        torch.set_num_threads(1)
    if path := config.getoption("bars"):
        try:
            config.stash[_OWN_BARS] = read_bars(config.invocation_params.dir / path.expanduser())
        except BarsError as error:
            raise pytest.UsageError(f"--bars: {error}") from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # Baselines are keyed on test ids, so other data must not run under the synthetic bars' ids.
    path = metafunc.config.getoption("bars")
    if path and "bars" in metafunc.fixturenames:
        metafunc.parametrize("bars", [path.stem], indirect=True, scope="session")


@pytest.fixture(scope="session")
def bars(pytestconfig: pytest.Config) -> Bars:
    return pytestconfig.stash.get(_OWN_BARS, None) or synthetic_bars()


@pytest.fixture(scope="session")
def batch_scale(pytestconfig: pytest.Config) -> float:
    return float(pytestconfig.getoption("batch_scale"))


def _positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")
    return number
