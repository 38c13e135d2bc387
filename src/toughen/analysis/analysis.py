"""What `toughen.analyze` returns: a method for each analysis."""

from collections.abc import Sequence

from toughen.analysis.center_distance import CenterDistance, center_distance
from toughen.analysis.cross_over import CROSS_OVER_IMAGES, CrossOver, cross_over
from toughen.analysis.embedding import EMBEDDED_IMAGES, Embedding, embedding
from toughen.analysis.examples import Examples, examples
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.analysis.radius_curve import CURVE_IMAGES, RadiusCurve, radius_curve
from toughen.analysis.risk_bound import BOUND_IMAGES, RHO, RiskBound, risk_bound
from toughen.attacks import AttackSpecs, parse_attacks
from toughen.evaluation import Result
from toughen.utils.modules import own_autograd


class Analysis(ModelUnderTest):
    """The analyses of one model. Each returns plain data, which `toughen.plot` draws."""

    def score(self, attacks: AttackSpecs = "cascade") -> Result:
        """Return clean and robust accuracy, in all and by class, as `toughen.evaluate` does.

        Args:
            attacks: As in `toughen.evaluate`. With none, only the clean accuracy means anything.
        """
        chosen = parse_attacks(attacks, allow_code=True) if attacks else []
        with own_autograd():
            return self.limited_evaluator.evaluate(chosen, self.threat)

    def radius_curve(self, attacks: AttackSpecs | None = None, limit: int | None = CURVE_IMAGES) -> RadiusCurve:
        """Return the accuracy at eight radii up to twice the threat's.

        Args:
            attacks: As in `toughen.evaluate`. By default a quick one that suits the threat.
            limit: The most images to use.
        """
        return radius_curve(self, attacks, limit)

    def center_distance(self, adversarial: bool = False, layer: str | None = None) -> CenterDistance:
        """Return each class's spread over its distance to the others (FAAT's Fig. 5). Lower is better.

        Args:
            adversarial: Whether to attack the images with PGD-20 first.
            layer: The submodule whose output to use, in place of the last features.
        """
        return center_distance(self, adversarial, layer)

    def embedding(self, limit: int | None = EMBEDDED_IMAGES, layer: str | None = None) -> Embedding:
        """Return a t-SNE map of the first ten classes' clean and adversarial features (FAAT's Fig. 4).

        Args:
            limit: The most images to use.
            layer: The submodule whose output to use, in place of the last features.
        """
        return embedding(self, limit, layer)

    def cross_over(
        self,
        classes: Sequence[int | str] | None = None,
        limit: int | None = CROSS_OVER_IMAGES,
        layer: str | None = None,
    ) -> CrossOver:
        """Return how far friendly and PGD images of two classes mix in a middle layer.

        Args:
            classes: Two names or labels. By default, the two classes that look most alike.
            limit: The most images to use.
            layer: The submodule whose output to use, in place of the middle one.
        """
        return cross_over(self, classes, limit, layer)

    def risk_bound(self, rho: float = RHO, limit: int | None = BOUND_IMAGES) -> RiskBound:
        """Return both sides of FAT's Theorem 1, as PGD estimates them.

        Args:
            rho: The theorem's margin, which each misclassified image adds to the bound.
            limit: The most images to use.
        """
        return risk_bound(self, rho, limit)

    def examples(self, count: int = 6) -> Examples:
        """Return images with their perturbations and both answers: half that PGD breaks, half that it does not.

        Args:
            count: How many.
        """
        return examples(self, count)
