"""Draw the README's picture of an attacked photo: python scripts/make_picture.py DAISY.jpg

It needs timm, which downloads the model. The answers are those for the 8-bit images, before the JPEG is written.
"""

import sys
from pathlib import Path

import timm
import torch
from matplotlib.figure import Figure
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torchvision.transforms import Normalize

import toughen

OUT = Path(__file__).parents[1] / "docs" / "attack.jpg"
THREAT = toughen.Threat("linf", "2/255")
DAISY = 985
TOASTER = 859
MAGNIFICATION = 50


def answer(model, image):
    with torch.no_grad():
        confidence, label = model(image[None])[0].softmax(0).max(0)
    return f"“{ImageNetInfo().index_to_description(int(label))}”, {confidence:.1%} sure"


def main():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    config = resolve_model_data_config(network)
    model = torch.nn.Sequential(Normalize(config["mean"], config["std"]), network).eval()
    photo = create_transform(**config, normalize=False)(Image.open(sys.argv[1])) / 255

    attacked = toughen.attack(model, photo, DAISY, "pgd-40", threat=THREAT, target=TOASTER, seed=0)
    attacked = (attacked * 255).round() / 255

    panels = [
        (photo, "A photo", answer(model, photo)),
        (0.5 + MAGNIFICATION * (attacked - photo), "+ a tiny change", f"shown {MAGNIFICATION} times as strong"),
        (attacked, "= an adversarial example", answer(model, attacked)),
    ]
    figure = Figure(figsize=(7.2, 2.95), layout="constrained")
    for axes, (image, title, caption) in zip(figure.subplots(1, 3), panels, strict=True):
        axes.imshow(image.permute(1, 2, 0))
        axes.set(xticks=[], yticks=[], frame_on=False)
        axes.set_title(title, fontsize=11, weight="bold")
        axes.set_xlabel(caption, fontsize=11)
    figure.savefig(OUT, dpi=100, pil_kwargs={"quality": 80, "optimize": True})


if __name__ == "__main__":
    main()
