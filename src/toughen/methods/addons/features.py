"""The setting that the add-ons on features share."""

from pydantic import Field

from toughen.methods.base import PartSettings
from toughen.models import LAST_FEATURES


class FeatureSettings(PartSettings):
    layer: str = Field(default=LAST_FEATURES, min_length=1)  # the submodule whose output is taken
