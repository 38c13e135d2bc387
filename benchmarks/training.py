"""PGD-10 training through `toughen.train`, beside a plain loop over torchattacks.

    python benchmarks/training.py [--networks wrn-34-10 preactresnet18] [--rounds 3] [--avx2] [--device cuda]

Each side's whole call is timed: set-up, the engine's self-check, attack and update.
"""

import argparse
import json

import harness
import networks
import torch
from torch.nn.functional import cross_entropy

import toughen
from toughen.data import open_split

EPS, BATCH, LR = 8 / 255, 128, 0.01
OWN_MODULES = {"wrn-34-10": networks.wrn_34_10, "preactresnet18": networks.preactresnet18}
CPU_IMAGES = {"wrn-34-10": 256, "preactresnet18": 512}


def peer_loop(model, x, y, device, autocast):
    import torchattacks

    model, x, y = model.to(device), x.to(device), y.to(device)
    attack = torchattacks.PGD(model, eps=EPS, alpha=EPS / 4, steps=10)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9, weight_decay=5e-4)
    losses = []
    for index in torch.randperm(len(x)).split(BATCH):
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
            adversarial = attack(x[index], y[index])
            loss = cross_entropy(model.train()(adversarial), y[index])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {"loss": float(torch.stack(losses).mean())}


def our_call(model, x, y, device, method="pgd", more=None):
    constant_rate = {"schedule.name": "step", "schedule.drops": [], "schedule.warmup": 0, "augment.crop": 0}
    return toughen.train(
        model, (x, y), method=method, threat=toughen.Threat("linf", EPS), epochs=1, batch_size=BATCH, lr=LR,
        validation=0, device=device, settings=constant_rate | (more or {}), progress=False,
    )  # fmt: skip


def child(network, side, images, device):
    data = open_split(harness.data_folder() / "cifar10", "train", images)
    x, y = data.pixels(), data.labels
    torch.manual_seed(0)
    model = network if side == "named" else OWN_MODULES[network]()
    if side in ("peer", "autocast"):
        import torchattacks  # noqa: F401 (neither side pays for importing its library)

        harness.report(lambda: peer_loop(model, x, y, device, side == "autocast"), device)
    else:
        _ = toughen.train
        harness.report(lambda: {"loss": our_call(model, x, y, device).history[0]["loss"]}, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(OWN_MODULES), choices=OWN_MODULES)
    parser.add_argument("--images", type=int)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--avx2", action="store_true", help="imitate a processor without bfloat16")
    parser.add_argument("--autocast", action="store_true", help="also run the peer under bfloat16 autocast")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(**json.loads(args.child))
    sides = {"peer": "torchattacks loop", "own": "toughen, user's module", "named": "toughen, by name"}
    sides |= {"autocast": "torchattacks loop, autocast"} if args.autocast else {}
    print(harness.describe_machine(args.device, args.avx2))
    print("\n| Network | Images | Side | Seconds | Speed | Peak GiB | Memory | Loss |\n" + "| --- " * 8 + "|")
    for network in args.networks:
        images = args.images or (CPU_IMAGES[network] if args.device == "cpu" else 50_000)
        jobs = {side: {"network": network, "side": side, "images": images, "device": args.device} for side in sides}
        results = harness.alternate(__file__, jobs, args.rounds, harness.AVX2 if args.avx2 else None)
        peer = results["peer"]
        for side, it in results.items():
            print(
                f"| {network} | {images} | {sides[side]} | {it['seconds']:.1f} "
                f"| {peer['seconds'] / it['seconds']:.2f}x "
                f"| {it['gib']:.2f} | {it['gib'] / peer['gib']:.2f}x | {it['loss']:.3f} |",
                flush=True,
            )
        assert abs(results["own"]["loss"] / peer["loss"] - 1) < 0.05, "the two sides did not do the same work"
    return None


if __name__ == "__main__":
    main()
