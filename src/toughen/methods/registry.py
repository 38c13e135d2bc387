"""Parts by name: ours, and those that a user brings."""

from collections.abc import Mapping, Sequence
from typing import Any

from toughen.methods.addons.afd import Afd
from toughen.methods.addons.awp import Awp
from toughen.methods.addons.ccg import Ccg
from toughen.methods.addons.dial import Dial
from toughen.methods.addons.faat import Faat
from toughen.methods.adversaries.atta import Atta
from toughen.methods.adversaries.cat import Cat
from toughen.methods.adversaries.dat import Dat
from toughen.methods.adversaries.fat import Fat
from toughen.methods.adversaries.free import Free
from toughen.methods.adversaries.natural import Natural
from toughen.methods.adversaries.pgd import Pgd
from toughen.methods.adversaries.single_step import Fast, Nfgsm
from toughen.methods.base import Addon, Adversary, Objective, Part
from toughen.methods.objectives.alp import Alp
from toughen.methods.objectives.ce import CrossEntropy
from toughen.methods.objectives.ikl import Ikl
from toughen.methods.objectives.lbgat import Lbgat
from toughen.methods.objectives.mart import Mart
from toughen.methods.objectives.trades import Trades
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import definition_in, names_a_file

PartRegistry = Mapping[str, type[Part[Any]]]
Spec = str | type[Part[Any]] | Sequence[str | type[Part[Any]]]

_BUILT_IN: list[type[Part[Any]]] = [
    *(Natural, Pgd, Fat, Atta, Free, Fast, Nfgsm, Cat, Dat),
    *(CrossEntropy, Trades, Mart, Alp, Ikl, Lbgat),
    *(Faat, Ccg, Awp, Dial, Afd),
]
PARTS: PartRegistry = {part.name: part for part in _BUILT_IN}
KINDS: PartRegistry = {"adversary": Adversary, "objective": Objective, "add-on": Addon}


def with_own_parts(spec: Spec, taken: Sequence[str] = ()) -> tuple[str, PartRegistry]:
    """A spec in names alone, and a catalog that has them. Classes and `file.py:Class` are the user's own parts.

    Only call it on what the caller passed, as it runs their files. `taken` are names that no part may have.
    """
    names, catalog = [], dict(PARTS)
    items = spec if isinstance(spec, list | tuple) else [spec]
    for item in (piece for it in items for piece in (it.split("+") if isinstance(it, str) else [it])):
        if isinstance(item, str) and not names_a_file(item):
            names.append(item)
            continue
        part = definition_in(item.strip()) if isinstance(item, str) else item
        if not (isinstance(part, type) and issubclass(part, Part) and issubclass(part, tuple(KINDS.values()))):
            raise ToughenError(f"{item} is not a part; pass a subclass of Adversary, Objective or Addon.")
        if missing := getattr(part, "__abstractmethods__", None):
            raise ToughenError(f"The part {part.name} is incomplete; give it the method {min(missing)}.")
        well_formed = part.name.isidentifier() and part.name == part.name.lower()
        if not well_formed or part.name in taken or catalog.setdefault(part.name, part) is not part:
            raise ToughenError(f"A part cannot be called {part.name!r}; give it an unused `name` in lower case.")
        names.append(part.name)
    return "+".join(names), catalog


def part_names(spec: str, catalog: PartRegistry = PARTS) -> list[str]:
    """The adversary, the objective, then the add-ons, with the defaults filled in."""
    names = [name.strip().lower() for name in spec.split("+")]
    for name in names:
        if names_a_file(name):
            raise ToughenError(f"A recipe never makes toughen run code; to run it, add --method {spec}.")
        if name not in catalog:
            raise unknown("method", name, catalog)
    chosen = {kind: sorted({name for name in names if issubclass(catalog[name], KINDS[kind])}) for kind in KINDS}
    for kind, default in (("adversary", Pgd), ("objective", CrossEntropy)):
        if len(chosen[kind]) > 1:
            raise ToughenError(f"A method has one {kind}, but {spec} names {' and '.join(chosen[kind])}; keep one.")
        chosen[kind] = chosen[kind] or [default.name]
    return [name for group in chosen.values() for name in group]
