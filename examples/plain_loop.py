"""FAAT in a training loop of your own: python examples/plain_loop.py"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import toughen
from toughen.methods import FaatLoss


def train(model, x, y, threat, epochs=10):
    attacker = toughen.Attacker(model, "pgd-10", threat=threat)
    faat = FaatLoss(model, x[:2])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    model.train()
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            x_adv = attacker(x[rows], y[rows])
            logits, alignment = faat(model, x[rows], x_adv, y[rows])
            loss = nn.functional.cross_entropy(logits, y[rows]) + alignment
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def network():
    convolutions = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 10))


def digits():
    data = load_digits()
    return torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)


if __name__ == "__main__":
    x, y = digits()
    threat = toughen.Threat("linf", 0.1)
    model = train(network(), x[:1500], y[:1500], threat)
    print(toughen.evaluate(model, (x[1500:], y[1500:]), threat=threat))
