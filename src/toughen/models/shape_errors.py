"""Tell images that do not fit a model, which get one sentence, from a bug in it, which keeps its traceback."""

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from toughen.utils.errors import ToughenError, brief
from toughen.utils.process import is_library_file, location_in_user_code

# How torch, torchvision, timm and transformers say that a tensor has the wrong shape.
_SHAPE_COMPLAINTS = (
    r"\d+ channels|num_channels|number of channels|channel dimension",
    r"should contain \d+ elements|normalized_shape",
    r"shapes cannot be multiplied|invalid for input of size",
    r"size of tensor|sizes of tensors|size mismatch|broadcast shape",
    r"kernel size|output size is too small|padding size",
    r"(input|image) (height|width|size)",
    r"expected more than 1 (value|spatial element)",
    r"\.size\(\)\[\d\]|\.shape\[\d\] to be",  # the guards of an exported program
)
_SHAPE_COMPLAINT = re.compile("|".join(_SHAPE_COMPLAINTS), re.IGNORECASE)


@contextmanager
def explain_shape_errors(images: Tensor, training: bool = False) -> Iterator[None]:
    """Raise a `ToughenError` if a library complains that `images` do not fit the model that runs inside.

    Every other exception passes through unchanged.

    Args:
        images: The batch that the model is given.
        training: Whether the model is in train mode, where the batch size matters too.
    """
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        if not _is_shape_error(error):
            raise
        cause = brief(error)
        location = location_in_user_code(error)
        if location is not None:
            cause = f"{cause}, at {location}"
        if training:
            problem = f"in train mode on a batch of {len(images)}"
            fix = "change the model or the batch size"
        else:
            problem = f"on {'x'.join(map(str, images.shape[1:]))} images"
            fix = "check its channel count and image size"
        raise ToughenError(f"The model fails {problem} ({cause}); {fix}.") from error


def _is_shape_error(error: Exception) -> bool:
    """Return whether `error` is a library's complaint about a tensor's shape."""
    if isinstance(error, ToughenError) or _is_raised_by_user(error):
        return False
    return _SHAPE_COMPLAINT.search(str(error)) is not None


def _is_raised_by_user(error: Exception) -> bool:
    """Return whether `error` comes from a `raise` or an `assert` in the user's own code."""
    innermost = error.__traceback__
    assert innermost is not None
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    code = innermost.tb_frame.f_code
    if is_library_file(code.co_filename):
        return False
    # torch's C++ functions have no frame, so their errors end in the user's code too, but at a call.
    return dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
