"""Whether the run in a folder is the one that a command asks for."""

import hashlib
import logging
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

from toughen.attacks import function_digest
from toughen.config import Config, Request, differences
from toughen.data import Resize, Splits, from_arrays
from toughen.methods import FunctionAdversary, Method, Part
from toughen.models import Fingerprint, LoadedModel, StartingWeights, load_model
from toughen.runs import RunFolder, RunIdentity, RunMetadata, versions
from toughen.utils.code_digest import code_digest
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import own_autograd
from toughen.utils.plugins import names_a_file
from toughen.utils.random import seeded

log = logging.getLogger("toughen")

_SHOWN_DIFFERENCES = 8


def part_digests(parts: Iterable[type[Part[Any]]]) -> dict[str, str]:
    """Return a hash of the code of each of the user's own parts, by name."""
    return {part.name: _part_digest(part) for part in parts}


def _part_digest(part: type[Part[Any]]) -> str:
    if issubclass(part, FunctionAdversary):
        return function_digest(part.function)
    return code_digest([part], own_packages=[part.__module__.partition(".")[0]])


def own_module_fingerprint(loaded: LoadedModel, module: nn.Module, shape: tuple[int, ...]) -> Fingerprint | None:
    """Return the fingerprint of the user's own module. A named network has none, so no upgrade can change it."""
    if loaded.name is not None:
        return None
    return Fingerprint.without_weights(module, shape).including(code_digest([loaded.factory]))


def starting_weights(loaded: LoadedModel, module: nn.Module) -> StartingWeights | None:
    """Return what tells the initial weights from others, or None if they follow from the network's name."""
    if loaded.weights is not None:
        return StartingWeights.of_file(loaded.weights)
    if loaded.name is not None:
        return None
    return StartingWeights.of_module(module, holds_a_run=bool(loaded.info.config))


def initial_metadata(splits: Splits, data_name: str | None, loaded: LoadedModel, module: nn.Module) -> RunMetadata:
    """Return what run.json says of the data and the model."""
    images = splits.train
    levels = splits.image_format.levels
    resize = splits.image_format.resize
    first_values = [repr(parameter.detach().flatten()[:16].tolist()) for parameter in module.parameters()]
    return RunMetadata(
        shape=list(images.shape),
        classes=images.classes,
        class_names=list(images.class_names) if images.class_names else None,
        data_fingerprint=splits.fingerprint(),
        model_fingerprint=_layers_digest(module),
        start_fingerprint=hashlib.sha256("".join(first_values).encode()).hexdigest(),
        versions=versions(),
        bits=splits.image_format.bits,
        depth=None if levels.is_legacy else levels.depth,
        background=None if levels.is_legacy else levels.background,
        resize=None if resize == Resize() else resize._asdict(),
        network=loaded.config_files,
        commits={data_name: splits.commit} if data_name and splits.commit else None,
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
        start: StartingWeights | None,
        split_version: int,
    ) -> RequestedRun:
        """Describe the run that a command asks for."""
        model = None if own_module is None else asdict(own_module)
        weights = None if start is None else asdict(start)
        parts = part_digests(method.own_parts)
        identity = RunIdentity(sorted(request.chosen), split_version, model, parts, weights)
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
        found += _code_differences(self.identity, self.metadata.model_fingerprint, folder)
        if not self._has_same_start(stored, folder.identity()):
            found.append("it began from other pretrained weights")
        if found:
            shown = ", ".join(found[:_SHOWN_DIFFERENCES])
            if len(found) > _SHOWN_DIFFERENCES:
                shown += f", and {len(found) - _SHOWN_DIFFERENCES} more"
            raise ToughenError(f"{folder.path} holds another run ({shown}); choose a new folder for --out.")
        return stored

    def _has_same_start(self, stored: RunMetadata, stored_identity: RunIdentity | None) -> bool:
        if self.identity.start is None:
            return True
        start = StartingWeights(**self.identity.start)
        if stored_identity is not None and stored_identity.start is not None:
            return start.matches(StartingWeights(**stored_identity.start))
        # toughen 0.1 kept one hash for all layers, which any fresh one changes.
        if self.identity.model is None or not start.has_no_fresh_layer:
            return True
        return stored.start_fingerprint == self.metadata.start_fingerprint


def changed_code(request: Request, folder: RunFolder) -> list[str]:
    """Return a phrase for each of the user's own parts, and for their model, that is not what a stored run had.

    It needs neither the run's data nor its weights.
    """
    try:
        identity, layers = _present_code(request, folder)
    except Exception as error:  # training will show the traceback
        return [f"its code cannot be compared ({brief(error)})"]
    return _code_differences(identity, layers, folder)


def record_code(request: Request, folder: RunFolder) -> None:
    """Take the user's present code to be that of a stored run of toughen 0.1, which recorded none."""
    if folder.identity() is None:
        identity, _ = _present_code(request, folder)
        folder.write_identity(identity)


def _present_code(request: Request, folder: RunFolder) -> tuple[RunIdentity, str]:
    """Return the identity that the request would have for a stored run's images, and the hash of its layers."""
    config = request.config
    method = Method.build(config.method, config.parts, config.threat, request.registry)
    identity = RunIdentity(sorted(request.chosen), folder.split_version(), None, part_digests(method.own_parts))
    if not names_a_file(str(config.model)):
        return identity, ""
    images = from_arrays(torch.zeros(2, *folder.metadata().shape), [0, 1])
    with own_autograd():
        with seeded(images.device, config.seed, "model"):
            loaded = load_model(str(config.model), weights=config.weights, mean=config.mean, std=config.std)
        with seeded(images.device, config.seed, "model"):
            module = loaded.own_module_to_train(images)
        fingerprint = own_module_fingerprint(loaded, module, images.shape)
    assert fingerprint is not None, "the module is the user's own"
    return replace(identity, model=asdict(fingerprint)), _layers_digest(module)


def _layers_digest(module: nn.Module) -> str:
    layers = [re.sub(r"0x\w+", "", f"{type(layer).__name__}({layer.extra_repr()})") for layer in module.modules()]
    tensors = [f"{name} {tuple(tensor.shape)}" for name, tensor in module.state_dict().items()]
    return hashlib.sha256("\n".join(layers + tensors).encode()).hexdigest()


def _code_differences(identity: RunIdentity, layers: str, folder: RunFolder) -> list[str]:
    stored = folder.identity()
    found = []
    if identity.model is not None and not _is_same_module(Fingerprint(**identity.model), layers, folder):
        found.append("its model differs")
    for name, digest in identity.parts.items():
        if stored is not None and stored.parts.get(name, digest) != digest:
            found.append(f"the code of its part {name} differs")
    return found


def _is_same_module(fingerprint: Fingerprint, layers: str, folder: RunFolder) -> bool:
    metadata = folder.metadata()
    # torch changes how it prints layers, so their settings can be compared within one version only.
    if metadata.versions["torch"] == versions()["torch"] and metadata.model_fingerprint != layers:
        return False
    stored = folder.identity()
    if stored is None or stored.model is None:
        return True
    return Fingerprint(**stored.model).matches(fingerprint)
