"""The other tools, as their users run them. Nothing here imports toughen.

As a script, it is the program that a user would write in place of our command line:
python benchmarks/peers.py train|evaluate DATA.npz [WEIGHTS]
"""

import copy
import logging
import sys
import time
from typing import NamedTuple

import harness
import networks
import numpy as np
import torch
from torch.nn.functional import cross_entropy

EPS, LR = 8 / 255, 0.002


class Passes(NamedTuple):
    """The model's passes in one update. The loop makes these and none of a part's own sums, which flatters it."""

    steps: int = 10
    clean: str = ""  # "forward" or "learn"
    divergence: bool = False
    views: int = 1
    probes: int = 0  # AWP's gradient, or the pass of LBGAT's teacher
    replays: int = 1


def training_loop(model, x, y, batch_size, epochs, passes, autocast, on_update=None):
    """A competent user's loop: torchattacks, channels-last, and bfloat16 with `autocast`."""
    import torchattacks

    model = copy.deepcopy(model).to(x.device)
    model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    attack = (torchattacks.TPGD if passes.divergence else torchattacks.PGD)(model, EPS, EPS / 4, passes.steps)
    optimizer, means = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=5e-4), []
    for _ in range(epochs):
        started, losses = time.perf_counter(), []
        for index in (
            rows.repeat(passes.views) for rows in torch.randperm(len(x), device=x.device).split(batch_size)
        ):
            for turn in range(passes.replays * (1 + passes.probes)):
                with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
                    if turn == 0:
                        adversarial = attack(x[index], y[index]) if passes.steps else x[index]
                    loss = cross_entropy(model.train()(adversarial), y[index])
                    if passes.clean:
                        with torch.set_grad_enabled(passes.clean == "learn"):
                            clean = cross_entropy(model(x[index]), y[index])
                        loss = loss + clean
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            if on_update:
                on_update()
        means.append(float(torch.stack(losses).mean()))
    return {"check": means[0], "epoch": time.perf_counter() - started}


def _reference(stage=None):
    def attack(model, x, y):
        from pyautoattack import AutoAttack

        logging.getLogger("auto-attack").setLevel(logging.ERROR)
        ensemble = AutoAttack(model, norm="Linf", eps=EPS, seed=0, device=x.device)
        ensemble.attacks_to_run = [stage] if stage else ensemble.attacks_to_run
        return ensemble.run_standard_evaluation(x, y, batch_size=250)[0]

    return attack


def _in_batches(attack):
    return lambda model, x, y: torch.cat(
        [attack(model, *batch) for batch in zip(x.split(128), y.split(128), strict=True)]
    )


def _torchattacks(name, *settings, **named):
    import torchattacks

    return _in_batches(lambda model, x, y: getattr(torchattacks, name)(model, *settings, **named)(x, y))


def _adv_lib(name, *settings, **named):
    attack = getattr(harness.import_without("visdom", "adv_lib.attacks"), name)
    return _in_batches(lambda model, x, y: attack(model, x, y, *settings, **named))


def attacks():
    """For each of our attacks, the peers that have it."""
    quarter = {"steps": 20, "relative_step_size": 0.25}
    return {
        "fgsm": {"torchattacks": _torchattacks("FGSM", EPS)},
        "pgd-20": {
            "adv-lib": _adv_lib("pgd_linf", EPS, **quarter),
            "torchattacks": _torchattacks("PGD", EPS, EPS / 4, 20),
        },
        "cw-20": {"adv-lib": _adv_lib("pgd_linf", EPS, loss_function="dl", **quarter)},
        "cw-l2-30": {"adv-lib": _adv_lib("carlini_wagner_l2", max_iterations=30)},
        "cw-min-inf-10": {"adv-lib": _adv_lib("carlini_wagner_linf", max_iterations=10, learning_rate=0.005)},
        "mi": {"torchattacks": _torchattacks("MIFGSM", EPS, EPS / 10)},
        "di": {"torchattacks": _torchattacks("DIFGSM", EPS, EPS / 10)},
        "vmi": {"torchattacks": _torchattacks("VMIFGSM", EPS, EPS / 10, N=20)},
        **{stage: {"pyautoattack": _reference(stage)} for stage in ("apgd-ce", "apgd-t", "fab-t", "square")},
        **{name: {"pyautoattack": _reference()} for name in ("autoattack", "cascade")},
    }


def standing(attack, threat, model, x, y, autocast=False):
    """`threat` is (order, radius): a least-norm attack counts only inside it."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        adversarial = attack(model, x, y).float()
    inside = (adversarial - x).flatten(1).norm(threat[0], dim=1) <= threat[1] * 1.001
    with torch.no_grad():
        clean, attacked = (
            torch.cat([model(part) for part in images.split(250)]).argmax(1) == y for images in (x, adversarial)
        )
    return {"check": int((clean & (attacked | ~inside)).sum())}


def image_folder(folder, size):
    from torchvision import datasets, transforms

    images = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor()])
    )
    return (
        x for x, _ in torch.utils.data.DataLoader(images, 128, shuffle=True, num_workers=torch.get_num_threads())
    )


if __name__ == "__main__":
    stored, model = np.load(sys.argv[2]), networks.wrn_10_1()
    x, y = torch.from_numpy(stored["x_train"]) / 255, torch.from_numpy(stored["y_train"])
    if sys.argv[1] == "train":
        training_loop(model, x, y, 128, 1, Passes(), autocast=bool(torch.cpu.get_capabilities().get("avx512_bf16")))
    else:
        model.load_state_dict(torch.load(sys.argv[3]))
        x, y = torch.from_numpy(stored["x_test"]) / 255, torch.from_numpy(stored["y_test"])
        standing(attacks()["pgd-20"]["adv-lib"], (torch.inf, EPS), model.eval(), x, y)
