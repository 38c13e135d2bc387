"""A cell is one run of a study. Its folder's name follows from its settings, so equal cells are one run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toughen.config.recipes import read_recipe
from toughen.config.schema import Config, layered, merge, parse
from toughen.methods import PARTS, PartRegistry, part_names, with_own_parts
from toughen.reports.measuring import Measured, Protocol, data_label
from toughen.studies.spec import slug
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file
from toughen.utils.settings import flatten


@dataclass(frozen=True)
class Cell:
    name: str
    settings: Mapping[str, Any] = field(compare=False)  # as `train` takes them, with the recipe's worked in
    config: Config = field(compare=False)  # without the defaults that depend on the data
    catalog: PartRegistry = field(compare=False)

    @property
    def data(self) -> str:
        return str(self.settings["data"])

    def takes(self, setting: str) -> bool:
        """False for the setting of a part that its method lacks."""
        return setting in self.settings or "." not in setting

    def run(self, out: Path) -> Path:
        return out / "runs" / self.name


def measured(run: Path, settings: Mapping[str, Any], protocol: Protocol, device: str | None = None) -> Measured:
    """A cell is tested with the module and the engine's settings that it is trained with."""
    engine = {key.removeprefix("engine."): value for key, value in settings.items() if key.startswith("engine.")}
    model = settings["model"] if names_a_file(str(settings.get("model"))) else None
    return Measured(run, protocol, {"device": device, "model": model, "engine": engine}, str(settings["data"]))


def _identity(chosen: Mapping[str, Any], config: Config, catalog: PartRegistry) -> dict[str, Any]:
    """The chosen settings in one spelling. A part's setting that changes nothing is left out."""
    parsed = flatten(config.model_dump(exclude={"parts"}))
    identity = {key: value for key, value in parsed.items() if key in (*chosen, "seed")}
    identity |= {key: data_label(identity[key]) for key in ("data", "extra.data") if key in identity}
    for part, table in config.parts.items():
        kind = catalog[part].settings_type
        default, usual = kind().model_dump(), kind().completed(config.threat).model_dump()
        for key, value in kind.parse(table).model_dump(exclude_unset=True).items():
            if value != default[key] or kind.parse({key: value}).completed(config.threat).model_dump() != usual:
                identity[f"{part}.{key}"] = value
    return identity


def make_cell(recipe: str | None, layers: Sequence[Mapping[str, Any]], allow_code: bool) -> Cell:
    """Later layers win. A setting of a part that the method lacks is dropped, so that a grid can span methods."""
    layers = [read_recipe(recipe), *layers]
    given = layered({key.lower().replace("-", "_"): it for key, it in layer.items()} for layer in layers)
    given.pop("format", None)
    if "device" in given and given.pop("device") != "auto":
        raise ToughenError("A study's device is not a setting; choose it with --device.")
    method, catalog = given.get("method"), PARTS
    for code in [it for it in (method, given.get("model")) if names_a_file(str(it)) and not allow_code]:
        raise ToughenError(f"A study never makes toughen run code unasked; to run {code}, add --allow-code.")
    if method is not None:
        given["method"], catalog = with_own_parts(method)
    if "data" not in given:
        raise ToughenError('The study has no data; add a line like data = "cifar10", or name it with --data.')
    chosen = merge(given, {}, catalog)
    config = parse(chosen, catalog)
    identity = _identity(chosen, config, catalog)
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    parts = [name for name in part_names(config.method, catalog) if name != "ce"] if method else ["default"]
    name = f"{slug('-'.join([identity['data'][:20], *parts]))}-seed{config.seed}-{digest[:8]}"
    return Cell(name, chosen | ({"method": method} if method else {}), config, catalog)
