"""FAAT for a training loop of the user's own."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from toughen.methods.addons.faat import FaatDiscriminator, FaatSettings
from toughen.models import OutputReader
from toughen.utils.modules import buffers_kept, in_mode, untracked, unwrapped


class FaatLoss(nn.Module):
    """FAAT's discriminator, its optimiser, and the loss that aligns adversarial features with clean ones.

        logits, alignment = faat(model, x, x_adv, y)
        loss = cross_entropy(logits, y) + alignment

    Its parameters require no gradient outside its own step, so the model's optimiser and DistributedDataParallel
    pass them over. Its `state_dict` holds the optimiser's state too.

    Args:
        model: The classifier. It is run once, to find its features, and is not kept.
        images: A few images like those to come, on the model's device.
        settings: Those of the part `faat`, such as `weight`, `layer` and `conditional`.
    """

    def __init__(self, model: nn.Module, images: Tensor, **settings: Any) -> None:
        super().__init__()
        self.settings = FaatSettings.parse(settings, "faat.")
        module = unwrapped(model)
        example = images[:2].detach()
        with in_mode(module, training=False), buffers_kept(module), torch.no_grad():
            reader = OutputReader.of(module, example.clone())
            self._reader = reader.with_features(self.settings.layer, module, example.clone())
            features = self._reader(module, example).features
        assert features is not None
        self.discriminator = FaatDiscriminator(features, reader.classes, self.settings)
        self.discriminator.to(features.device, memory_format=torch.channels_last).requires_grad_(False)
        self._optimizer = self.discriminator.make_optimizer()
        self._optimizer_device: torch.device | None = None

    def forward(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model on both batches, and in train mode let the discriminator take one step.

        Args:
            model: The classifier, or its wrapper for DistributedDataParallel.
            x: The clean images. Their pass keeps no graph, and leaves BatchNorm's running statistics alone.
            x_adv: The adversarial images.
            y: A class for each image, or a row of probabilities.

        Returns:
            The logits of `x_adv`, and the weighted alignment loss.
        """
        logits, adversarial_features = self._reader(model, x_adv)
        assert adversarial_features is not None
        if self.training and torch.is_grad_enabled():
            with torch.no_grad(), untracked(model, switch=False):
                clean_features = self._reader(unwrapped(model), x).features
            assert clean_features is not None
            self.train_discriminator(clean_features, adversarial_features, y)
        return logits, self.alignment_loss(adversarial_features, y)

    def train_discriminator(self, clean_features: Tensor, adversarial_features: Tensor, y: Tensor) -> Tensor:
        """Take one step of the discriminator, the same on every rank, and return its loss."""
        if self._optimizer_device != y.device:
            self._move_to_device()
            self._optimizer_device = y.device
        self.discriminator.requires_grad_(True)
        with torch.autocast(y.device.type, enabled=False), torch.enable_grad():
            loss, _ = self.discriminator.own_loss(_widened(clean_features), _widened(adversarial_features), y)
            loss.backward()
        if distributed.is_initialized():
            for parameter in self.discriminator.parameters():
                assert parameter.grad is not None
                distributed.all_reduce(parameter.grad.div_(distributed.get_world_size()))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.discriminator.requires_grad_(False)
        return loss.detach()

    def alignment_loss(self, adversarial_features: Tensor, y: Tensor) -> Tensor:
        """Return the model's weighted loss, which falls as the discriminator takes the features for clean ones."""
        with torch.autocast(y.device.type, enabled=False):
            return self.settings.weight * self.discriminator.alignment_loss(_widened(adversarial_features), y)

    def _move_to_device(self) -> None:
        """Bring the optimiser's state to where the parameters are by now, and start every rank from the same."""
        self._optimizer.load_state_dict(self._optimizer.state_dict())
        if distributed.is_initialized():
            for parameter in self.discriminator.parameters():
                distributed.broadcast(parameter.data, 0)

    def get_extra_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)


def _widened(features: Tensor) -> Tensor:
    """The discriminator has no loss scaling, so it takes float16 features in float32."""
    return features.float() if features.dtype == torch.float16 else features
