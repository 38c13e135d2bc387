"""For docs/results.md: patch and rotation beside ART, and what training against each gains.

    python benchmarks/threats.py art [--model resnet2b] [--images 100] [THREAT ...]
    python benchmarks/threats.py training [--images 200] [THREAT ...]

Seconds are processor time, so other work on the machine changes them little.
"""

import argparse
import time

import harness
import networks
import numpy as np
import torch

import toughen
from toughen.models import load_model
from toughen.threats import parse_threats

PLACEMENTS = 100  # of ART's one patch for all images; an image is lost if any of them fools the model
TRAINING = {"epochs": 2, "limit": 20000, "lr": 0.003, "batch_size": 64, "eps_warmup": 0, "validation": 0, "seed": 0}


def timed(work, *args, **options):
    started = time.process_time()
    return work(*args, **options), time.process_time() - started


def art_rotation(classifier, x, y, threat):
    """Return whether each image is left. ART picks one angle for all that it is given, so it gets one at a time."""
    from art.attacks.evasion import SpatialTransformation

    angles = round(4 * threat.eps) + 1  # every half degree, as in toughen
    left = classifier.predict(x).argmax(1) == y
    for row in np.flatnonzero(left):
        attack = SpatialTransformation(classifier, max_rotation=threat.eps, num_rotations=angles, verbose=False)
        left[row] = classifier.predict(attack.generate(x[row : row + 1])).argmax() == y[row]
    return left


def art_patch(classifier, x, y, threat):
    """Return whether each image is left by a patch that ART fits to these images in its default 500 epochs."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    scale = threat.kind.side(threat.eps, x.shape) / x.shape[-1]
    attack = AdversarialPatchPyTorch(
        classifier,
        rotation_max=0.0,
        scale_min=scale,
        scale_max=scale,
        learning_rate=0.03,  # the default is for pixels up to 255
        patch_shape=x.shape[1:],
        patch_type="square",
        targeted=False,
        verbose=False,
    )
    left = classifier.predict(x).argmax(1) == y
    attack.generate(x[left], np.eye(10, dtype=np.float32)[y[left]])
    for _ in range(PLACEMENTS):
        left &= classifier.predict(attack.apply_patch(x, scale)).argmax(1) == y
    return left


def beside_art(model_name, count, threats):
    from art.estimators.classification import PyTorchClassifier

    network, file, data, normalization = networks.FOREIGN[model_name]
    images = harness.read_split(harness.data_folder() / data, "test", count)
    weights = harness.data_folder() / "checkpoints" / file
    model = load_model(network(), weights=weights, **normalization).module(images.shape).eval()
    x = images.pixels()
    y = images.labels
    classifier = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), images.shape, 10, clip_values=(0, 1))
    print("| Threat | Right when clean | Left by toughen | Left by ART | Broken by ART alone | Seconds | ART's |")
    for threat in threats:
        ours, seconds = timed(toughen.evaluate, model, (x, y), threat=threat, progress=False)
        peer = {"patch": art_patch, "rotation": art_rotation}[threat.norm]
        left, peers_seconds = timed(peer, classifier, x.numpy(), y.numpy(), threat)
        robust = ours.robust.numpy()
        counts = " | ".join(str(int(marked.sum())) for marked in (ours.clean, robust, left, robust & ~left))
        print(f"| {threat} | {counts} | {seconds:.1f} | {peers_seconds:.1f} |", flush=True)


def training_gains(count, threats):
    data = harness.data_folder() / "mnist"
    print("| Threat | Method | Clean | Under the threat | Training seconds |")
    for threat in threats:
        for method in ("natural", "pgd"):
            torch.manual_seed(0)
            model = networks.TwoConv(1, 28)
            run, seconds = timed(
                toughen.train, model, data, method=method, threat=threat, progress=False, **TRAINING
            )
            result = toughen.evaluate(run, data, limit=count, progress=False)
            accuracies = f"{result.clean_accuracy:.1%} | {result.robust_accuracy:.1%}"
            print(f"| {threat} | {method} | {accuracies} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["art", "training"])
    parser.add_argument("threats", nargs="*")
    parser.add_argument("--model", choices=["resnet2b", "resnet20"], default="resnet2b")
    parser.add_argument("--images", type=int)
    arguments = parser.parse_intermixed_args()
    np.random.seed(0)
    print(harness.describe_machine("cpu"))
    if arguments.what == "art":
        listed = parse_threats(",".join(arguments.threats) or "rotation:15,patch:0.03")
        beside_art(arguments.model, arguments.images or 100, listed)
    else:
        training_gains(
            arguments.images or 200, parse_threats(",".join(arguments.threats) or "rotation:30,patch:0.03")
        )
