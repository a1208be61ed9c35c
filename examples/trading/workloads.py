"""Every example by name, for use outside pytest.

workload = WORKLOADS["dqn"](synthetic_bars(), torch.device("cpu"), 1.0)
loss = workload.step()
"""

from collections.abc import Callable

import torch

from trading.bars import Bars
from trading.dqn import DQNTraining
from trading.forecasting import TFTInt8Inference, TFTTraining
from trading.mamba2 import Mamba2Training
from trading.ppo import PPOTraining
from trading.training import Workload

WORKLOADS: dict[str, Callable[[Bars, torch.device, float], Workload]] = {
    "dqn": DQNTraining,
    "ppo": PPOTraining,
    "mamba2": Mamba2Training,
    "tft": TFTTraining,
    "tft_int8": TFTInt8Inference,
}
