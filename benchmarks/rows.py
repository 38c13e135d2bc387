"""What the benchmark times. Each row is a name, and a function that prepares its sides."""

import math
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import harness
import loading
import networks
import numpy as np
import peers
import torch
from peers import EPS, LR, Passes
from torch.nn.functional import interpolate

import toughen
from toughen.engine import forward_operations, has_bfloat16

OURS, AUTOCAST = "toughen", "autocast"
HERE = Path(__file__).parent
# One method for each kind of work.
PARTS = {
    "pgd": Passes(),
    "fat": None,  # as many steps as ours took
    "nfgsm": Passes(1),
    "free": Passes(0, replays=8),
    "trades": Passes(clean="learn", divergence=True),
    "faat": Passes(clean="forward"),
    "awp": Passes(probes=1),
}


def pictures(count, side=32, classes=10):
    """Faint, enlarged digits with noise: they need no download, and a radius of 8/255 matters on them."""
    digits, source = harness.read_split("digits", "train"), torch.Generator().manual_seed(0)
    index = torch.randint(len(digits), (count,), generator=source)
    x = 0.4 + 0.15 * interpolate(digits.pixels()[index], side, mode="bilinear")
    x = x + 0.2 * torch.rand(count, 3, side, side, generator=source)
    return x, (digits.labels[index] + 10 * torch.arange(count)) % classes


def our_training(model, x, y, device, method="pgd", more=None, callbacks=()):
    plain = {"epochs": 1, "batch_size": 128, "optimizer.name": "sgd", "augment.crop": 0, "eps_warmup": 0}
    plain |= {"schedule.name": "step", "schedule.drops": [], "schedule.warmup": 0}
    plain |= {f"{name}.{key}": 0 for name, key in [("awp", "warmup"), ("cat", "ramp")] if name in method}
    return toughen.train(
        model, (x, y), method=method, threat=toughen.Threat("linf", EPS), lr=LR, validation=0, device=device,
        settings=plain | (more or {}), callbacks=callbacks, progress=False,
    )  # fmt: skip


def training(make, count, device, method="pgd", batch=128, side=32, classes=10):
    """On a GPU the last epoch is compared: the loop's second, and our fourth, once the graphs are recorded."""
    torch.manual_seed(0)
    model, (x, y), epochs, steps = make(), pictures(count, side, classes), 1 + (device != "cpu"), []

    def ours():
        history = our_training(model, x, y, device, method, {"batch_size": batch, "epochs": epochs**2}).history
        steps.append(math.ceil(history[-1]["backward_passes"]))
        return {"check": history[0]["loss"], "epoch": history[-1]["seconds"]}

    def loop():
        passes = PARTS[method] or Passes(steps[0])
        autocast = has_bfloat16(torch.device(device))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return peers.training_loop(model, x.to(device), y.to(device), batch, epochs, passes, autocast)

    sides = {OURS: ours, "torchattacks loop": loop}
    # Ten input gradients of two passes each, and an update of three.
    return sides, 23 * count * forward_operations(model, x[:2]) if method == "pgd" else None


@cache
def robust(make, device, images=None):
    """A briefly hardened network and its test images: CIFAR-10's if they are there."""
    torch.manual_seed(0)
    if "TOUGHEN_TEST_DATA" in os.environ:
        train = harness.read_split(harness.data_folder() / "cifar10", "train", images)
        test = harness.read_split(harness.data_folder() / "cifar10", "test")
        x, y = test[5000:].pixels(), test[5000:].labels  # the cascade was tuned on earlier ones
    else:
        x, y = pictures(10_000)
        train, x, y = (x[5000:][:images], y[5000:][:images]), x[:5000], y[:5000]
    settings = {"optimizer": "muon", "lr": 0.01, "augment.crop": 0, "validation": 0}
    run = toughen.train(make(), train, method="nfgsm", epochs=1, device=device, settings=settings, progress=False)
    return run.model, x.to(device), y.to(device)


def attack(name, count, device, make=networks.wrn_10_1, autocast=False, trained_on=None):
    model, x, y = robust(make, device, trained_on)
    threat = toughen.Threat("l2", 0.5) if "l2" in name else toughen.Threat("linf", EPS)
    x, y, ball = x[:count], y[:count], (threat.geometry.order, threat.eps)
    sides = {
        OURS: lambda: {
            "check": int(toughen.evaluate(model, (x, y), attacks=name, threat=threat, progress=False).robust.sum())
        }
    }
    for peer, run in peers.attacks()[name].items():
        sides[peer] = partial(peers.standing, run, ball, model, x, y)
        if autocast:
            sides[AUTOCAST] = partial(sides[peer], autocast=True)
    return sides, None


def _command(*words):
    def run():
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
        return {}

    return run


@cache
def _files(folder):
    """A stored run, its data, its bare weights and a folder of photos."""
    model, x, y = robust(networks.wrn_10_1, "cpu", None)
    x, y = (255 * x).round().byte().numpy(), y.numpy()
    np.savez(folder / "data.npz", x_train=x[:2048], y_train=y[:2048], x_test=x[-1000:], y_test=y[-1000:])
    torch.save(model.state_dict(), folder / "weights.pt")
    toughen.train("wrn-10-1", folder / "data.npz", method="nfgsm", epochs=2, out=folder / "run", progress=False)
    loading.write_photos(folder / "photos", 3000, 200)
    return folder


def command_line(name, folder):
    data, own, ours = _files(folder) / "data.npz", f"{HERE / 'networks.py'}:wrn_10_1", ("-m", "toughen")
    script = partial(_command, HERE / "peers.py", name, data)
    if name == "train":
        flags = ("--method", "pgd", "--epochs", 1, "--device", "cpu", "--out", folder / "timed")
        return {OURS: _command(*ours, name, "--data", data, "--model", own, *flags), "script": script()}, None
    if name == "evaluate":
        flags = ("--weights", folder / "weights.pt", "--attacks", "pgd-20", "--device", "cpu")
        return {
            OURS: _command(*ours, name, own, "--data", data, *flags),
            "script": script(folder / "weights.pt"),
        }, None
    flags = (folder / "run", "--out", folder / "report.html") if name == "report" else ()
    return {OURS: _command(*ours, name, *flags)}, None


def photos(name, folder):
    """Five epochs of loading, the first decoding included, or one prediction for each file."""
    files, model = _files(folder) / "photos", toughen.load(folder / "run")
    if name == "loading":
        sides = {OURS: loading.toughen_batches, "ImageFolder": peers.image_folder}
        epochs = lambda load: {"check": sum(len(x) for _ in range(5) for x in load(files, 75))}  # noqa: E731
        return {side: partial(epochs, load) for side, load in sides.items()}, None
    plain = torch.no_grad()(lambda: {"check": sum(len(model(x).argmax(1)) for x in peers.image_folder(files, 32))})
    ours = lambda: {"check": len(toughen.predict(folder / "run", files, device="cpu", progress=False))}  # noqa: E731
    return {OURS: ours, "ImageFolder": plain}, None


def timm_model(name, classes, **settings):
    import timm

    return timm.create_model(name, num_classes=classes, **settings)


def on_cpu(folder, scale):
    train, count = partial(training, device="cpu"), lambda usual: max(4, round(usual * scale))
    yield "train wrn-34-10", partial(train, networks.wrn_34_10, count(32), batch=32)
    yield "train preactresnet18", partial(train, networks.preactresnet18, count(128))
    for part, passes in PARTS.items():
        images = 384 if passes is None or passes.steps > 1 or passes.replays > 1 else 1536
        yield f"train wrn-10-2, {part}", partial(train, networks.wrn_10_2, count(images), method=part)
    for name, side, batch, classes, images in [
        ("resnet18", 75, 16, 2, 128),
        ("mobilenetv3_small_100", 97, 64, 200, 256),
        ("convnext_atto", 75, 64, 200, 256),
        ("vit_tiny_patch16_224", 112, 16, 2, 64),
    ]:
        make = partial(timm_model, name, classes, **({"img_size": side} if "vit" in name else {}))
        shape = {"batch": batch, "side": side, "classes": classes}
        yield (
            f"train {name}, {side} px, batch {batch}, {classes} classes",
            partial(train, make, count(images), **shape),
        )
    for batch, images in [(16, 4096), (512, 8192)]:
        yield f"train two convolutions, batch {batch}", partial(train, networks.TwoConv, count(images), batch=batch)
    yield "train resnet20, 45 px, batch 512", partial(train, networks.ResNet20, count(512), batch=512, side=45)
    sizes = {
        "fgsm": 4000,
        "pgd-20": 400,
        "cw-20": 400,
        "mi": 600,
        "di": 600,
        "apgd-ce": 200,
        "autoattack": 100,
        "cascade": 100,
    }
    for name in peers.attacks():
        yield f"attack {name}", partial(attack, name, count(sizes.get(name, 32)), "cpu")
    for name in ("loading", "predict"):
        yield f"files {name}", partial(photos, name, folder)
    for name in ("train", "evaluate", "report", "--help"):
        yield f"command {name}", partial(command_line, name, folder)


def on_gpu(device, scale):
    def count(usual):
        return max(4, round(usual * scale))

    train = partial(training, device=device)
    for part in ("pgd", "faat", "nfgsm"):
        yield f"train wrn-34-10, {part}", partial(train, networks.wrn_34_10, count(768), method=part)
    for part in ("pgd", "faat", "fat", "trades", "awp", "nfgsm"):
        images = count(4096 if part == "nfgsm" else 1536)
        yield f"train preactresnet18, {part}", partial(train, networks.preactresnet18, images, method=part)
    for name, side in [("resnet50", 160), ("convnext_tiny", 160), ("vit_small_patch16_224", 224)]:
        yield (
            f"train {name}, {side} px",
            partial(train, partial(timm_model, name, 10), count(320), batch=64, side=side),
        )
    for name, images in [("pgd-20", 5000), ("cascade", 250)]:
        prepare = partial(attack, name, count(images), device, networks.preactresnet18, trained_on=count(50_000))
        yield f"attack {name}, preactresnet18", partial(prepare, autocast=name != "cascade")
