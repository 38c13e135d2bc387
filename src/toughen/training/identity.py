"""Whether the run in a folder is the one that a command asks for."""

import hashlib
import logging
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from toughen.config import Config, Request, differences
from toughen.data import Splits
from toughen.methods import Method, Part
from toughen.models import Fingerprint, LoadedModel
from toughen.runs import RunFolder, RunIdentity, RunMetadata, versions
from toughen.utils.code_digest import code_digest
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_SHOWN_DIFFERENCES = 8


def part_digests(parts: Iterable[type[Part[Any]]]) -> dict[str, str]:
    """Return a hash of the code of each of the user's own parts, by name."""
    return {part.name: code_digest([part], own_packages=[part.__module__.partition(".")[0]]) for part in parts}


def own_module_fingerprint(loaded: LoadedModel, module: nn.Module, shape: tuple[int, ...]) -> Fingerprint | None:
    """Return the fingerprint of the user's own module. A named network has none, so no upgrade can change it."""
    if loaded.name is not None:
        return None
    return Fingerprint.without_weights(module, shape).including(code_digest([loaded.factory]))


def initial_metadata(splits: Splits, module: nn.Module) -> RunMetadata:
    """Return what run.json says of the data and the model."""
    images = splits.train
    layers = [re.sub(r"0x\w+", "", f"{type(layer).__name__}({layer.extra_repr()})") for layer in module.modules()]
    tensors = [f"{name} {tuple(tensor.shape)}" for name, tensor in module.state_dict().items()]
    first_values = [repr(parameter.detach().flatten()[:16].tolist()) for parameter in module.parameters()]
    return RunMetadata(
        shape=list(images.shape),
        classes=images.classes,
        class_names=list(images.class_names) if images.class_names else None,
        data_fingerprint=splits.fingerprint(),
        model_fingerprint=hashlib.sha256("\n".join(layers + tensors).encode()).hexdigest(),
        start_fingerprint=hashlib.sha256("".join(first_values).encode()).hexdigest(),
        versions=versions(),
        bits=splits.image_format.bits,
    )


@dataclass(frozen=True)
class RequestedRun:
    """All that makes a run the one that it is."""

    request: Request
    config: Config
    metadata: RunMetadata
    identity: RunIdentity

    @classmethod
    def of(
        cls,
        request: Request,
        config: Config,
        method: Method,
        metadata: RunMetadata,
        own_module: Fingerprint | None,
        split_version: int,
    ) -> RequestedRun:
        """Describe the run that a command asks for."""
        model = None if own_module is None else asdict(own_module)
        identity = RunIdentity(sorted(request.chosen), split_version, model, part_digests(method.own_parts))
        return cls(request, config, metadata, identity)

    def find_in(self, folder: RunFolder) -> RunMetadata | None:
        """Return the metadata of this run in `folder`, or None if that holds no run. Any other run is refused."""
        folder.require_usable()
        if not folder.is_run():
            return None
        stored = folder.metadata()
        found = []
        if folder.has_config() or stored.finished:
            found += differences(folder.config(), self.config, self.request)
        if stored.data_fingerprint != self.metadata.data_fingerprint:
            found.append("its data differs")
        found += self._code_differences(stored, folder.identity())
        if found:
            shown = ", ".join(found[:_SHOWN_DIFFERENCES])
            if len(found) > _SHOWN_DIFFERENCES:
                shown += f", and {len(found) - _SHOWN_DIFFERENCES} more"
            raise ToughenError(f"{folder.path} holds another run ({shown}); choose a new folder for --out.")
        return stored

    def _code_differences(self, stored: RunMetadata, stored_identity: RunIdentity | None) -> list[str]:
        found = []
        if self.identity.model is not None and not self._is_same_module(stored, stored_identity):
            found.append("its model differs")
        for name, digest in self.identity.parts.items():
            if stored_identity is not None and stored_identity.parts.get(name, digest) != digest:
                found.append(f"the code of its part {name} differs")
        return found

    def _is_same_module(self, stored: RunMetadata, stored_identity: RunIdentity | None) -> bool:
        # torch changes how it prints layers, so their settings can be compared within one version only.
        is_same_torch = stored.versions["torch"] == self.metadata.versions["torch"]
        if is_same_torch and stored.model_fingerprint != self.metadata.model_fingerprint:
            return False
        if stored_identity is None or stored_identity.model is None or self.identity.model is None:
            return True
        return Fingerprint(**stored_identity.model).matches(Fingerprint(**self.identity.model))
