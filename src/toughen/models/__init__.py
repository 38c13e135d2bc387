"""Models: their names, the one loader, weight files, and ways to read a module's outputs and features."""

from toughen.models.activation import SMOOTH_SQUASHES, plain_name
from toughen.models.checkpoints import load_weights, read_checkpoint
from toughen.models.exports import METADATA_FILE, library_of, model_label
from toughen.models.features import LAYER_SEPARATOR, find_head
from toughen.models.files import ModelPath, missing_gradients, parse_model_path, require_onnx
from toughen.models.fingerprint import Fingerprint, digest
from toughen.models.info import METADATA_KEY, ModelInfo, preprocessing_record
from toughen.models.loading import Channels, LoadedModel, WeightSource, load_model, stored_network
from toughen.models.logits_and_labels import as_labels, as_logits, likeliest_classes
from toughen.models.named_network import BuiltInNetwork, LibraryNetwork, ModelCard, NamedNetwork
from toughen.models.output_names import write_names_to_config
from toughen.models.outputs import LAST_FEATURES, Output, OutputReader
from toughen.models.pooling import pooled
from toughen.models.preprocessing import Normalize
from toughen.models.pretraining import StartingWeights
from toughen.models.rebuilding import MOST_CLASSES
from toughen.models.recognition import remember, weights_key
from toughen.models.several_outputs import OutputChoice
from toughen.models.shape_errors import explain_shape_errors
from toughen.models.spec import (
    MODEL_SUMMARIES,
    Model,
    StoredRun,
    TrainedModel,
    build,
    parse_model,
    parse_model_name,
    run_folder,
)
from toughen.models.trace import Call, Trace

__all__ = [
    "LAST_FEATURES",
    "LAYER_SEPARATOR",
    "METADATA_FILE",
    "METADATA_KEY",
    "MODEL_SUMMARIES",
    "MOST_CLASSES",
    "SMOOTH_SQUASHES",
    "BuiltInNetwork",
    "Call",
    "Channels",
    "Fingerprint",
    "LibraryNetwork",
    "LoadedModel",
    "Model",
    "ModelCard",
    "ModelInfo",
    "ModelPath",
    "NamedNetwork",
    "Normalize",
    "Output",
    "OutputChoice",
    "OutputReader",
    "StartingWeights",
    "StoredRun",
    "Trace",
    "TrainedModel",
    "WeightSource",
    "as_labels",
    "as_logits",
    "build",
    "digest",
    "explain_shape_errors",
    "find_head",
    "library_of",
    "likeliest_classes",
    "load_model",
    "load_weights",
    "missing_gradients",
    "model_label",
    "parse_model",
    "parse_model_name",
    "parse_model_path",
    "plain_name",
    "pooled",
    "preprocessing_record",
    "read_checkpoint",
    "remember",
    "require_onnx",
    "run_folder",
    "stored_network",
    "weights_key",
    "write_names_to_config",
]
