"""What an attacker may do: a norm and a radius."""

from toughen.threats.norms import NORMS, per_image
from toughen.threats.threat import PHOTO_RADII, Threat, norm_name, parse_threats

__all__ = ["NORMS", "PHOTO_RADII", "Threat", "norm_name", "parse_threats", "per_image"]
