"""The network that the reinforcement-learning agents see the market through."""

from torch import Tensor, nn
from torch.nn import functional as F

from trading.environment import ACTION_COUNT, WINDOW, Observation
from trading.features import FEATURE_COUNT

PATCH_BARS = 4


class ObservationEncoder(nn.Module):
    """Embeds each patch of a few bars with a SwiGLU, summarises them, and adds the position."""

    def __init__(self, width: int, patch_width: int = 64, summary_width: int = 8) -> None:
        super().__init__()
        self.gate = nn.Linear(PATCH_BARS * FEATURE_COUNT, patch_width, bias=False)
        self.value = nn.Linear(PATCH_BARS * FEATURE_COUNT, patch_width, bias=False)
        self.summary = nn.Linear(WINDOW // PATCH_BARS * patch_width, summary_width)
        self.position = nn.Embedding(ACTION_COUNT, summary_width)
        self.mix = nn.Sequential(
            nn.LayerNorm(summary_width), nn.Linear(summary_width, width), nn.SiLU()
        )

    def forward(self, observation: Observation) -> Tensor:
        patches = observation.market.reshape(-1, PATCH_BARS * FEATURE_COUNT)
        embedded = F.silu(self.gate(patches)) * self.value(patches)
        summary = self.summary(embedded.view(len(observation.market), -1))
        return self.mix(summary + self.position(observation.position))
