"""FAAT for a training loop of the user's own."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn

from toughen.data import to_pixels
from toughen.engine import weight_dtype
from toughen.methods.addons.faat import FaatDiscriminator, FaatSettings
from toughen.models import LAST_FEATURES, OutputReader, as_labels
from toughen.utils.compiler import never_traced, uncompiled
from toughen.utils.errors import ToughenError
from toughen.utils.modules import buffers_kept, frozen, own_autograd, untracked, unwrapped


class FaatLoss(nn.Module):
    """FAAT's discriminator, its optimiser, and the loss that aligns adversarial features with clean ones.

        logits, alignment = faat(model, x, x_adv, y)
        loss = cross_entropy(logits, y) + alignment

    Its parameters require no gradient outside its own step, so the model's optimiser and DistributedDataParallel
    pass them over. Its `state_dict` holds the optimiser's state too.

    Args:
        model: The classifier. It is run once, to find its features, and is not kept.
        images: A few images like those to come.
        settings: Those of the part `faat`, such as `weight`, `layer` and `conditional`.
    """

    @never_traced
    def __init__(self, model: nn.Module, images: Tensor, **settings: Any) -> None:
        super().__init__()
        self.settings = FaatSettings.parse(settings, "faat.")
        module = unwrapped(model)
        if images.dim() != 4 or len(images) == 0:
            raise ToughenError(
                f"The images have shape {tuple(images.shape)}; give (images, channels, height, width)."
            )
        device = next(module.parameters(), images).device
        example = _as_input(module, images[[0, -1]].detach().to(device))
        with frozen(module), buffers_kept(module), torch.no_grad():
            reader = OutputReader.of(module, example.clone())
            self._reader = reader.with_features(self.settings.layer, module, example.clone())
            features = self._reader(module, example).features
        assert features is not None
        self.discriminator = FaatDiscriminator(features, reader.classes, self.settings)
        self.discriminator.to(features.device).to(memory_format=torch.channels_last).requires_grad_(False)
        self._optimizer = self.discriminator.make_optimizer()
        self._optimizer_place: tuple[torch.device, torch.dtype] | None = None
        self._ranks_agree = False

    @never_traced
    def forward(self, model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model on both batches, and in train mode let the discriminator take one step.

        Args:
            model: The classifier, or its wrapper for DistributedDataParallel.
            x: The clean images. Their pass keeps no graph, and leaves BatchNorm's running statistics alone.
            x_adv: The adversarial images.
            y: A class for each image, a row of probabilities, or the targets of binary cross-entropy.

        Returns:
            The logits of `x_adv`, with (0, z) for a single logit z, and the weighted alignment loss.
        """
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ToughenError("FAAT cannot reach the features inside DataParallel; use DistributedDataParallel.")
        # A compiled model does not notice the hook of a named layer.
        with nullcontext() if self.settings.layer == LAST_FEATURES else uncompiled():
            logits, adversarial_features = self._reader(model, _as_input(model, x_adv))
        assert adversarial_features is not None
        if self.training and torch.is_grad_enabled():
            with torch.no_grad(), untracked(model, switch=False), uncompiled():
                clean_features = self._reader(unwrapped(model), _as_input(model, x)).features
            assert clean_features is not None
            self.train_discriminator(clean_features, adversarial_features, y)
        return logits, self.alignment_loss(adversarial_features, y)

    @never_traced
    def train_discriminator(self, clean_features: Tensor, adversarial_features: Tensor, y: Tensor) -> Tensor:
        """Take one step of the discriminator, the same on every rank, and return its loss."""
        self._follow(adversarial_features)
        if distributed.is_initialized() and not self._ranks_agree:
            for parameter in self.discriminator.parameters():
                distributed.broadcast(parameter.data, 0)
            self._ranks_agree = True
        y = as_labels(y, self._reader.classes)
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

    @never_traced
    def alignment_loss(self, adversarial_features: Tensor, y: Tensor) -> Tensor:
        """Return the model's weighted loss, which falls as the discriminator takes the features for clean ones."""
        self._follow(adversarial_features)
        y = as_labels(y, self._reader.classes)
        with torch.autocast(y.device.type, enabled=False):
            return self.settings.weight * self.discriminator.alignment_loss(_widened(adversarial_features), y)

    def _follow(self, features: Tensor) -> None:
        """Bring the discriminator and its optimiser to the features' device, in at least float32."""
        place = (features.device, torch.promote_types(features.dtype, torch.float32))
        weight = self.discriminator.heads.weight
        if place == self._optimizer_place == (weight.device, weight.dtype):
            return
        with own_autograd():
            self.discriminator.to(*place)
            for parameter, state in self._optimizer.state.items():
                for name, tensor in state.items():
                    state[name] = tensor.to(parameter.device if name == "step" else parameter)
        self._optimizer_place = place

    def get_extra_state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state)


def _as_input(model: nn.Module, images: Tensor) -> Tensor:
    """Return `images` as pixels of the type of the model's weights."""
    return to_pixels(images, weight_dtype(model, default=torch.float32))


def _widened(features: Tensor) -> Tensor:
    """The discriminator has no loss scaling, so it takes float16 features in float32."""
    return features.float() if features.dtype == torch.float16 else features
