"""From a run folder back to a model."""

import copy

from torch import nn

from toughen.errors import ToughenError
from toughen.models import Normalize, build, call_factory, is_factory, load_weights
from toughen.randomness import seeded
from toughen.runs import RunFolder


def restore(folder: RunFolder, model: nn.Module | str | None, checkpoint: str) -> nn.Module:
    """Only `model`, which comes from the caller, can run code. A stored run never does."""
    name, facts, weights = folder.config().get("model"), folder.facts(), folder.weights(checkpoint)
    if isinstance(model, nn.Module):
        module = copy.deepcopy(model)
    elif model is None and (name is None or is_factory(name)):
        raise ToughenError(
            f"{folder.path} was trained from your own module, so pass that too: "
            f"load(run, model=module) in Python, or --model {name or 'file.py:factory'}."
        )
    else:
        name, channels = str(model or name), facts.shape[0]
        with seeded(next(iter(weights.values())).device, "restore"):
            neutral = Normalize([0.0] * channels, [1.0] * channels)
            module = call_factory(name) if is_factory(name) else build(name, facts.shape, facts.classes, neutral)
    load_weights(module, weights, str(folder.path))
    return module.eval()
