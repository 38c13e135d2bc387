"""Files that hold a whole model: ONNX, and the .pt2 of torch.export. No code from them runs."""

from toughen.models.files.batches import in_any_batch
from toughen.models.files.model_file import ModelFile, giving_verdicts, missing_gradients
from toughen.models.files.onnx_graph import require_onnx
from toughen.models.files.opening import ModelPath, open_model_file, parse_model_path

__all__ = [
    "ModelFile",
    "ModelPath",
    "giving_verdicts",
    "in_any_batch",
    "missing_gradients",
    "open_model_file",
    "parse_model_path",
    "require_onnx",
]
