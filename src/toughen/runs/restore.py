"""From a run folder back to a model."""

from torch import nn

from toughen.models import build_from_weights, call_factory, is_factory, load_weights
from toughen.runs.folder import RunFolder
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module


def restore(folder: RunFolder, model: nn.Module | str | None, checkpoint: str) -> nn.Module:
    """Only `model`, which comes from the caller, can run code. A stored run never does."""
    name, weights = folder.config().get("model"), folder.weights(checkpoint)
    if model is None and (name is None or is_factory(name)):
        raise ToughenError(
            f"{folder.path} was trained from your own module, so pass that too: "
            f"load(run, model=module) in Python, or --model {name or 'file.py:factory'}."
        )
    if isinstance(model, nn.Module) or (model and is_factory(model)):
        module = copy_module(model) if isinstance(model, nn.Module) else call_factory(model)
        load_weights(module, weights, str(folder.path))
        return module.eval()
    return build_from_weights(str(model or name), folder.facts().shape, weights, str(folder.path)).eval()
