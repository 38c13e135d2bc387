"""The images that choose a run's best epoch, and the model's accuracy on them."""

import time

from toughen.attacks import parse_attacks, quick_attack
from toughen.config import Config
from toughen.data import ImageSet, Splits
from toughen.engine import Engine
from toughen.evaluation import Evaluator, Result, is_constant
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError

_ATTACK_STEPS = 10
_PASSES_OF_ATTACK = 14  # forward passes for each image; about half of the images leave early


def split_off_validation(splits: Splits, config: Config) -> tuple[ImageSet, ImageSet | None]:
    """Return the images to train on, and those that choose the best epoch."""
    if not config.validation:
        return splits.train, None
    if splits.validation:
        return splits.train, splits.validation
    count = max(1, round(config.validation * len(splits.train)))
    remaining, validation = splits.train.hold_out(count, config.seed)
    if len(remaining) < 2:
        raise ToughenError(f"A validation share of {config.validation:g} leaves too few images; lower it.")
    return remaining, validation


class Validator:
    """Measures a model on the validation images: under a quick attack, if it is trained against attacks."""

    def __init__(self, images: ImageSet, config: Config, is_adversarial: bool, ranks: Ranks) -> None:
        self.images = images
        self.seconds: float | None = None  # of the latest validation
        self._config = config
        self._is_adversarial = is_adversarial
        self._ranks = ranks

    @property
    def forward_passes(self) -> int:
        """The rough cost of a validation."""
        return len(self.images) * (_PASSES_OF_ATTACK if self._is_adversarial else 1)

    def figures(self, engine: Engine) -> dict[str, float]:
        """Return the validation's entries for an epoch's line of metrics."""
        started = time.monotonic()
        attack = quick_attack(self._config.threat, _ATTACK_STEPS) if self._is_adversarial else ""
        result = self._evaluate(engine, attack)
        figures = {"validation_clean": result.clean_accuracy}
        if self._is_adversarial:
            figures["validation_robust"] = result.robust_accuracy
        if self._config.balance:
            figures["validation_balanced"] = result.balanced_robust_accuracy
        if is_constant(result.predicted, self.images.labels.cpu()):
            figures["validation_collapsed"] = True
        self.seconds = time.monotonic() - started
        return figures

    def accuracy(self, engine: Engine, attacks: str) -> float:
        """Return the accuracy under these attacks, or the clean one for ""."""
        return self._evaluate(engine, attacks).robust_accuracy

    def _evaluate(self, engine: Engine, attacks: str) -> Result:
        evaluator = Evaluator.of_images(engine, self.images, self._config.seed, self._ranks)
        return evaluator.evaluate(parse_attacks(attacks) if attacks else [], self._config.threat)
