"""An attack for a training loop of the user's own: built once, and called on every batch."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from toughen.attacks import Attack, AttackSpec
from toughen.data import CropAndFlip, ImageSet, to_pixels
from toughen.engine import Engine, EngineSettings, TrainingForward
from toughen.evaluation import BlockAttacker, adversary_engine, diagnose, outside_threat_warning
from toughen.methods import Batch, Context, Meter, Method
from toughen.models import as_labels, likeliest_classes
from toughen.threats import Threat
from toughen.training.attacker_spec import parse_attacker
from toughen.utils.compiler import never_traced
from toughen.utils.errors import ToughenError
from toughen.utils.modules import buffers_kept, own_autograd, unwrapped
from toughen.utils.random import derive_seed, fresh_seed, seeded

log = logging.getLogger("toughen")

# The loop's length is unknown. By counting on only this share of the work so far, a loop that ends soon after
# compiling loses little.
_SHARE_OF_WORK_TO_COME = 0.5
_ROUNDING = 1e-4  # as mixup and resizing leave it


@dataclass(frozen=True)
class _Prepared:
    """What an attacker has found out about its model. It holds while the batches and parameters stay alike."""

    search: Method | Attack
    engine: Engine
    tie_ranges: tuple[tuple[float, float], ...]
    generator: torch.Generator
    image_shape: torch.Size
    parameters: list[nn.Parameter]
    dtypes: list[torch.dtype]
    batch_size: int
    passes_an_image: float

    def suits(self, x: Tensor, parameters: list[nn.Parameter]) -> bool:
        if (x.device, x.shape[1:]) != (self.engine.device, self.image_shape):
            return False
        has_same_dtypes = [parameter.dtype for parameter in parameters] == self.dtypes
        return has_same_dtypes and list(map(id, parameters)) == list(map(id, self.parameters))


class Attacker:
    """Makes adversarial images for a model whose weights change between calls.

    The model is inspected at the first call, so it may still be moved after this is built. Its mode, its
    statistics and its gradients are left as they were.

    Args:
        model: The classifier, which takes pixels in [0, 1]. It may be wrapped in DistributedDataParallel.
        attack: A training adversary, such as "pgd-10", "fat:tau=1", "nfgsm" or "trades" (PGD on the KL
            divergence), or anything that `toughen.attack` takes, such as "apgd-ce-10".
        threat: A norm, a patch or a rotation, with its size. The other threats take only "cascade".
        seed: Fixes the random draws of all calls. By default each attacker has draws of its own.
        engine: The `engine.*` settings, without that prefix.
    """

    def __init__(
        self,
        model: nn.Module,
        attack: AttackSpec = "pgd-10",
        *,
        threat: Threat,
        seed: int | None = None,
        engine: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ToughenError(f"The model is a {type(model).__name__}; pass a torch.nn.Module.")
        if not isinstance(threat, Threat):
            raise ToughenError(f'The threat is {threat!r}; pass one such as toughen.Threat("linf", 8 / 255).')
        self.model = model
        self.threat = threat
        parse_attacker(attack, threat)  # a mistake shows now, and not in the first batch
        self._spec = attack
        self._settings = EngineSettings.parse(engine or {}, "engine.")
        self._seed = fresh_seed() if seed is None else seed
        self._calls = 0
        self._calls_by_batch_size: Counter[int] = Counter()
        self._has_warned = False
        self._prepared: _Prepared | None = None

    @never_traced
    def __call__(self, x: Tensor, y: Tensor, *, progress: float = 0.0, radius: float = 1.0) -> Tensor:
        """Return adversarial versions of `x`, detached, in at least float32.

        Args:
            x: Images in [0, 1], of shape (n, channels, height, width), on the model's device.
            y: A class for each image, or a row of probabilities as mixup makes them. A binary model also takes
                the targets of binary cross-entropy.
            progress: The share of the training that is done. `fat` and `dat` have schedules that follow it.
            radius: The share of the threat's radius to use, for a warm-up.
        """
        with own_autograd(), torch.autocast(x.device.type, enabled=False):
            x, y = _as_batch(x, y)
            prepared = self._prepare(x, y)
            y = as_labels(y, prepared.engine.classes)
            # Each rank has its own draws, also where all were given one seed.
            key = (self._seed, self._calls, distributed.get_rank() if distributed.is_initialized() else 0)
            prepared.generator.manual_seed(derive_seed(*key))
            self._calls += 1
            threat = self.threat.scaled(radius)
            search = prepared.search
            passes_so_far = self._calls * prepared.batch_size * prepared.passes_an_image
            engine = prepared.engine.expecting(_SHARE_OF_WORK_TO_COME * passes_so_far)
            with engine.pinned(), seeded(x.device, *key, "model"):
                if isinstance(search, Attack):
                    attacker = BlockAttacker(engine, None, threat, derive_seed(*key), prepared.tie_ranges)
                    state = attacker.run(search, x, likeliest_classes(y), prepared.generator, stop_early=False)
                    self._warn_once(outside_threat_warning({search.name: state.outside_threat}))
                    return state.found
                batch = _training_batch(x, y, progress)
                return search.adversary.perturb(batch, engine, search.objective, threat)

    def state_dict(self) -> dict[str, int]:
        """Return what a resumed loop needs to make the same random draws."""
        return {"seed": self._seed, "calls": self._calls}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Go on from what `state_dict` returned."""
        self._seed = state["seed"]
        self._calls = state["calls"]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was prepared, so that a module that holds its attacker can be copied and pickled."""
        return vars(self) | {"_prepared": None}

    def _warn_once(self, warning: str | None) -> None:
        if warning is not None and not self._has_warned:
            self._has_warned = True
            log.warning("Warning: %s The clean images are returned in their place.", warning)

    def _prepare(self, x: Tensor, y: Tensor) -> _Prepared:
        parameters = list(self.model.parameters())
        calls = self._calls_by_batch_size
        calls[len(x)] += 1
        # The engine compiles the batch size that it is built with, and the first batch may have been an odd one.
        if self._prepared is not None and calls[len(x)] > 2 * calls[self._prepared.batch_size]:
            self._prepared = None
        if self._prepared is None or not self._prepared.suits(x, parameters):
            _require_pixels(x)
            self._prepared = self._inspect(x, y, parameters)
        elif x.is_cpu:  # on a GPU, the host would have to wait
            _require_pixels(x)
        return self._prepared

    def _inspect(self, x: Tensor, y: Tensor, parameters: list[nn.Parameter]) -> _Prepared:
        """Build the engine, with the remedies that the model needs against masked gradients."""
        if parameters and parameters[0].device != x.device:
            raise ToughenError(f"The images are on {x.device}, but the model on {parameters[0].device}; move them.")
        module = unwrapped(self.model)
        threat = self.threat
        search = parse_attacker(self._spec, threat)
        threat.require_smaller_than(x.shape[1:])
        generator = torch.Generator(x.device)
        tie_ranges: tuple[tuple[float, float], ...] = ()
        with buffers_kept(module), seeded(x.device, "diagnose"):
            engine = Engine(module, x, self._settings)
            y = as_labels(y, engine.classes)
            _require_probabilities(y)
            images = ImageSet(x, likeliest_classes(y))
            images.require_labels_below(engine.classes)
            if isinstance(search, Attack):
                diagnosis = diagnose(engine, images, threat)
                engine = diagnosis.engine
                tie_ranges = diagnosis.tie_ranges
                if not search.is_thorough:  # a thorough attack is there to measure, and int8 could cost it an image
                    engine = engine.using(int8=True).precise_enough_for(threat)
            elif search.adversary.attacks and threat.eps > 0:
                engine = adversary_engine(engine, images, threat)
        if isinstance(search, Method):
            context = Context(module, engine.classes, threat, engine.probe, None, 0, 0, _no_tuning, generator)
            for part in search.parts:
                part.context = context
        dtypes = [parameter.dtype for parameter in parameters]
        passes = search.expected_passes(threat) if isinstance(search, Attack) else search.adversary.attack_passes
        return _Prepared(search, engine, tie_ranges, generator, x.shape[1:], parameters, dtypes, len(x), passes)


def _no_tuning(module: nn.Module) -> TrainingForward:
    raise ToughenError("An adversary that trains a network of its own needs toughen.train.")


def _as_batch(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return copies that autograd can use even under inference mode, with float pixels and on one device."""
    if x.dim() != 4 or len(x) == 0:
        raise ToughenError(f"The images have shape {tuple(x.shape)}; give (images, channels, height, width).")
    x = to_pixels(x.detach().clone(), torch.promote_types(x.dtype, torch.float32))
    y = torch.as_tensor(y).detach().to(x.device, copy=True)
    if y.shape[:1] != x.shape[:1]:
        raise ToughenError(f"The labels have shape {tuple(y.shape)} for {len(x)} images; give one for each image.")
    return x, y.to(x.dtype) if y.is_floating_point() else y


def _require_pixels(x: Tensor) -> None:
    least, greatest = (float(bound) for bound in x.aminmax())
    if not -_ROUNDING <= least <= greatest <= 1 + _ROUNDING:
        raise ToughenError(
            f"The pixels run from {least:.3g} to {greatest:.3g}, not within [0, 1]; "
            "move the normalisation from the data into the model."
        )


def _require_probabilities(y: Tensor) -> None:
    if y.is_floating_point() and not (y >= -_ROUNDING).all():
        raise ToughenError("The labels are floats, but no probabilities; give each image's class as an integer.")


def _training_batch(x: Tensor, y: Tensor, progress: float) -> Batch:
    rows = torch.arange(len(x), device=x.device)
    whole_image = CropAndFlip(0, rows.new_zeros(2, len(x)), None)
    return Batch(
        rows, whole_image, x, likeliest_classes(y), progress, Meter(), soft_labels=y if y.dim() == 2 else None
    )
