"""Tiny models as transformers and timm save them, and photos of many shapes."""

import numpy as np
import pytest
import torch
from PIL import Image

SIZES = [(50, 70), (71, 48), (45, 45), (60, 97), (33, 40)]


def write_photos(root, classes=("ant", "bee"), count=5):
    draws = np.random.default_rng(len(classes))
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            height, width = SIZES[number % len(SIZES)]
            coarse = Image.fromarray(draws.integers(256, size=(9, 9, 3), dtype=np.uint8))
            coarse.resize((width, height), Image.Resampling.NEAREST).save(root / name / f"{number}.png")
    return sorted(map(str, root.glob("*/*.png")))


def balance(model, bias):
    """A fresh network gives every image one class. This gives each class some."""
    images = torch.nn.functional.interpolate(4 * torch.rand(32, 3, 9, 9) - 2, 32)
    with torch.no_grad():
        for _ in range(20):
            model(images)  # for BatchNorm's statistics
        output = model.eval()(images)
        bias -= getattr(output, "logits", output).median(0).values


def save_transformer(folder, kind="resnet", labels=("bee", "ant"), processor=True):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(4)
    names = {"id2label": dict(enumerate(labels)), "label2id": {name: label for label, name in enumerate(labels)}}
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **names)
        made = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875, **statistics)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **sizes, **names)
        made = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **statistics)
    model = transformers.AutoModelForImageClassification.from_config(config)
    balance(model, list(model.parameters())[-1])
    model.save_pretrained(folder)
    if processor:
        made.save_pretrained(folder)
    return model.eval()


def save_timm(folder, labels=("bee", "ant")):
    import timm

    torch.manual_seed(5)
    model = timm.create_model("test_resnet", num_classes=len(labels))
    balance(model, model.fc.bias)
    data_config = {"input_size": (3, 32, 32), "crop_pct": 0.9, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    timm.models.save_for_hf(
        model, folder, {"label_names": labels}, safe_serialization=True, data_config=data_config
    )
    return model.eval()


def pipeline_answers(folder, files):
    """Each file's class and its probability, from transformers alone."""
    import transformers

    answers = transformers.pipeline("image-classification", str(folder), device="cpu")(files, top_k=1)
    return [(best["label"], pytest.approx(best["score"], abs=1e-5)) for (best,) in answers]


def timm_answers(name, files):
    """The same from timm alone."""
    import timm

    model = timm.create_model(name, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    chances, labels = model(torch.stack([prepare(Image.open(file)) for file in files])).softmax(1).max(1)
    names = model.pretrained_cfg.get("label_names") or timm.data.ImageNetInfo().label_descriptions()
    return [
        (names[label], pytest.approx(chance, abs=1e-5))
        for label, chance in zip(labels, chances.tolist(), strict=True)
    ]


def answers(predictions):
    return [(prediction.class_name, prediction.confidence) for prediction in predictions]
