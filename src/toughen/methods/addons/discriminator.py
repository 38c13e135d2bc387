"""The class-conditional discriminator of FAAT."""

from functools import partial

import torch
from torch import Tensor, nn

from toughen.models import pooled


class Discriminator(nn.Module):
    """FADA's design (Wang et al. 2020): two hidden layers, then a clean and an adversarial head.

    Maps (n, channels, height, width) go through 3x3 convolutions and a global mean. Vectors
    (n, channels) and tokens (n, tokens, channels) go through linear layers. The result is
    (n, 2, classes): log-probabilities under one softmax over both heads, the clean one first.

    Args:
        example: Features of the kind that it will judge.
        classes: The number of outputs of each head.
        width: The width of the first hidden layer. By default it follows from the features' width.
    """

    def __init__(self, example: Tensor, classes: int, width: int | None = None) -> None:
        super().__init__()
        is_map = example.dim() == 4
        channels = example.shape[1] if is_map else example.shape[-1]
        if width is None:
            width = min(256, max(64, channels // 2))  # the paper's 256 would cost more than a narrow backbone
        half_width = (width + 1) // 2
        layer = partial(nn.Conv2d, kernel_size=3, padding=1) if is_map else nn.Linear
        self.hidden = nn.Sequential(
            layer(channels, width),
            nn.LeakyReLU(0.2, inplace=True),
            layer(width, half_width),
            nn.LeakyReLU(0.2, inplace=True),
        )
        self.heads = nn.Linear(half_width, 2 * classes)

    def forward(self, features: Tensor) -> Tensor:
        is_bfloat16 = features.dtype == torch.bfloat16
        # No cache: inside a caller's own autocast it would outlive the update.
        with torch.autocast(features.device.type, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False):
            hidden = self.hidden(features)
        logits: Tensor = self.heads(pooled(hidden))
        return logits.log_softmax(1).view(len(logits), 2, -1)
