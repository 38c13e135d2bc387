"""timm's networks, named `timm:NAME`, behind the normalisation that their weights expect."""

from collections import OrderedDict
from collections.abc import Sequence
from statistics import mean
from typing import Any

from torch import nn

from toughen.models.preprocessing import Normalize
from toughen.utils.errors import ToughenError, brief, unknown

_PREFIX = "timm:"


def is_timm(name: str) -> bool:
    return name.lower().startswith(_PREFIX)


def timm_card(name: str) -> Any:
    """What timm records of a model's weights. Only its own registry is asked, which needs no network."""
    try:
        import timm
    except ImportError:
        raise ToughenError(f"{name} needs timm; install it with `pip install timm`.") from None
    own = name[len(_PREFIX) :]
    tagged = timm.list_models(pretrained=True, include_tags=True)
    if not (card := timm.get_pretrained_cfg(own) if own in tagged or own in timm.list_models() else None):
        listed = [_PREFIX + it for it in (tagged if "." in own else timm.list_models())]
        if "did you mean" in str(error := unknown("model", name, listed)):
            raise error
        raise ToughenError(
            f"Unknown model {name!r}; timm.list_pretrained() has the names, such as resnet18.a1_in1k."
        )
    return card


def timm_head(name: str) -> list[str]:
    """The layers that have a row for each class."""
    layers = timm_card(name).classifier or ()
    return [f"network.{layer}" for layer in ([layers] if isinstance(layers, str) else layers)]


def build_timm(name: str, shape: Sequence[int], classes: int | None, pretrained: bool) -> nn.Module:
    """With `classes`, the head is new. Grey images are spread over the three channels by the normalisation."""
    card, (channels, *size) = timm_card(name), shape
    import timm

    if pretrained and not card.has_weights:
        raise ToughenError(f"{name} has no pretrained weights; choose another, or add --set pretrained=false.")
    means, stds = list(card.mean), list(card.std)
    if channels not in (1, len(means)):
        means, stds = [mean(means)] * channels, [mean(stds)] * channels
    options: dict[str, Any] = {"in_chans": len(means)} | ({} if classes is None else {"num_classes": classes})
    if card.fixed_input_size and tuple(size) != tuple(card.input_size[1:]):
        options["img_size"] = tuple(size)  # timm then resamples the position embedding
    try:
        network: Any = timm.create_model(name[len(_PREFIX) :], pretrained=pretrained, **options)
    except Exception as error:
        fix = "check the connection, or pass a file as --weights" if pretrained else "try another --image-size"
        raise ToughenError(f"{name} could not be built at {size[0]}x{size[1]} ({brief(error)}); {fix}.") from None
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
    if isinstance(patch, tuple) and (size[0] % patch[0] or size[1] % patch[1]):
        raise ToughenError(
            f"{name} would ignore the edge of {size[0]}x{size[1]} images; "
            f"set --image-size to a multiple of {patch[0]}."
        )
    if classes is not None and pretrained:  # timm keeps a head that happens to have the right size
        for layer in timm_head(name):
            network.get_submodule(layer.removeprefix("network.")).reset_parameters()
    return nn.Sequential(OrderedDict(normalize=Normalize(means, stds), network=network))
