"""Launches and host waits of each method and attack in each norm, counted on the simulated GPU of the tests.

    python benchmarks/launches.py [methods] [attacks] [--lines N]

A launch is one operation of torch, or one replay of a CUDA graph. The counts need no GPU, and do not depend on the
size of the images. `--lines` also names the lines of toughen that launch and wait the most.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from helpers import THREATS, blobs, quick_train
from simulated_gpu import Gpu, simulate

import toughen
from toughen.attacks import ATTACKS
from toughen.methods import PARTS
from toughen.training.trainer import Trainer

MODEL = "compact-0-8"
STEADY_UPDATE = 6  # the earlier ones record graphs
FEW_STEPS = 16
ONE_RUN = {"restarts": 1, "targets": 1, "rounds": 1}


class Counts(NamedTuple):
    """Launches and waits, each by the line of toughen that causes them."""

    launches: Counter
    waits: Counter

    @classmethod
    def of(cls, gpu):
        return cls(gpu.launches.copy(), gpu.waits.copy())

    def since(self, earlier):
        return Counts(self.launches - earlier.launches, self.waits - earlier.waits)

    def describe(self, steps, lines):
        """Return "launches / waits" for one of `steps` steps, and the lines with the most of each."""
        text = " / ".join(f"{counter.total() / steps:,.1f}".removesuffix(".0") for counter in self)
        for counter in self if lines else ():
            text += "; " + ", ".join(f"{line} {count / steps:g}" for line, count in counter.most_common(lines))
        return text


class EnoughUpdates(Exception):
    pass


def count_update(settings, threat):
    """Return the counts of one weight update, once training has settled."""
    after_each = []
    update = Trainer.update

    def counted(trainer, batch):
        before = Counts.of(gpu)
        update(trainer, batch)
        after_each.append(Counts.of(gpu).since(before))
        if len(after_each) == STEADY_UPDATE:
            raise EnoughUpdates

    with simulate(Gpu()) as gpu, mock.patch.object(Trainer, "update", counted):
        try:
            quick_train(MODEL, threat=threat, epochs=4, device="cuda", **{"optimizer": "sgd"} | settings)
        except EnoughUpdates:
            return after_each[-1]
    raise RuntimeError(f"{settings} ends before update {STEADY_UPDATE}")


def count_attack(model, spec, threat):
    with simulate(Gpu()) as gpu:
        toughen.evaluate(model, blobs(16), attacks=spec, threat=threat, device="cuda", progress=False)
    return Counts.of(gpu)


def count_steps(model, name, threat):
    """Return what `FEW_STEPS` more steps add to one run of an attack."""
    fields = ATTACKS[name].options.model_fields
    options = "".join(f":{key}={value}" for key, value in ONE_RUN.items() if key in fields)
    short, long = (count_attack(model, f"{name}-{steps}{options}", threat) for steps in (FEW_STEPS, 2 * FEW_STEPS))
    return long.since(short)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(title):
    print_row(title, *(threat.norm for threat in THREATS))
    print_row(*["---"] * (1 + len(THREATS)))


def methods(lines):
    rows = {name: {"method": name} for name in PARTS if name != "ce"}
    rows |= {f"pgd, {name}": {"method": "pgd", "optimizer": name} for name in ("adamw", "muon")}
    print_heading("Launches / waits in one update")
    for name, settings in rows.items():
        print_row(name, *(count_update(settings, threat).describe(1, lines) for threat in THREATS))


def attacks(lines):
    """Attacks without steps are counted whole. AutoAttack is left out, as each of its four stages has a row."""
    model = quick_train(MODEL, method="natural", epochs=4).model
    print_heading("Launches / waits in one step")
    for name, definition in ATTACKS.items():
        if name == "autoattack":
            continue
        cells = []
        for threat in THREATS:
            if definition.only_norm not in (None, threat.norm):
                cells.append("")
            elif definition.has_steps:
                cells.append(count_steps(model, name, threat).describe(FEW_STEPS, lines))
            else:
                cells.append(count_attack(model, name, threat).describe(1, lines))
        print_row(name if definition.has_steps else f"{name}, the whole evaluation", *cells)


def main():
    tables = {"methods": methods, "attacks": attacks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=tables, default=list(tables))
    parser.add_argument("--lines", type=int, default=0, metavar="N")
    args = parser.parse_args()
    for name in args.tables:
        tables[name](args.lines)
        print()


if __name__ == "__main__":
    main()
