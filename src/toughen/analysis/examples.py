"""Images, their perturbations and the model's answers, for people to look at."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor

from toughen.analysis.results import Answer, Example, class_name
from toughen.attacks import misclassified
from toughen.data import ImageSet
from toughen.engine import Engine

_LARGEST_SIDE = 128


def _png(image: Tensor) -> str:
    shown = image if len(image) == 3 else image[:1]
    pixels = (255 * shown).round().to("cpu", torch.uint8).permute(1, 2, 0).squeeze(2)
    picture, file = Image.fromarray(pixels.numpy()), io.BytesIO()
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST, None)  # smoothing hides the noise
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def choose_examples(engine: Engine, images: ImageSet, adversarial: Tensor, count: int) -> list[Example]:
    """Half that the attack broke and half that withstood it, as far as there are such images."""
    x, y = images.pixels(), images.labels
    scores = [engine.scores(it) for it in (x, adversarial)]
    wrong = [misclassified(it, y) for it in scores]
    chances = [it.softmax(1) if not engine.reader.probabilities else it for it in scores]
    broken, held = (kind.nonzero()[:, 0].tolist() for kind in (~wrong[0] & wrong[1], ~wrong[0] & ~wrong[1]))
    order = [*broken[: max(count // 2, count - len(held))], *held, *wrong[0].nonzero()[:, 0].tolist()]

    def answer(side: int, row: int) -> Answer:
        confidence, label = chances[side][row].max(0)
        return Answer(name=class_name(images, int(label)), confidence=float(confidence), right=not wrong[side][row])

    def example(row: int) -> Example:
        delta = adversarial[row] - x[row]
        return Example(
            label=class_name(images, int(y[row])),
            clean=answer(0, row),
            adversarial=answer(1, row),
            image=_png(x[row]),
            perturbation=_png(0.5 + delta / (2 * delta.abs().max()).clamp(min=1e-12)),
            adversarial_image=_png(adversarial[row]),
        )

    return [example(row) for row in order[:count]]
