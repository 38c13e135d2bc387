"""A trained model at work: predictions for image files, and files for other runtimes."""

from toughen.deploy.export import export
from toughen.deploy.predict import Prediction, predict

__all__ = ["Prediction", "export", "predict"]
