"""What every analysis has: a result type, and an entry for the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from toughen.threats import Threat

type Point = tuple[float, float]


class AnalysisResult(BaseModel):
    """The base of what the analyses return. Each is small, and goes to JSON and back."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    n: int  # the images behind it
    threat: Threat


class AnalysisColumn(NamedTuple):
    """One figure of an analysis, as a table shows it."""

    title: str
    read: Callable[[Any], float]  # takes the analysis's result
    decimals: int = 3


@dataclass(frozen=True)
class AnalysisKind:
    """An analysis, as reports and studies run it.

    Attributes:
        result_type: What `compute` returns. A kept result is read back as this type.
        compute: Runs the analysis with its default settings. One of single images also takes their positions.
        passes_per_image: Roughly how many passes, each forward and back, an image costs.
        most_images: The most images that it looks at, or None for all.
        columns: The figures that a table can show, by the name that a study's file gives them.
    """

    result_type: type[AnalysisResult]
    compute: Callable[..., AnalysisResult]
    passes_per_image: float
    most_images: int | None = None
    columns: Mapping[str, AnalysisColumn] = field(default_factory=dict)

    def passes(self, test_images: int) -> float:
        """Return roughly how many passes of one image it takes on a test set of this size."""
        return self.passes_per_image * min(test_images, self.most_images or test_images)


def as_points(coordinates: Tensor) -> list[Point]:
    """Return the rows of an (n, 2) tensor to four digits, which is enough for a picture."""
    return [(float(f"{x:.4g}"), float(f"{y:.4g}")) for x, y in coordinates.tolist()]
