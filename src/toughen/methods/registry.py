"""Parts by name: the built-in ones, and those that a user brings."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from toughen.attacks import AttackFunction, load_definition
from toughen.methods.addons.afd import Afd
from toughen.methods.addons.awp import Awp
from toughen.methods.addons.ccg import Ccg
from toughen.methods.addons.dial import Dial
from toughen.methods.addons.faat import Faat
from toughen.methods.adversaries.atta import Atta
from toughen.methods.adversaries.cat import Cat
from toughen.methods.adversaries.dat import Dat
from toughen.methods.adversaries.fast import Fast
from toughen.methods.adversaries.fat import Fat
from toughen.methods.adversaries.free import Free
from toughen.methods.adversaries.natural import Natural
from toughen.methods.adversaries.nfgsm import Nfgsm
from toughen.methods.adversaries.nuat import Nuat
from toughen.methods.adversaries.own_function import FunctionAdversary
from toughen.methods.adversaries.pgd import Pgd
from toughen.methods.adversaries.pgi import Pgi
from toughen.methods.base import Addon, Adversary, Objective, Part
from toughen.methods.objectives.alp import Alp
from toughen.methods.objectives.ce import CrossEntropy
from toughen.methods.objectives.ikl import Ikl
from toughen.methods.objectives.lbgat import Lbgat
from toughen.methods.objectives.mart import Mart
from toughen.methods.objectives.trades import Trades
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import names_a_file

type PartRegistry = Mapping[str, type[Part[Any]]]
type PartSpec = str | type[Part[Any]] | AttackFunction
type MethodSpec = PartSpec | Sequence[PartSpec]

_ADVERSARIES = (Natural, Pgd, Fat, Atta, Free, Fast, Nfgsm, Nuat, Pgi, Cat, Dat)
_OBJECTIVES = (CrossEntropy, Trades, Mart, Alp, Ikl, Lbgat)
_ADDONS = (Faat, Ccg, Awp, Dial, Afd)

PARTS: PartRegistry = {part.name: part for part in (*_ADVERSARIES, *_OBJECTIVES, *_ADDONS)}
KINDS: PartRegistry = {"adversary": Adversary, "objective": Objective, "add-on": Addon}
_DEFAULT_PARTS = {"adversary": Pgd.name, "objective": CrossEntropy.name}  # the kinds of which a method has one


def with_own_parts(spec: MethodSpec, taken: Sequence[str] = ()) -> tuple[str, PartRegistry]:
    """Return `spec` in names alone, and a registry that also holds the user's own parts.

    It runs the files that `spec` names, so never call it on what a run or a recipe stores.

    Args:
        spec: Names joined by "+", a part's class, an attack function, or a list of those. A name may be
            `file.py:name`.
        taken: Names that no part may have.
    """
    names = []
    registry = dict(PARTS)
    for item in _split_spec(spec):
        if isinstance(item, str) and not names_a_file(item):
            names.append(item)
            continue
        part = _load_own_part(item, [*PARTS, *taken])
        is_well_formed = part.name.isidentifier() and part.name == part.name.lower()
        is_in_use = part.name in taken or registry.get(part.name, part) is not part
        if not is_well_formed or is_in_use:
            raise ToughenError(f"A part cannot be called {part.name!r}; give it an unused `name` in lower case.")
        registry[part.name] = part
        names.append(part.name)
    return "+".join(names), registry


def _split_spec(spec: MethodSpec) -> list[object]:
    """Return one name, class or function for each part in `spec`."""
    entries = spec if isinstance(spec, list | tuple) else [spec]
    items: list[object] = []
    for entry in entries:
        if isinstance(entry, str):
            items.extend(entry.split("+"))
        else:
            items.append(entry)
    return items


def _load_own_part(item: object, taken: Sequence[str]) -> type[Part[Any]]:
    """Return the class that `item` is or names, checked to be a complete part. A function becomes an adversary."""
    part = load_definition(item.strip()) if isinstance(item, str) else item
    if callable(part) and not isinstance(part, type):
        return FunctionAdversary.of(part, taken)
    if not (isinstance(part, type) and issubclass(part, Adversary | Objective | Addon)):
        raise ToughenError(
            f"{item} is not a part; pass a subclass of Adversary, Objective or Addon, or an attack function."
        )
    if inspect.isabstract(part):
        missing = min(vars(part)["__abstractmethods__"])
        raise ToughenError(f"The part {part.name} is incomplete; give it the method {missing}.")
    return part


def part_names(spec: str, registry: PartRegistry = PARTS) -> list[str]:
    """Return the names of a method's adversary, objective and add-ons, in that order, with defaults filled in.

    Args:
        spec: Names of parts, joined by "+" in any order.
        registry: The parts that may be named.
    """
    names = [name.strip().lower() for name in spec.split("+")]
    for name in names:
        if names_a_file(name):
            raise ToughenError(f"A recipe never makes toughen run code; to run it, add --method {spec}.")
        if name not in registry:
            raise unknown("method", name, registry)

    ordered = []
    for kind, base in KINDS.items():
        chosen = sorted({name for name in names if issubclass(registry[name], base)})
        if kind in _DEFAULT_PARTS:
            if len(chosen) > 1:
                raise ToughenError(f"A method has one {kind}, but {spec} names {' and '.join(chosen)}; keep one.")
            chosen = chosen or [_DEFAULT_PARTS[kind]]
        ordered.extend(chosen)
    return ordered
