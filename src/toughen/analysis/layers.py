"""Which layer's features an analysis looks at, unless the user names one."""

from torch import nn

from toughen.attacks import middle_layer
from toughen.models import LAST_FEATURES
from toughen.utils.modules import BATCH_NORMS


def feature_layer(module: nn.Module) -> str:
    """Return the layer before the last BatchNorm, as in the FAAT paper, or else the one before the head."""
    if not isinstance(module, nn.Sequential):
        return LAST_FEATURES
    names = _children_with_weights(module)
    if len(names) > 2 and isinstance(module.get_submodule(names[-2]), BATCH_NORMS):
        return names[-3]
    return LAST_FEATURES


def middle_stage(module: nn.Module) -> str:
    """Return the stage that holds the middle layer, if more follows it. Earlier on, even clean classes mix."""
    layer = middle_layer(module)
    stage = layer.partition(".")[0]
    is_followed = stage in _children_with_weights(module)[:-1]
    if is_followed and isinstance(module.get_submodule(stage), nn.Sequential):
        return stage
    return layer


def _children_with_weights(module: nn.Module) -> list[str]:
    return [name for name, child in module.named_children() if next(child.parameters(), None) is not None]
