"""`toughen.Attacker` beside torchattacks, between the optimiser's steps of a user's own loop.

    python benchmarks/attacker.py [PATTERN] [--device cuda] [--warm-up 50] [--calls 20]

Both attack the same model on each batch, in turn. The peer has channels-last, and autocast where the device has
bfloat16. The figures are medians of the calls after the warm-up.
"""

import argparse
import re
import time
from statistics import mean, median

import harness
import networks
import rows
import torch
import torchattacks
import torchvision
from peers import EPS
from torch.nn.functional import cross_entropy

import toughen
from toughen.engine import has_bfloat16

NETWORKS = {
    "torchvision resnet18": (lambda: torchvision.models.resnet18(num_classes=10), 32),
    "preactresnet18": (networks.preactresnet18, 32),
    "wrn-10-1": (networks.wrn_10_1, 64),
}


def timed(attack, x, y):
    started = time.perf_counter()
    adversarial = attack(x, y)
    adversarial[0, 0, 0, 0].item()  # waits for a GPU
    return adversarial, time.perf_counter() - started


def compare(make, batch_size, steps, args):
    """Return each side's seconds for a call, and the mean loss that it reaches."""
    torch.manual_seed(0)
    device = torch.device(args.device)
    model = make().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))
    ours = toughen.Attacker(model, f"pgd-{steps}", threat=toughen.Threat("linf", EPS))
    peer = torchattacks.PGD(model, EPS, EPS if steps == 1 else EPS / 4, steps)
    images, labels = (tensor.to(device) for tensor in rows.pictures(16 * batch_size))
    seconds = {ours: [], peer: []}
    losses = {ours: [], peer: []}
    for call in range(args.warm_up + args.calls):
        chosen = torch.randint(len(images), (batch_size,))
        x = images[chosen].contiguous(memory_format=torch.channels_last)
        y = labels[chosen]
        is_timed = call >= args.warm_up
        for attack in (peer, ours) if is_timed or call >= args.warm_up - 2 else (ours,):
            with autocast:
                adversarial, took = timed(attack, x, y)
            if is_timed:
                seconds[attack].append(took)
                with torch.no_grad():
                    losses[attack].append(float(cross_entropy(model.eval()(adversarial), y)))
        optimizer.zero_grad()
        cross_entropy(model.train()(adversarial), y).backward()
        optimizer.step()
        float(next(model.parameters()).detach().flatten()[0])  # the update must not count as the next attack
    return [(median(seconds[attack]), mean(losses[attack])) for attack in (ours, peer)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--warm-up", type=int, default=50)
    parser.add_argument("--calls", type=int, default=20)
    args = parser.parse_args()
    print(harness.describe_machine(args.device), end="\n\n")
    print("| Network, batch | Steps | Attacker, ms | torchattacks, ms | Speed | Losses |\n" + "| --- " * 6 + "|")
    for name, (make, batch_size) in NETWORKS.items():
        for steps in (1, 10):
            if re.search(args.pattern, f"{name} {steps}"):
                (ours, our_loss), (theirs, their_loss) = compare(make, batch_size, steps, args)
                figures = f"{1000 * ours:.1f} | {1000 * theirs:.1f} | {theirs / ours:.2f}x"
                print(
                    f"| {name}, {batch_size} | {steps} | {figures} | {our_loss:.3f}, {their_loss:.3f} |", flush=True
                )


if __name__ == "__main__":
    main()
