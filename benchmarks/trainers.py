"""`toughen.train` beside ART's PGD, TRADES and TRADES-AWP trainers, each with ten attack steps.

python benchmarks/trainers.py [METHOD ...] [--images 256] [--rounds 3] [--device cuda]
"""

import argparse
import copy
import json

import harness
import networks
import torch
from peers import EPS, LR
from rows import our_training
from torch.nn.functional import cross_entropy

import toughen

BATCH = 128
METHODS = ["pgd", "trades", "trades+awp"]


def art_call(method, model, device):
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences import trainer
    from art.estimators.classification import PyTorchClassifier

    def wrap(module):
        optimizer = torch.optim.SGD(module.parameters(), LR, momentum=0.9, weight_decay=5e-4)
        kind = "cpu" if device == "cpu" else "gpu"
        return PyTorchClassifier(
            module, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, optimizer, clip_values=(0, 1), device_type=kind
        )

    def fit(x, y):
        classifier, steps = wrap(model), {"eps": EPS, "eps_step": EPS / 4, "max_iter": 10, "num_random_init": 1}
        attack = ProjectedGradientDescent(classifier, batch_size=BATCH, verbose=False, **steps)
        if method == "pgd":
            chosen = trainer.AdversarialTrainerMadryPGD(classifier, 1, BATCH, **steps)
        elif method == "trades":
            chosen = trainer.AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)
        else:
            proxy = wrap(copy.deepcopy(model))
            chosen = trainer.AdversarialTrainerAWPPyTorch(classifier, proxy, attack, "TRADES", 0.005, 6.0, warmup=0)
        chosen.fit(x.numpy(), y.numpy(), batch_size=BATCH, nb_epochs=1)
        return model

    return fit


def child(method, side, images, device):
    data = harness.read_split(harness.data_folder() / "cifar10", "train", images)
    x, y = data.pixels(), data.labels
    torch.manual_seed(0)
    model, _ = networks.preactresnet18(), toughen.train  # neither side pays for importing its library
    fit = (
        art_call(method, model, device)
        if side == "ART"
        else lambda x, y: our_training(model, x, y, device, method).model
    )

    def work():
        trained = fit(x, y).train()
        with torch.no_grad():
            return {"loss": float(cross_entropy(trained(x[:BATCH].to(device)).cpu(), y[:BATCH]))}

    harness.report(work, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(**json.loads(args.child))
    print(harness.describe_machine(args.device))
    print("\n| Method | ART, seconds | toughen, seconds | Speed | Clean loss afterwards |\n" + "| --- " * 5 + "|")
    for method in args.methods:
        shared = {"method": method, "images": args.images, "device": args.device}
        jobs = {side: shared | {"side": side} for side in ("ART", "toughen")}
        art, ours = harness.alternate(__file__, jobs, args.rounds).values()
        print(
            f"| `{method}` | {art['seconds']:.1f} | {ours['seconds']:.1f} "
            f"| {art['seconds'] / ours['seconds']:.1f}x | {art['loss']:.2f} and {ours['loss']:.2f} |",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
