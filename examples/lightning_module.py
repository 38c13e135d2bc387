"""TRADES in a Lightning module, which also keeps the attacker's random state in its checkpoints."""

import lightning
import torch

import toughen
from toughen.methods import trades_loss


class Trades(lightning.LightningModule):
    def __init__(self, model, threat):
        super().__init__()
        self.model = model
        self.training_attack = toughen.Attacker(model, "trades-10", threat=threat)
        self.validation_attack = toughen.Attacker(model, "pgd-20", threat=threat)

    def training_step(self, batch):
        x, y = batch
        x_adv = self.training_attack(x, y)
        return trades_loss(self.model(x), self.model(x_adv), y)

    def validation_step(self, batch):
        x, y = batch
        predictions = self.model(self.validation_attack(x, y)).argmax(1)
        self.log("robust_accuracy", (predictions == y).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["attacker"] = self.training_attack.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.training_attack.load_state_dict(checkpoint["attacker"])
