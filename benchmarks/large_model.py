"""The time and peak memory of `evaluate` on ResNet-50 at 224 pixels, beside pyautoattack.

    python benchmarks/large_model.py [--photos 20 200] [--sides toughen pyautoattack] [--eps 4/255] [--device cuda]

The model is hf:microsoft/resnet-50, which is downloaded once. The photos are test images from flowers/, prepared by
the model's own processor. Few of their classes are ImageNet's, so each is labelled with the model's prediction and
all get attacked. Each side runs in a process of its own. Its time includes loading the model, and its peak memory
is the whole process's.
"""

import argparse
import json
import logging
import tempfile
from fractions import Fraction
from pathlib import Path

import harness
import torch
import transformers
from PIL import Image

MODEL = "microsoft/resnet-50"


class PixelModel(torch.nn.Module):
    """The wrapper that a user of pyautoattack writes: from pixels in [0, 1] to logits."""

    def __init__(self):
        super().__init__()
        self.processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
        self.network = transformers.AutoModelForImageClassification.from_pretrained(MODEL).requires_grad_(False)
        self.register_buffer("mean", torch.tensor(self.processor.image_mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(self.processor.image_std).view(3, 1, 1))
        self.eval()

    def forward(self, x):
        return self.network((x - self.mean) / self.std).logits

    def predict(self, x):
        return torch.cat([self(batch).argmax(1) for batch in x.split(16)])


def prepare_photos(job):
    """Store photos from all the classes, as the model sees them, with its predictions."""
    files = sorted((harness.data_folder() / "flowers" / "test").glob("*/*.jpg"), key=lambda file: file.name)
    if job["photos"] > len(files):
        raise SystemExit(f"There are only {len(files)} photos.")
    model = PixelModel()
    images = [Image.open(file).convert("RGB") for file in files[: job["photos"]]]
    x = model.processor(images, do_normalize=False, return_tensors="pt")["pixel_values"].clamp(0, 1)
    torch.save((x, model.predict(x)), job["file"])
    return {}


def run_toughen(x, y, job):
    import toughen

    threat = toughen.Threat("linf", job["eps"])
    result = toughen.evaluate(f"hf:{MODEL}", (x, y), threat=threat, device=job["device"], progress=False)
    return {"robust": int(result.robust.sum())}


def run_pyautoattack(x, y, job):
    from pyautoattack import AutoAttack

    model = PixelModel().to(job["device"])
    x, y = x.to(job["device"]), y.to(job["device"])
    attack = AutoAttack(model, norm="Linf", eps=job["eps"], seed=0, device=job["device"])
    adversarial, _ = attack.run_standard_evaluation(x, y, batch_size=job["batch_size"])
    return {"robust": int((model.predict(adversarial) == y).sum())}


SIDES = {"toughen": run_toughen, "pyautoattack": run_pyautoattack}


def run_child(job):
    if "side" not in job:
        harness.report(lambda: prepare_photos(job), "cpu")
        return
    x, y = (tensor[: job["photos"]].clone() for tensor in torch.load(job["file"], mmap=True))
    harness.report(lambda: SIDES[job["side"]](x, y, job), job["device"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--eps", type=Fraction, default="4/255", help="the l-inf radius")
    parser.add_argument("--batch-size", type=int, default=32, help="pyautoattack's; its memory grows with it")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    if args.child:
        run_child(args.child)
        return

    print(harness.describe_machine(args.device))
    print("\n| Photos | Side | Robust | Seconds | Peak GiB |")
    print("| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder, "photos.pt"))
        # Also in a child, since on Linux a process starts with its parent's peak memory.
        harness.alternate(__file__, {"photos": {"file": file, "photos": max(args.photos)}}, rounds=1)
        job = {"file": file, "eps": float(args.eps), "batch_size": args.batch_size, "device": args.device}
        for photos in args.photos:
            jobs = {side: job | {"side": side, "photos": photos} for side in args.sides}
            for side, answer in harness.alternate(__file__, jobs, args.rounds).items():
                figures = f"{answer['robust']} | {answer['seconds']:.1f} | {answer['gib']:.2f}"
                print(f"| {photos} | {side} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
