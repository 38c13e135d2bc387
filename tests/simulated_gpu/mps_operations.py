"""The operations that Apple's GPU lacks, from the list of kernels that torch is built from."""

from functools import cache
from importlib.resources import files

import yaml

# These follow from the simulator's tensors being on the CPU. On a real GPU torch would have picked another.
_CHOSEN_FOR_THE_CPU = ("mkldnn_", "_scaled_dot_product_flash_attention_for_cpu")


@cache
def without_mps_kernel():
    """Return their names, such as "aten::mode" or "aten::sort.stable"."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}

    def has_kernel(entry):
        backends = ", ".join(entry.get("dispatch", {})).split(", ")
        if "MPS" in backends or any(name.startswith("Composite") and "Nested" not in name for name in backends):
            return True
        if "structured_delegate" in entry:
            return has_kernel(entries[entry["structured_delegate"]])
        return "dispatch" not in entry  # it is made of other operations

    lacking = [name for name, entry in entries.items() if not has_kernel(entry)]
    return {f"aten::{name}" for name in lacking if not name.startswith(_CHOSEN_FOR_THE_CPU)}
