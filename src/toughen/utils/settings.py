"""The base of every group of settings, and the one place where bad values become sentences."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from toughen.utils.errors import ToughenError, unknown


def parse_number(value: Any) -> Any:
    """Read text such as "8/255" or "0.3" as a float. Anything else passes through."""
    if not isinstance(value, str):
        return value
    numerator, _, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except ValueError, ZeroDivisionError:
        raise ToughenError(f"{value!r} is not a number; write it like 0.3 or 8/255.") from None


def parse_numbers(value: Any) -> list[float]:
    """Read one number or several, from text such as "0.5,0.4,0.3", a list, an array or a tensor."""
    if isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    if hasattr(value, "flatten"):
        value = value.flatten().tolist()
    return [parse_number(number) for number in (value if isinstance(value, list | tuple) else [value])]


def format_number(value: float) -> str:
    """Write a radius as papers do: 8/255 where it is exactly that."""
    levels = Fraction(value * 255).limit_denominator(1)
    is_whole_levels = abs(levels / 255 - value) < 1e-12
    is_short_decimal = value == round(value, 4)
    if value > 0 and is_whole_levels and not is_short_decimal:
        return f"{levels}/255"
    return f"{value:g}"


Number = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]


class Settings(BaseModel):
    """A group of settings that cannot be changed, and that refuses unknown names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def names(cls, prefix: str = "") -> Iterator[str]:
        """Yield the dotted name of every setting, each after `prefix`."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from field.annotation.names(f"{prefix}{name}.")
            else:
                yield prefix + name

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Return validated settings, or raise a `ToughenError` that names the first bad one.

        Args:
            values: The settings, with nested tables for nested groups.
            prefix: What comes before each name in a message, such as "pgd.".
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        name = prefix + ".".join(str(key) for key in problem["loc"])
        if problem["type"] == "extra_forbidden":
            raise unknown("setting", name, cls.names(prefix))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise ToughenError(f"The setting {name} cannot be {problem['input']!r}: {reason.rstrip('.')}.")


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tables.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mapping with dotted keys as nested tables. This is the inverse of `flatten`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[leaf] = value
    return tables
