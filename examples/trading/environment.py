"""A vectorised market in which many accounts trade one instrument, each at its own bar."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trading.bars import SESSION_BARS
from trading.features import RETURN, windows

WINDOW = 32
ACTION_COUNT = 3
SHORT, FLAT, LONG = range(ACTION_COUNT)

# Both are in standard deviations of one bar's return, as rewards are.
TRADING_COST = 0.2
RISK_PENALTY = 0.1


class Observation(NamedTuple):
    market: Tensor  # (accounts, WINDOW, FEATURE_COUNT)
    position: Tensor  # (accounts,), each SHORT, FLAT or LONG


class TradingEnvironment:
    """An action is the position to hold over the next bar.

    The reward is that bar's profit, less the cost of trading and a penalty for carrying risk. An
    episode ends with the session, and the account starts again, flat, in the next one.
    """

    def __init__(self, features: Tensor, accounts: int) -> None:
        self._windows = windows(features[:-1], WINDOW)
        self._next_returns = features[WINDOW:, RETURN]
        lanes = torch.arange(accounts, device=features.device)
        self._cursor = lanes * len(self._windows) // accounts
        self._position = torch.full_like(lanes, FLAT)

    def observe(self) -> Observation:
        return Observation(self._windows.index_select(0, self._cursor), self._position)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Move on by one bar. Return each account's reward, and whether its episode ended."""
        exposure = action - FLAT
        reward = (
            exposure * self._next_returns[self._cursor]
            - TRADING_COST * (action - self._position).abs()
            - RISK_PENALTY * exposure.abs()
        )
        self._cursor = (self._cursor + 1) % len(self._windows)
        done = self._cursor % SESSION_BARS == 0
        self._position = action.masked_fill(done, FLAT)
        return reward, done


@torch.no_grad()
def backtest(policy: Callable[[Observation], Tensor], features: Tensor) -> float:
    """The mean reward per bar that `policy` earns, over about one pass through `features`."""
    bars_each = 32
    environment = TradingEnvironment(features, accounts=len(features) // bars_each)
    rewards = [environment.step(policy(environment.observe()))[0] for _ in range(bars_each)]
    return torch.stack(rewards).mean().item()
