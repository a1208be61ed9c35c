"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trading.bars import Bars
from trading.encoder import ObservationEncoder
from trading.environment import ACTION_COUNT, Observation, TradingEnvironment, backtest
from trading.features import make_features
from trading.training import SEED, adam, descend, scaled

ACCOUNTS = 4_096
ROLLOUT_BARS = 8
MINIBATCHES = 2
WIDTH = 32
DISCOUNT = 0.9
GAE_LAMBDA = 0.8
CLIP = 0.2
VALUE_WEIGHT = 0.5
ENTROPY_WEIGHT = 0.15


def generalized_advantages(
    rewards: Tensor, values: Tensor, dones: Tensor, discount: float, lam: float
) -> Tensor:
    """GAE over (time, accounts). `values` has one more row: that of the state after the last."""
    carried = discount * ~dones
    advantages = rewards + carried * values[1:] - values[:-1]
    for time in reversed(range(len(rewards) - 1)):
        advantages[time] += lam * carried[time] * advantages[time + 1]
    return advantages


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The surrogate to maximise: moving a probability by more than `clip` gains nothing."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


class ActorCritic(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = ObservationEncoder(width)
        self.actor = nn.Linear(width, ACTION_COUNT)
        self.critic = nn.Linear(width, 1)

    def forward(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each action, and the value of the state."""
        hidden = self.encoder(observation)
        return self.actor(hidden).log_softmax(1), self.critic(hidden).squeeze(1)


class Rollout(NamedTuple):
    market: Tensor
    position: Tensor
    action: Tensor
    log_probability: Tensor
    advantage: Tensor
    value_target: Tensor


class PPOTraining:
    """A step collects one rollout, then learns from it in shuffled minibatches."""

    def __init__(self, bars: Bars, device: torch.device, batch_scale: float = 1.0) -> None:
        torch.manual_seed(SEED)
        accounts = scaled(ACCOUNTS, batch_scale)
        self.batch_size = accounts * ROLLOUT_BARS
        self.features, _ = make_features(bars, device)
        self.environment = TradingEnvironment(self.features, accounts)
        self.model = ActorCritic(WIDTH).to(device)
        self.optimizer = adam(self.model, lr=1e-2)

    def step(self) -> Tensor:
        rollout = self._collect()
        losses = []
        for rows in torch.randperm(self.batch_size, device=self.features.device).chunk(MINIBATCHES):
            minibatch = Rollout(*(part.index_select(0, rows) for part in rollout))
            losses.append(descend(self.optimizer, self._loss(minibatch)))
        return torch.stack(losses).mean()

    def mean_reward(self) -> float:
        """What the policy earns per bar, with the same random draws each time."""
        generator = torch.Generator(self.features.device).manual_seed(SEED)

        def policy(observation: Observation) -> Tensor:
            return _draw(self.model(observation)[0], generator)

        return backtest(policy, self.features)

    @torch.no_grad()
    def _collect(self) -> Rollout:
        history = []
        for _ in range(ROLLOUT_BARS):
            observation = self.environment.observe()
            log_policy, value = self.model(observation)
            action = _draw(log_policy)
            reward, done = self.environment.step(action)
            history.append((*observation, action, _chosen(log_policy, action), value, reward, done))
        *decisions, values, rewards, dones = map(torch.stack, zip(*history, strict=True))

        _, last_value = self.model(self.environment.observe())
        advantages = generalized_advantages(
            rewards, torch.cat([values, last_value[None]]), dones, DISCOUNT, GAE_LAMBDA
        )
        # Rewards have unit scale already. Dividing by the advantages' spread, which shrinks as the
        # agent trades less, would trap it in never trading.
        parts = (*decisions, advantages - advantages.mean(), advantages + values)
        return Rollout(*(part.flatten(0, 1) for part in parts))

    def _loss(self, batch: Rollout) -> Tensor:
        log_policy, value = self.model(Observation(batch.market, batch.position))
        log_ratio = _chosen(log_policy, batch.action) - batch.log_probability
        entropy = -(log_policy.exp() * log_policy).sum(1).mean()
        return (
            VALUE_WEIGHT * F.mse_loss(value, batch.value_target)
            - clipped_objective(log_ratio, batch.advantage, CLIP)
            - ENTROPY_WEIGHT * entropy
        )


def _draw(log_policy: Tensor, generator: torch.Generator | None = None) -> Tensor:
    return torch.multinomial(log_policy.exp(), 1, generator=generator).squeeze(1)


def _chosen(log_policy: Tensor, action: Tensor) -> Tensor:
    return log_policy.gather(1, action[:, None]).squeeze(1)
