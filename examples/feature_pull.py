"""An add-on of your own: pull each adversarial image's features towards its clean ones. From the clone's root:

toughen train --data digits --method fat+examples/feature_pull.py:Pull --set pull.weight=0.5 --out runs/pull
"""

from torch.nn.functional import cosine_similarity

import toughen
from toughen.methods import LAST_FEATURES, Addon, Needs, PartSettings


class PullSettings(PartSettings):
    weight: float = 1.0


class Pull(Addon):
    settings_type = PullSettings
    needs = Needs(adversarial_images=True, features=LAST_FEATURES)

    def prepare(self, step):
        step.batch.log("feature_distance", self.distance(step))  # its mean goes to metrics.jsonl

    def loss(self, step):
        return self.settings.weight * self.distance(step)

    def distance(self, step):
        clean, adversarial = (features.flatten(1).float() for features in step.features)
        return 1 - cosine_similarity(clean.detach(), adversarial).mean()


if __name__ == "__main__":
    run = toughen.train("smallcnn", "digits", method=["fat", Pull], epochs=3, pull={"weight": 0.5})
    print(toughen.evaluate(run, attacks="pgd-20"))
