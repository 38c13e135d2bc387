"""An add-on of your own: pull each adversarial image's features towards its clean ones. From the clone's root:

toughen train --data digits --method fat+examples/feature_pull.py:Pull --set pull.weight=0.5 --out runs/pull
"""

from torch.nn.functional import cosine_similarity

import toughen
from toughen.methods import LAST_FEATURES, Addon, Needs, PartSettings


class PullSettings(PartSettings):
    weight: float = 1.0


class Pull(Addon):
    """Add the cosine distance between clean and adversarial features to the loss."""

    settings_type = PullSettings
    # It takes no derivative of its own, so higher_order=False keeps the fastest path.
    needs = Needs(adversarial_images=True, features=LAST_FEATURES, higher_order=False)

    def prepare(self, step):
        step.batch.log("feature_distance", self.distance(step))  # its mean goes to metrics.jsonl

    def loss(self, step):
        return self.settings.weight * self.distance(step)

    def distance(self, step):
        clean, adversarial = step.features
        target = clean.detach().flatten(1).float()
        return 1 - cosine_similarity(target, adversarial.flatten(1).float()).mean()


if __name__ == "__main__":
    run = toughen.train("smallcnn", "digits", method=["fat", Pull], epochs=3, pull={"weight": 0.5})
    print(toughen.evaluate(run, attacks="pgd-20"))
