"""The attacks by name. To add one, write its function in a file of its own and list it here."""

from functools import partial

from toughen.attacks.apgd import apgd_ce, apgd_targeted
from toughen.attacks.autoattack import autoattack
from toughen.attacks.carlini import carlini_l2, carlini_linf
from toughen.attacks.cascade import cascade
from toughen.attacks.definition import AttackDefinition
from toughen.attacks.fab import fab_targeted
from toughen.attacks.grid_search import grid_search
from toughen.attacks.loss_option import MARGIN
from toughen.attacks.patch import patch_cascade, patch_pgd, patch_square
from toughen.attacks.pgd import fgsm, pgd
from toughen.attacks.square import square
from toughen.attacks.transfer import momentum_attack
from toughen.threats import ApgdRules, CascadeRules, FabRules, Grid, Patch, SquareRules

ATTACKS = {
    "cascade": AttackDefinition(
        cascade,
        "the default: as strong as AutoAttack, in a fraction of its time",
        needs=(CascadeRules, ApgdRules, SquareRules),
        everyday={Patch: patch_cascade, Grid: grid_search},
        takes_target=False,
        is_thorough=True,
        passes=500,
    ),
    "autoattack": AttackDefinition(
        autoattack,
        "the standard apgd-ce, apgd-t, fab-t and square",
        needs=(ApgdRules, FabRules, SquareRules),
        takes_target=False,
        is_thorough=True,
        passes=10_000,
    ),
    "fgsm": AttackDefinition(fgsm, "one gradient step of the whole radius"),
    "pgd": AttackDefinition(pgd, "projected gradient ascent on the cross-entropy", everyday={Patch: patch_pgd}),
    "cw": AttackDefinition(
        partial(pgd, loss=MARGIN),
        "the same on Carlini and Wagner's margin",
        everyday={Patch: partial(patch_pgd, loss=MARGIN)},
    ),
    "cw-inf": AttackDefinition(
        partial(pgd, loss=MARGIN, steps=100), "cw-100 under l-inf, as the FAAT paper names it", only_norm="linf"
    ),
    "cw-l2": AttackDefinition(carlini_l2, "Carlini and Wagner's least l2 perturbation", only_norm="l2"),
    "cw-min-inf": AttackDefinition(carlini_linf, "Carlini and Wagner's least l-inf perturbation", only_norm="linf"),
    "apgd-ce": AttackDefinition(apgd_ce, "Auto-PGD on the cross-entropy", needs=(ApgdRules,)),
    "apgd-t": AttackDefinition(
        apgd_targeted, "Auto-PGD towards each likely wrong class", needs=(ApgdRules,), takes_target=False, passes=18
    ),
    "fab-t": AttackDefinition(
        fab_targeted, "FAB towards each likely wrong class", needs=(FabRules,), takes_target=False, passes=27
    ),
    "square": AttackDefinition(
        square,
        "random search on the scores, without gradients",
        needs=(SquareRules,),
        everyday={Patch: patch_square},
        passes=1,
    ),
    "mi": AttackDefinition(momentum_attack, "for transfer: with momentum"),
    "di": AttackDefinition(
        partial(momentum_attack, momentum=0.0, diversity=0.5), "for transfer: with diverse inputs"
    ),
    "vmi": AttackDefinition(
        partial(momentum_attack, neighbours=20), "for transfer: with momentum and variance tuning", passes=42
    ),
}
