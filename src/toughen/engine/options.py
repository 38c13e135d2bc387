"""The ways in which an engine can answer."""

from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from toughen.engine.bpda import Bypass


@dataclass(frozen=True)
class Options:
    """How an engine answers. `Engine.using` describes each field."""

    float32: bool = False
    batch_statistics: bool = False
    layer: str | None = None
    plain: bool = False
    bypass: Bypass | None = None
    unsaturated: bool = False
    draws: int = 1
    logit_range: tuple[float, float] | None = None
    check_gradients: bool | Literal["later"] = False
    inset: float = 0.0
    compiled: bool = False
    int8: bool = False

    def of_backend(self) -> Options:
        """Return the options without those that any backend serves."""
        int8 = self.int8 and self.compiled and not self.float32
        return replace(self, draws=1, logit_range=None, check_gradients=False, inset=0.0, int8=int8)


class OptionChanges(TypedDict, total=False):
    """The keyword arguments of `Engine.using`."""

    float32: bool
    batch_statistics: bool
    layer: str | None
    plain: bool
    bypass: Bypass | None
    unsaturated: bool
    draws: int
    logit_range: tuple[float, float] | None
    check_gradients: bool | Literal["later"]
    inset: float
    compiled: bool
    int8: bool
