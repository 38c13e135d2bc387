"""A callback that logs to Weights & Biases. After `pip install wandb` and `wandb login`, from the clone's root:

toughen train --data digits --callback examples/wandb_logging.py:WandB --out runs/logged
"""

import wandb

import toughen


class WandB(toughen.Callback):
    """Log every 50th update and every epoch. A run that is resumed goes on in the same run of W&B."""

    run = None

    def on_start(self, training):
        is_resumed = training.updates > 0 and (training.path / "wandb-id").exists()
        earlier_id = (training.path / "wandb-id").read_text() if is_resumed else None
        self.run = wandb.init(project="toughen", id=earlier_id, resume="allow", config=training.settings)
        self.run.define_metric("*", step_metric="update")  # W&B's own step cannot go back to a checkpoint

    def on_update(self, training, metrics):
        if training.updates % 50 == 0:  # reading a value makes the host wait for the GPU
            self.run.log({"update": training.updates, "batch_loss": metrics["loss"]})

    def on_epoch(self, training, metrics):
        self.run.log({"update": training.updates, **metrics})

    def on_checkpoint(self, training):
        (training.path / "wandb-id").write_text(self.run.id)

    def on_end(self, training):
        if self.run is not None:
            self.run.finish(exit_code=0 if training.finished else 1)


if __name__ == "__main__":
    toughen.train("smallcnn", "digits", method="fat", epochs=3, callbacks=[WandB()], out="runs/logged")
