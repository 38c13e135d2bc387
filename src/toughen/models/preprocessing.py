"""The preprocessing that happens inside a model, after the attack."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toughen.utils.errors import ToughenError


class Normalize(nn.Module):
    """Standardise each channel inside the model, so that attacks and radii stay in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    @classmethod
    def checked(
        cls, mean: float | Sequence[float] | None, std: float | Sequence[float] | None, channels: int
    ) -> Normalize:
        """Return the layer for a user's figures, or raise if they cannot be right.

        Args:
            mean: One value for all channels, or one for each. None means 0.
            std: One value for all channels, or one for each. None means 1.
            channels: The number of channels in the images.
        """
        means = torch.as_tensor(0 if mean is None else mean).flatten().tolist()
        stds = torch.as_tensor(1 if std is None else std).flatten().tolist()
        if len(means) not in (1, channels) or len(stds) not in (1, channels):
            raise ToughenError(
                f"The images have {channels} channels; give 1 or {channels} values for mean and for std."
            )
        if not (all(0 <= value <= 1 for value in means) and all(0 < value <= 1 for value in stds)):
            raise ToughenError(
                "Mean and std are in pixel units of [0, 1], and std is above 0; divide 8-bit figures by 255."
            )
        return cls(means, stds)

    def replaced(self, mean: float | Sequence[float] | None, std: float | Sequence[float] | None) -> Normalize:
        """Return the layer with a user's figures. One that is None stays as it is."""
        given = Normalize.checked(mean, std, len(self.mean))
        means = self.mean if mean is None else given.mean.expand_as(self.mean)
        stds = self.std if std is None else given.std.expand_as(self.std)
        return Normalize(means.flatten().tolist(), stds.flatten().tolist())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def normalized(normalize: Normalize, stages: Mapping[str, nn.Module]) -> nn.Sequential:
    """Return the stages, of which one is the `network`, behind the normalisation and in the network's mode."""
    network = stages["network"]
    normalize.to(next(network.parameters(), normalize.mean))
    module = nn.Sequential(OrderedDict(normalize=normalize, **stages))
    module.training = network.training
    return module


def network_weights[T](weights: Mapping[str, T]) -> dict[str, T] | None:
    """Return the network's own state dict from that of a `normalized` module, or None if it is of another."""
    others = {key for key in weights if not key.startswith("network.")}
    if others != {"normalize.mean", "normalize.std"}:
        return None
    return {key.removeprefix("network."): tensor for key, tensor in weights.items() if key not in others}
