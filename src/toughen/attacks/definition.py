"""An attack as the registry defines it, and as a user has configured it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from pydantic import create_model

from toughen.attacks.attack_state import AttackState
from toughen.attacks.loss_option import AttackLoss
from toughen.attacks.own_code import OwnFunction
from toughen.threats import AttackRules, Grid, Threat
from toughen.utils.errors import ToughenError
from toughen.utils.settings import Settings

_PASSES_OF_OWN_ATTACKS = 100  # a guess


@dataclass(frozen=True)
class AttackDefinition:
    """One entry of the registry.

    Attributes:
        run: The attack. It takes an `AttackState`, and hands its candidates to that state's `judge`.
            Its keyword-only arguments are the options that a user can set, checked against their annotations.
            If it has an argument `loss`, a user can choose that too.
        summary: One line for the list of attacks.
        needs: The rules that the attack asks of a norm.
        only_norm: The name of the one norm for which the attack is defined, if there is only one.
        everyday: What runs in place of `run`, with the same options, under each `ThreatKind` that is no norm.
        takes_target: Whether a user can aim the attack at a class. Those in `everyday` can all be aimed.
        is_thorough: Whether the attack alone is strong enough to support a claim of robustness.
        passes: About how many passes, forward and backward, an image takes that does not break. That is for one
            step, if the attack has steps. Only the time left is estimated from it.
    """

    run: Callable[..., None]
    summary: str
    _: KW_ONLY
    needs: tuple[type[AttackRules], ...] = ()
    only_norm: str | None = None
    everyday: Mapping[type, Callable[..., None]] = field(default_factory=dict)
    takes_target: bool = True
    is_thorough: bool = False
    passes: int = 2

    def function_for(self, threat: Threat) -> Callable[..., None] | None:
        """Return what runs under this threat, or None if the attack cannot search it."""
        if threat.is_norm:
            return self.run
        return next((run for kind, run in self.everyday.items() if isinstance(threat.kind, kind)), None)

    @cached_property
    def options(self) -> type[Settings]:
        """The settings class that has one field for each keyword-only argument of `run`."""
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.run, eval_str=True).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and name != "loss":
                annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[name] = (annotation, default)
        return create_model("AttackOptions", __base__=Settings, **fields)

    @property
    def has_steps(self) -> bool:
        """Whether the attack can be written as NAME-STEPS."""
        return "steps" in self.options.model_fields

    @property
    def takes_loss(self) -> bool:
        """Whether a user can choose the loss that the attack maximises."""
        return "loss" in inspect.signature(self.run).parameters


@dataclass(frozen=True)
class Attack:
    """An attack with its options set. Calling it on an `AttackState` runs it.

    Attributes:
        name: The attack as the user wrote it, such as "pgd-20:restarts=3".
        definition: Its entry in the registry.
        options: The values of its keyword-only arguments.
        target: A class number, "random" or "least-likely", or None if the attack is untargeted.
        ila: The layer at which ILA refines the attack's images, "auto", or None for no refinement.
        loss: What it maximises, or None for its usual loss.
        eot: The passes that its search averages, or None to leave that to the model's diagnosis.
        own: The user's function, if the attack is one.
    """

    name: str
    definition: AttackDefinition
    options: Settings
    target: str | None = None
    ila: str | None = None
    loss: AttackLoss | None = None
    eot: int | None = None
    own: OwnFunction | None = None

    @property
    def is_thorough(self) -> bool:
        """Whether this attack alone is strong enough to support a claim of robustness."""
        return self.definition.is_thorough

    @property
    def own_version(self) -> str:
        """The version of the user's code in the attack, or "" if it has none."""
        code = self.own or self.loss
        return "" if code is None else code.version

    def expected_passes(self, threat: Threat) -> int:
        """Return about how many passes through the model an image takes that does not break."""
        if self.own is not None:
            return _PASSES_OF_OWN_ATTACKS
        if isinstance(threat.kind, Grid):
            return len(threat.kind.settings(threat.eps))
        repeats = (getattr(self.options, name, None) or 1 for name in ("steps", "restarts", "rounds"))
        return self.definition.passes * math.prod(repeats)

    def require_fit(self, threat: Threat, targeted: bool = False) -> None:
        """Raise a `ToughenError` if the attack cannot run as asked.

        Args:
            threat: The threat in which it is to run.
            targeted: Whether the caller supplies target classes.
        """
        if self.definition.function_for(threat) is None:
            raise ToughenError(f"{self.name} cannot search the threat {threat}; use the attack cascade.")
        if self.ila is not None:
            threat.require_norm("ILA", "drop the option ila")
        only_norm = self.definition.only_norm
        if only_norm is not None and threat.norm != only_norm:
            raise ToughenError(
                f"{self.name} is defined for {only_norm} only, but the threat is {threat}; "
                "change the norm or the attack."
            )
        if threat.is_norm:
            for kind in self.definition.needs:
                threat.rules(kind)  # refuses now, rather than after the attack's earlier stages have run
        takes_target = self.definition.takes_target or not (threat.is_norm or self.own)
        if (targeted or self.target) and not takes_target:
            raise ToughenError(f"{self.name} chooses its own targets; aim pgd-N, apgd-ce or square instead.")
        if (targeted or self.target) and self.loss is not None and self.loss.against_clean:
            raise ToughenError(f"The loss {self.loss.name} knows no classes, so it takes no target; use another.")

    def __call__(self, state: AttackState) -> None:
        run = self.definition.function_for(state.threat)
        assert run is not None, "`require_fit` has refused it"
        state.stage = self.name
        options = dict(self.options)
        if self.loss is not None:
            options["loss"] = self.loss
        engine = state.engine
        if self.eot is not None:
            state.engine = engine.using(draws=self.eot)
        with engine.pinned():
            run(state, **options)
        state.engine = engine
