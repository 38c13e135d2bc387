"""Published code that has one of toughen's own networks, with other names for its layers."""

import re
from dataclasses import replace

from toughen.models.checkpoints.checkpoint import Checkpoint

# From the Wide ResNet of TRADES, which most published checkpoints use, to ours.
_WIDE_RESNET_NAMES = {
    r"^block(\d)\.layer\.": r"layer\1.",
    "convShortcut": "shortcut.0",
    r"^bn1\.": "bn.",
    r"^fc\.": "linear.",
}
_FIRST_BLOCK = re.compile(r"(?<![^.])block1\.layer\.")


def with_our_layer_names(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the layers of each Wide ResNet in it named as in `wrn-D-K`."""
    blocks = filter(None, map(_FIRST_BLOCK.search, checkpoint.tensors))
    prefixes = {block.string[: block.start()] for block in blocks}

    def renamed(path: str) -> str:
        prefix = max((prefix for prefix in prefixes if path.startswith(prefix)), key=len, default=None)
        if prefix is None:
            return path
        name = path.removeprefix(prefix)
        for pattern, ours in _WIDE_RESNET_NAMES.items():
            name = re.sub(pattern, ours, name)
        return prefix + name

    return replace(
        checkpoint,
        tensors={renamed(path): tensor for path, tensor in checkpoint.tensors.items()},
        containers={renamed(path): container for path, container in checkpoint.containers.items()},
    )
