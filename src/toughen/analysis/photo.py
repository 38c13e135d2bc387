"""One test image, attacked at several sizes of the threat."""

from pydantic import BaseModel
from torch import Tensor

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.analysis.pictures import Answer, answers, png
from toughen.attacks import parse_attack
from toughen.threats import Threat

_FACTORS = (0.25, 0.5, 1, 2, 4)
_LARGEST_SIDE = 256
_THOROUGH_ATTACK = "cascade"


class AttackedPhoto(BaseModel):
    """The image as a PNG file in base64, after the attack at one size."""

    threat: Threat
    image: str
    answer: Answer


class Photo(AnalysisResult):
    """One image, as a PNG file in base64, and its attacked forms from the mildest to the harshest."""

    source: str
    label: str
    image: str
    answer: Answer
    attacked: list[AttackedPhoto]

    @property
    def twin(self) -> AttackedPhoto:
        """The attacked form at the threat's own size."""
        return next(form for form in self.attacked if form.threat == self.threat)


def photo(model: ModelUnderTest, position: int) -> Photo:
    """Attack the image at this position among those of the model's score, at a quarter to four times the size."""
    test = model.limited_evaluator.test
    chosen = test.images[position : position + 1].to(model.engine.device)
    x, y = chosen.pixels(), chosen.labels
    sizes = dict.fromkeys(model.threat.kind.scaled(model.threat.eps, factor) for factor in _FACTORS)
    threats = [
        Threat(model.threat.norm, size) for size in sizes if model.threat.kind.objection(size, chosen.shape) is None
    ]
    attacked = _attack_at_each(model, x, y, threats)
    return Photo(
        n=1,
        threat=model.threat,
        source=test.sources[position],
        label=model.class_name(int(y)),
        image=png(x[0], _LARGEST_SIDE),
        answer=answers(model, x, y)[0],
        attacked=attacked,
    )


def _attack_at_each(model: ModelUnderTest, x: Tensor, y: Tensor, threats: list[Threat]) -> list[AttackedPhoto]:
    """Return a form for each threat. An answer is right only if it withstands the cascade at that size or above."""
    forms: list[AttackedPhoto] = []
    has_withstood = False
    for threat in reversed(threats):
        x_adv = model.attack(x, y, threat)
        [answer] = answers(model, x_adv, y)
        if answer.right and not has_withstood:
            x_adv = model.attack(x, y, threat, parse_attack(_THOROUGH_ATTACK), stop_early=True)
            [answer] = answers(model, x_adv, y)
            has_withstood = answer.right
        form = AttackedPhoto(threat=threat, image=png(x_adv[0], _LARGEST_SIDE), answer=answer)
        if not answer.right:  # each harsher threat allows this image too
            forms = [form.model_copy(update={"threat": old.threat}) if old.answer.right else old for old in forms]
        forms.insert(0, form)
    return forms


PHOTO = AnalysisKind(Photo, photo, passes_per_image=2500, most_images=1)  # single images use a device poorly
