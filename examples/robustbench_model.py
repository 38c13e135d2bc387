"""Evaluate a model of the RobustBench zoo. It needs the package robustbench, which downloads the weights.

toughen evaluate examples/robustbench_model.py:build --data cifar10 --eps 8/255 --limit 1000

The zoo's models take pixels in [0, 1], so they need no --mean or --std. toughen's tests run this file with a
stand-in for robustbench, and not with the zoo's weights.
"""

from robustbench.data import load_cifar10
from robustbench.utils import load_model

import toughen


def build():
    return load_model(model_name="Carmon2019Unlabeled", dataset="cifar10", threat_model="Linf")


if __name__ == "__main__":
    images, labels = load_cifar10(n_examples=1000)  # the first of the test set
    result = toughen.evaluate(build(), (images, labels), threat=toughen.Threat("linf", 8 / 255), device="auto")
    print(result)
