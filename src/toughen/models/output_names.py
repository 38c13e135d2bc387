"""The class names that a module of transformers holds in its config."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn


def names_in_config(module: nn.Module) -> tuple[str, ...] | None:
    """Return the `id2label` of the module or of the one classifier inside it, unless it is only a placeholder."""
    found = set()
    for config in _configs(module):
        by_output = {str(output): str(name) for output, name in config.id2label.items()}
        names = tuple(by_output.get(str(output), f"LABEL_{output}") for output in range(len(by_output)))
        if len(names) > 1 and any(name != f"LABEL_{output}" for output, name in enumerate(names)):
            found.add(names)
    return found.pop() if len(found) == 1 else None


def write_names_to_config(module: nn.Module, names: Sequence[str] | None) -> None:
    """Give a trained module's config the run's class names, so that `save_pretrained` stores the right ones."""
    if names is None:
        return
    for config in _configs(module):
        if len(config.id2label) == len(names):
            config.id2label = dict(enumerate(names))
            config.label2id = {name: output for output, name in enumerate(names)}


def _configs(module: nn.Module) -> list[Any]:
    """Return the outermost configs with an `id2label`. Any further in is a backbone's, of other classes."""
    config = getattr(module, "config", None)
    if isinstance(getattr(config, "id2label", None), Mapping):
        return [config]
    return [config for child in module.children() for config in _configs(child)]
