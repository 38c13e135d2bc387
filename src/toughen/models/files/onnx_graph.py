"""An ONNX file, as onnxruntime runs it."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from toughen.models.files.graph import Copy, Graph, GraphInput
from toughen.models.info import METADATA_KEY
from toughen.utils.errors import ToughenError, brief

_PACKAGES = ("onnx", "onnx2pytorch", "onnxruntime", "onnxscript")
_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_FATAL_ERRORS_ONLY = 4  # the others are raised too


def require_onnx() -> None:
    """Raise unless the packages of the extra `onnx` are there."""
    missing = [package for package in _PACKAGES if find_spec(package) is None]
    if missing and sys.version_info >= (3, 15):
        raise ToughenError("ONNX needs Python 3.14, as onnxruntime has no build for newer ones; or export as .pt2.")
    if missing:
        raise ToughenError(f"ONNX needs more packages; add them with `pip install {' '.join(missing)}`.")


class _Session:
    """An onnxruntime session. It never changes, so the copies of a module share it."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ERRORS_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            self.runtime = onnxruntime.InferenceSession(
                path, options, providers=["CPUExecutionProvider"], read_config_from_model=False
            )
        except Exception as error:  # its errors have no base class of their own
            raise ToughenError(
                f"onnxruntime cannot load {path} ({brief(error).rpartition(' : ')[2]}); export or download it "
                "again, with any file of external data beside it."
            ) from None

    def __deepcopy__(self, memo: object) -> _Session:
        return self


class OnnxGraph(Graph):
    """The graph in onnxruntime, on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        require_onnx()
        self._path = path
        self._session = _Session(path)
        runtime = self._session.runtime
        inputs = runtime.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(entry.name for entry in inputs)
            raise ToughenError(f"{path} has {len(inputs)} inputs ({names}); export a model that takes only images.")
        (images,) = inputs
        sizes = [size if isinstance(size, int) and size > 0 else None for size in images.shape]
        self.input = GraphInput.checked(sizes, _DTYPES.get(images.type, images.type), path)
        self.metadata = runtime.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        self._input_name = images.name
        outputs = runtime.get_outputs()
        self._output_names = [entry.name for entry in outputs if entry.type in _DTYPES] or [outputs[0].name]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        images = self.input.unbatched(x).detach().to("cpu", self.input.dtype).contiguous()
        outputs = self._session.runtime.run(self._output_names, {self._input_name: images.numpy()})
        tensors = (torch.from_numpy(output).to(x.device) for output in outputs)
        return dict(zip(self._output_names, tensors, strict=True))

    def copies(self) -> Iterator[Copy]:
        from toughen.models.files.onnx_copy import ConvertedGraph, free_batch_size, load_for_converter

        model = load_for_converter(self._path, self._output_names)
        batch = self.input.size("N")
        if batch is not None:
            free = ConvertedGraph(free_batch_size(model, batch), self.input)
            yield Copy(free, takes_any_batch=True, is_rounded=free.is_rounded)
        converted = ConvertedGraph(model, self.input)
        yield Copy(converted, takes_any_batch=False, is_rounded=converted.is_rounded)
