"""timm's networks, named `timm:NAME`, behind the normalisation that their weights expect."""

from collections import OrderedDict
from collections.abc import Sequence
from difflib import get_close_matches
from statistics import mean
from typing import Any

from torch import nn

from toughen.models.preprocessing import Normalize
from toughen.utils.errors import ToughenError, brief, unknown

TIMM_PREFIX = "timm:"


def _import_timm(name: str) -> Any:
    try:
        import timm
    except ImportError:
        raise ToughenError(f"{name} needs timm; install it with `pip install timm`.") from None
    return timm


def timm_card(name: str) -> Any:
    """Return what timm records of a model's weights. Only its own registry is asked, which needs no network."""
    timm = _import_timm(name)
    timm_name = name[len(TIMM_PREFIX) :]
    known = timm.list_models(pretrained=True, include_tags=True) if "." in timm_name else timm.list_models()
    card = timm.get_pretrained_cfg(timm_name) if timm_name in known else None
    if card:
        return card
    listed = [TIMM_PREFIX + known_name for known_name in known]
    if get_close_matches(name.lower(), listed):
        raise unknown("model", name, listed)
    raise ToughenError(f"Unknown model {name!r}; timm.list_pretrained() has the names, such as resnet18.a1_in1k.")


def timm_head(name: str) -> list[str]:
    """Return the names of the layers that have a row for each class."""
    layers = timm_card(name).classifier or ()
    if isinstance(layers, str):
        layers = [layers]
    return [f"network.{layer}" for layer in layers]


def build_timm(name: str, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
    """Return the network behind its normalisation, which also spreads a grey image over the colour channels.

    Args:
        name: Such as "timm:resnet18.a1_in1k".
        shape: Of an image: (channels, height, width).
        classes: The outputs of a new head. None keeps the published head.
        pretrained: Whether to download the published weights.
    """
    card = timm_card(name)
    channels, height, width = shape
    if pretrained and not card.has_weights:
        raise ToughenError(f"{name} has no pretrained weights; choose another, or add --set pretrained=false.")
    means = list(card.mean)
    stds = list(card.std)
    if channels not in (1, len(means)):
        means = [mean(means)] * channels
        stds = [mean(stds)] * channels

    options: dict[str, Any] = {"in_chans": len(means)}
    if classes is not None:
        options["num_classes"] = classes
    if card.fixed_input_size and (height, width) != tuple(card.input_size[1:]):
        options["img_size"] = (height, width)  # timm then resamples the position embedding
    try:
        network = _import_timm(name).create_model(name[len(TIMM_PREFIX) :], pretrained=pretrained, **options)
    except Exception as error:
        fix = "check the connection, or pass a file as --weights" if pretrained else "try another --image-size"
        raise ToughenError(f"{name} could not be built at {height}x{width} ({brief(error)}); {fix}.") from error

    patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and (height % patch[0] or width % patch[1]):
        raise ToughenError(
            f"{name} would ignore the edge of {height}x{width} images; "
            f"set --image-size to a multiple of {patch[0]}."
        )
    module = nn.Sequential(OrderedDict(normalize=Normalize(means, stds), network=network))
    if classes is not None and pretrained:  # timm keeps a head that happens to have the right size
        for layer in timm_head(name):
            head: Any = module.get_submodule(layer)
            head.reset_parameters()
    return module
