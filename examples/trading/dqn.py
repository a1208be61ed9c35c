"""Deep Q-learning (Mnih et al., 2015), with a replay buffer and a target network."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trading.bars import Bars
from trading.encoder import ObservationEncoder
from trading.environment import ACTION_COUNT, Observation, TradingEnvironment, backtest
from trading.features import make_features
from trading.replay import ReplayBuffer, Transitions
from trading.training import SEED, adam, descend, scaled

BATCH_SIZE = 16_384
REPLAY_CAPACITY = 40_000
ACCOUNTS = 2_048
RANDOM_BARS = 8
WIDTH = 32
DISCOUNT = 0.8
EXPLORATION = 0.3
SYNC_EVERY = 5


class DQNTraining:
    """A step trades one bar in every account, then learns from one replayed batch."""

    def __init__(self, bars: Bars, device: torch.device, batch_scale: float = 1.0) -> None:
        torch.manual_seed(SEED)
        self.batch_size = scaled(BATCH_SIZE, batch_scale)
        self.features, _ = make_features(bars, device)
        self.environment = TradingEnvironment(self.features, ACCOUNTS)
        self.model = nn.Sequential(ObservationEncoder(WIDTH), nn.Linear(WIDTH, ACTION_COUNT))
        self.model.to(device)
        self.target = copy.deepcopy(self.model).requires_grad_(False)
        self.optimizer = adam(self.model, lr=5e-3)
        self.updates = 0

        first = self._trade(exploration=1.0)
        self.replay = ReplayBuffer(REPLAY_CAPACITY, like=first)
        self.replay.add(first)
        for _ in range(RANDOM_BARS - 1):
            self.replay.add(self._trade(exploration=1.0))

    def step(self) -> Tensor:
        self.replay.add(self._trade(EXPLORATION))
        loss = descend(self.optimizer, self._loss(self.replay.sample(self.batch_size)))
        self.updates += 1
        if self.updates % SYNC_EVERY == 0:
            self.target.load_state_dict(self.model.state_dict())
        return loss

    def mean_reward(self) -> float:
        """What the greedy policy earns per bar."""
        return backtest(self._best_action, self.features)

    def _best_action(self, observation: Observation) -> Tensor:
        return self.model(observation).argmax(1)

    @torch.no_grad()
    def _trade(self, exploration: float) -> Transitions:
        observation = self.environment.observe()
        best = self._best_action(observation)
        explore = torch.rand(len(best), device=best.device) < exploration
        action = torch.where(explore, torch.randint_like(best, ACTION_COUNT), best)
        reward, done = self.environment.step(action)
        return Transitions(*observation, action, reward, done, *self.environment.observe())

    def _loss(self, batch: Transitions) -> Tensor:
        next_value = self.target(Observation(batch.next_market, batch.next_position)).amax(1)
        wanted = batch.reward + DISCOUNT * next_value * ~batch.done
        values = self.model(Observation(batch.market, batch.position))
        return F.smooth_l1_loss(values.gather(1, batch.action[:, None]).squeeze(1), wanted)
