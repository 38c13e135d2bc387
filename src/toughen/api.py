"""The public functions. Pixels are (n, channels, height, width) in [0, 1], and radii are in those units."""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from toughen import training
from toughen.attacks import parse_attack, parse_attacks
from toughen.data import Data, ImageSet, Profile, from_arrays, open_split
from toughen.engine import Engine, EngineSettings, own_autograd, resolve_device, reusing_memory
from toughen.errors import ToughenError
from toughen.evaluation import Result, assess, block_size, craft
from toughen.runs import RunFolder
from toughen.settings import flatten
from toughen.threats import Threat, norm_name
from toughen.training import Run

__all__ = ["Result", "Run", "Threat", "ToughenError", "attack", "evaluate", "load", "train"]

DEFAULT_ATTACKS = ("pgd-20", "cw-20")
Location = str | PathLike[str]


def train(
    model: nn.Module | str | None = None,
    data: Data | None = None,
    *,
    method: str | None = None,
    threat: Threat | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    validation: float | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    out: Location | None = None,
    recipe: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    **more: Any,
) -> Run:
    """Train a named model, or a copy of a module, and return it as `run.model`.

    Whatever is left out comes from the recipe, or else suits the data. Any other setting is a keyword
    (`limit=1000`, `faat={"weight": 0.003}`) or goes in `settings` under its dotted name, as with `--set`.
    With `out`, the run is stored there, and the same call resumes it.
    """
    flags = {"method": method, "epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    flags |= {"validation": validation, "device": None if device is None else str(device)}
    if threat is not None:
        flags |= {"norm": _checked(threat).norm, "eps": threat.eps}
    overrides = flags | flatten(more) | flatten(settings or {})
    return training.train(model, data, overrides, recipe, out, progress)


def load(
    run: Location, model: nn.Module | str | None = None, *, checkpoint: str = "best", device: str = "cpu"
) -> nn.Module:
    """A run's model, in eval mode: pixels in, logits out.

    A run of the user's own module needs `model`: that module, which is copied, or "file.py:factory".
    """
    with own_autograd():
        return training.restore(RunFolder.existing(run), model, checkpoint).to(resolve_device(device))


def evaluate(
    subject: nn.Module | Run | Location,
    data: Data | None = None,
    *,
    attacks: str | Sequence[str] = DEFAULT_ATTACKS,
    threat: Threat | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    seed: int = 0,
    limit: int | None = None,
    device: str | None = None,
    model: nn.Module | str | None = None,
    checkpoint: str = "best",
    engine: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Result:
    """Attack a module, a `Run` or a run folder on the test split of `data`, or on all of given arrays.

    A run supplies its own data, threat and image size. `norm` and `eps` change one half of the threat.
    `model` and `checkpoint` are as in `load`. A module is attacked on its own device unless one is named.
    """
    chosen, settings = parse_attacks(attacks), EngineSettings.parse(engine or {}, "engine.")
    if limit is not None and limit < 1:
        raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
    config: dict[str, Any] = {}
    class_names = None
    if isinstance(subject, str | PathLike):
        folder = RunFolder.existing(subject)
        module = load(subject, model, checkpoint=checkpoint, device=device or "auto")
        config, class_names = folder.config(), tuple(folder.facts().class_names or ())
    elif isinstance(subject, Run):
        module, config, class_names = subject.model, subject.config.tables(), subject.class_names
    else:
        module = subject
    if threat is not None:
        norm, eps = norm or _checked(threat).norm, threat.eps if eps is None else eps
    norm = norm_name(norm or config.get("norm", "linf"))
    if eps is None and norm == config.get("norm"):
        eps = config["eps"]
    threat = None if eps is None else Threat(norm, eps)
    if data is None and "data" not in config:
        raise ToughenError("The model does not know where its test images are; name them with --data.")
    with own_autograd(), reusing_memory():
        source = config["data"] if data is None else data
        images = open_split(source, "test", limit, config.get("image_size")).relabelled(class_names)
        threat = threat or Profile.of(images).threat(norm)
        return assess(_engine(module, images, settings, device), images, chosen, threat, seed, progress)


def attack(
    model: nn.Module,
    x: Any,
    y: Any,
    name: str = "pgd-20",
    *,
    threat: Threat | None = None,
    seed: int = 0,
    device: str | None = None,
    engine: Mapping[str, Any] | None = None,
) -> Tensor:
    """Adversarial versions of the images `x` with labels `y`: floats, in the shape and on the device of `x`."""
    chosen, settings = parse_attack(name), EngineSettings.parse(engine or {}, "engine.")
    with own_autograd(), reusing_memory():
        images = from_arrays(x, y)
        threat = Profile.of(images).threat("linf") if threat is None else _checked(threat)
        found = craft(_engine(model, images, settings, device), images, chosen, threat, seed)
    return found.reshape(getattr(x, "shape", found.shape))


def _checked(threat: object) -> Threat:
    if not isinstance(threat, Threat):
        raise ToughenError(f"The threat is {threat!r}; write it like toughen.Threat('linf', 8 / 255).")
    return threat


def _engine(module: object, images: ImageSet, settings: EngineSettings, device: str | None) -> Engine:
    if not isinstance(module, nn.Module):
        raise ToughenError(f"The model is a {type(module).__name__}; pass a torch.nn.Module.")
    home = next(chain(module.parameters(), module.buffers()), images.images).device
    target = resolve_device(device or home)
    if target != home:
        module = copy.deepcopy(module).to(target)
    return Engine(module, images[: block_size(images)].to(target).pixels(), settings, 100 * len(images))
