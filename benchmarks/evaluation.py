"""`cascade` and `autoattack` beside the reference AutoAttack, in each norm, on published models.

    python benchmarks/evaluation.py [CASE ...] [--rounds 3] [--device cuda]

A case is MODEL,NORM,RADIUS,IMAGES. MODEL is trades, resnet2b, resnet20, or a run's folder. Each side's
whole call is timed, on the test images from number 5,000: the cascade was tuned on earlier ones.
"""

import argparse
import json
import logging
from pathlib import Path

import harness
import networks
import torch
from networks import FOREIGN

import toughen
from toughen.evaluation import Subject

FIRST = 5000
CASES = [
    "resnet2b,linf,2/255,500",
    "resnet2b,l2,0.25,400",
    "resnet2b,l1,2,400",
    "resnet20,linf,0.5/255,60",
    "trades,linf,0.3,150",
]


def open_case(name, count):
    if name in FOREIGN:
        model, file, data, normalization = FOREIGN[name]
        images = harness.read_split(harness.data_folder() / data, "test", FIRST + count)[FIRST:]
        weights = harness.data_folder() / "checkpoints" / file
        return Subject.named(model()).module(images.shape, weights, **normalization).eval(), images
    folder, _, own = name.partition("=")  # RUN=CLASS for a run of a module in networks.py
    subject = Subject.named(folder, getattr(networks, own)() if own else None)
    return subject.model, subject.test_images(None, FIRST + count)[FIRST:]


def reference(threat, device):
    from pyautoattack import AutoAttack

    logging.disable(logging.WARNING)
    settings = {"norm": threat.norm.capitalize(), "eps": threat.eps, "seed": 0, "device": device}
    return lambda model, x, y: AutoAttack(model, **settings).run_standard_evaluation(x, y, batch_size=250)[0]


def child(case, side, device):
    name, norm, eps, count = case.split(",")
    (model, images), threat = open_case(name, int(count)), toughen.Threat(norm, eps)
    model, x, y = model.to(device), images.pixels().to(device), images.labels.to(device)

    def ours():
        result = toughen.evaluate(model, (x, y), attacks=side, threat=threat, progress=False)
        return {"clean": int(result.clean.sum()), "standing": result.robust.tolist()}

    def theirs():
        adversarial = attack(model, x, y)
        with torch.no_grad():
            clean, attacked = (model(images).argmax(1) == y for images in (x, adversarial))
        return {"clean": int(clean.sum()), "standing": (clean & attacked).tolist()}

    _ = toughen.evaluate  # neither side pays for importing its library
    attack = reference(threat, device) if side == "pyautoattack" else None
    harness.report(theirs if attack else ours, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(**json.loads(args.child))
    sides = ["pyautoattack", "autoattack", "cascade"]
    print(harness.describe_machine(args.device))
    print("\n| Case | Side | Clean | Standing | Only here | Seconds | Speed |\n" + "| --- " * 7 + "|")
    for case in args.cases:
        jobs = {side: {"case": case, "side": side, "device": args.device} for side in sides}
        results = harness.alternate(__file__, jobs, args.rounds)
        first = results[sides[0]]
        for side, it in results.items():
            only_here = sum(mine > other for mine, other in zip(it["standing"], first["standing"], strict=True))
            name, rest = case.split(",", 1)
            print(
                f"| {Path(name).name},{rest} | {side} | {it['clean']} | {sum(it['standing'])} | {only_here} "
                f"| {it['seconds']:.1f} | {first['seconds'] / it['seconds']:.1f}x |",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
