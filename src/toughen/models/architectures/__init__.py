"""toughen's own networks, by name. `registry.py` says how to add one."""

from toughen.models.architectures.registry import (
    ARCHITECTURE_SUMMARIES,
    build_architecture,
    head_layer,
    is_architecture,
    require_architecture,
    variants_of,
)

__all__ = [
    "ARCHITECTURE_SUMMARIES",
    "build_architecture",
    "head_layer",
    "is_architecture",
    "require_architecture",
    "variants_of",
]
