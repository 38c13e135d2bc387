"""`cascade` or `autoattack` beside the reference AutoAttack, on published models and ones trained here.

    python benchmarks/evaluation.py [CASE ...] --cache FOLDER [--attack autoattack] [--seeds 3] [--device cuda]

A case is MODEL,NORM,RADIUS,IMAGES. MODEL is trades, resnet2b, resnet20, or DATA/NETWORK/METHOD/SEED, which is
trained against the case's threat; NETWORK is twoconv or a function of networks.py, such as wrn_10_1.
Each side's whole call is timed, on the test images from number 5,000.
The trained models and the reference's verdicts are kept in the cache, since they take nearly all of the time.
"""

import argparse
import json
import logging
import time
from pathlib import Path
from statistics import mean

import harness
import networks
import torch

import toughen
from toughen.models import load_model

FIRST_IMAGE = 5000
TRAINING = {
    "mnist": {"epochs": 3},
    "cifar10": {"epochs": 2, "limit": 20000, "settings": {"optimizer.name": "muon"}},
}
CASES = [
    "trades,linf,0.3,30",
    "mnist/twoconv/fast/1,linf,0.3,150",
    "mnist/twoconv/atta/1,linf,0.3,150",
    "mnist/twoconv/nfgsm/1,linf,0.3,150",
    "mnist/twoconv/natural/1,linf,0.1,40",
    "mnist/twoconv/fast/2,linf,0.3,150",
    "cifar10/wrn_10_1/nfgsm/1,linf,8/255,40",
    "resnet2b,linf,2/255,150",
    "resnet2b,linf,8/255,150",
    "cifar10/twoconv/nfgsm/1,linf,8/255,150",
    "cifar10/twoconv/natural/1,linf,2/255,100",
    "cifar10/twoconv/natural/2,l2,0.25,60",
    "cifar10/twoconv/fast/2,l1,6,100",
    "cifar10/twoconv/fast/3,linf,8/255,100",
]


class Case:
    """A model, a threat and some test images."""

    def __init__(self, name, cache, device):
        self.name = name
        self.model_name, norm, eps, count = name.split(",")
        self.threat = toughen.Threat(norm, eps)
        self.count = int(count)
        self.cache = cache
        self.device = device
        self.model, self.data, images = self._open()
        self.model.to(device).eval()
        self.x = images.pixels().to(device)
        self.y = images.labels.to(device)

    def ours(self, attack, seed):
        """Return the positions of the images that our `attack` leaves, and its seconds."""
        started = self._clock()
        data = (self.x, self.y)
        result = toughen.evaluate(self.model, data, attacks=attack, threat=self.threat, seed=seed, progress=False)
        return set(result.robust.nonzero()[:, 0].tolist()), self._clock() - started

    def reference(self, seed):
        """Return the positions of the images that the reference leaves, and its seconds."""
        file = self._cache_file(f"{self.name},{self.device},{seed}.json")
        if not file.exists():
            file.write_text(json.dumps(self._run_reference(seed)))
        known = json.loads(file.read_text())
        return set(known["left"]), known["seconds"]

    def _run_reference(self, seed):
        from pyautoattack import AutoAttack

        norm = self.threat.norm.capitalize()
        attack = AutoAttack(self.model, norm=norm, eps=self.threat.eps, seed=seed, device=self.device)
        started = self._clock()
        adversarial, _ = attack.run_standard_evaluation(self.x, self.y, batch_size=250)
        seconds = self._clock() - started
        with torch.no_grad():
            is_left = (self.model(self.x).argmax(1) == self.y) & (self.model(adversarial).argmax(1) == self.y)
        return {"left": is_left.nonzero()[:, 0].tolist(), "seconds": seconds}

    def _open(self):
        """Return the model, the name of its data set and the test images."""
        if self.model_name in networks.FOREIGN:
            network, file, data, normalization = networks.FOREIGN[self.model_name]
            images = self._test_images(harness.data_folder() / data)
            weights = harness.data_folder() / "checkpoints" / file
            return load_model(network(), weights=weights, **normalization).module(images.shape), data, images
        data, network, method, seed = self.model_name.split("/")
        images = self._test_images(harness.data_folder() / data)
        return self._trained(data, network, method, int(seed), images.shape), data, images

    def _test_images(self, data):
        return harness.read_split(data, "test", FIRST_IMAGE + self.count)[FIRST_IMAGE:]

    def _trained(self, data, network, method, seed, shape):
        file = self._cache_file(f"{self.model_name},{self.threat.norm},{self.threat.eps:.4f}.pt")
        if not file.exists():
            torch.manual_seed(seed)
            run = toughen.train(
                networks.TwoConv(shape[0], shape[1]) if network == "twoconv" else getattr(networks, network)(),
                harness.data_folder() / data,
                method=method,
                threat=self.threat,
                validation=0,
                seed=seed,
                device=self.device,
                progress=False,
                **TRAINING[data],
            )
            torch.save(run.model, file)
        return torch.load(file, weights_only=False)

    def _cache_file(self, name):
        return self.cache / name.replace("/", "-")

    def _clock(self):
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize(self.device)
        return time.perf_counter()


def compare(case, attack, seeds, reference_seeds):
    """Print the case's row, and return the mean seconds of the reference and of `attack`."""
    their_images, their_seconds = zip(*(case.reference(seed) for seed in range(reference_seeds)), strict=True)
    our_images, our_seconds = zip(*(case.ours(attack, seed) for seed in range(seeds)), strict=True)
    always_broken = set(range(case.count)).difference(*their_images)
    missed = [images & always_broken for images in our_images]
    counts = [", ".join(str(len(images)) for images in column) for column in (their_images, our_images, missed)]
    theirs = mean(their_seconds)
    ours = mean(our_seconds)
    print(f"| {case.name} | {' | '.join(counts)} | {theirs:.0f} | {ours:.1f} | {theirs / ours:.1f}x |", flush=True)
    return theirs, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--attack", default="cascade")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--reference-seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)

    print(harness.describe_machine(args.device))
    print("\n| Case | Reference | Ours | Missed | Reference, seconds | Ours, seconds | Speed |")
    print("| --- " * 7 + "|")
    cifar_seconds = []
    for name in args.cases:
        case = Case(name, args.cache, args.device)
        seconds = compare(case, args.attack, args.seeds, args.reference_seeds)
        if case.data == "cifar10":
            cifar_seconds.append(seconds)
    if cifar_seconds:
        theirs, ours = map(sum, zip(*cifar_seconds, strict=True))
        print(f"\nSummed over CIFAR-10: {theirs:.0f} s against {ours:.1f} s, or {theirs / ours:.1f}x.")


if __name__ == "__main__":
    main()
