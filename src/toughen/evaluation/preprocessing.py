"""How the test images reached the model, as a result records it."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from toughen.data import ImageFormat, Resize
from toughen.models import Normalize

_DIGITS = 6


class Preprocessing(BaseModel):
    """The size that images were attacked at, how they got it, and the normalisation that followed the attack.

    Attributes:
        channels: The input's channels.
        height: Its height in pixels.
        width: Its width in pixels.
        resized: False if every image was the model's input as it came.
        crop_mode: Which side was fitted: "center", "squash" or "border".
        crop_pct: The share of the resized image that the center crop kept.
        interpolation: The filter for resizing.
        mean: The mean that toughen subtracts, or None. The model may still normalise inside.
        std: The standard deviation that toughen divides by, or None.
    """

    model_config = ConfigDict(frozen=True)

    channels: int
    height: int
    width: int
    resized: bool
    crop_mode: str
    crop_pct: float
    interpolation: str
    mean: list[float] | None
    std: list[float] | None

    @classmethod
    def of(cls, image_format: ImageFormat, resized: bool, module: nn.Module) -> Self:
        """Describe the images that `module` gets."""
        normalize = getattr(module, "normalize", None)
        is_known = isinstance(normalize, Normalize)
        return cls(
            channels=image_format.channels,
            height=image_format.height,
            width=image_format.width,
            resized=resized,
            crop_mode=image_format.resize.crop_mode,
            crop_pct=image_format.resize.crop_pct,
            interpolation=image_format.resize.interpolation,
            mean=_values(module.get_buffer("normalize.mean")) if is_known else None,
            std=_values(module.get_buffer("normalize.std")) if is_known else None,
        )

    @property
    def size(self) -> str:
        """The height and the width, as in "224x224"."""
        return f"{self.height}x{self.width}"

    @property
    def sizing(self) -> str:
        """What happens to an image before the attack, in words."""
        text = f"{self.channels}x{self.size}"
        if self.resized:
            resize = Resize(self.crop_mode, self.crop_pct, self.interpolation)
            text += f", {resize.describe((self.height, self.width))}"
        return text

    def __str__(self) -> str:
        if self.mean is None or self.std is None:
            return f"{self.sizing}; pixels go to the model in [0, 1]"
        return f"{self.sizing}; mean {_joined(self.mean)}, std {_joined(self.std)}"


def _values(buffer: Tensor) -> list[float]:
    return [round(value, _DIGITS) for value in buffer.flatten().tolist()]


def _joined(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values)
