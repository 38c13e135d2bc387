"""The setting that the add-ons on features share."""

from pydantic import Field

from toughen.methods.base import PartSettings
from toughen.models import LAST_FEATURES


class FeatureSettings(PartSettings):
    layer: str = Field(default=LAST_FEATURES, min_length=1)
    """The submodule whose output is the features. `auto` takes the map or vector that feeds the last layer."""
