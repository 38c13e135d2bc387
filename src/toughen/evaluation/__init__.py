"""From attacks to a figure that can be trusted."""

from toughen.evaluation.block_attack import BlockAttacker, blocks_of
from toughen.evaluation.diagnosis import diagnose
from toughen.evaluation.evaluator import Evaluator
from toughen.evaluation.fingerprint import attack_code_digest
from toughen.evaluation.masked_gradients import DIAGNOSED_IMAGES, adversary_engine
from toughen.evaluation.paired import Difference, paired_difference
from toughen.evaluation.preprocessing import Preprocessing
from toughen.evaluation.result import AttackResult, GateCheck, GateResult, Result, wilson_interval
from toughen.evaluation.setup import (
    EvaluationOptions,
    ModelOptions,
    build_engine,
    on_device,
    open_evaluator,
    open_model,
    require_known_keywords,
)
from toughen.evaluation.verdicts import CLEAN, ClassResult, ImageResult, image_digests
from toughen.evaluation.warnings import (
    ResultWarning,
    bypass_warning,
    collapse_warning,
    has_learned,
    is_constant,
    is_hardened,
    is_run_warning,
    loading_warnings,
    not_stored_warning,
    outside_threat_warning,
    overfitting_warning,
    run_warnings,
    short_run_warning,
    stored_warning,
    voids_figures,
    warning_to_store,
)

__all__ = [
    "CLEAN",
    "DIAGNOSED_IMAGES",
    "AttackResult",
    "BlockAttacker",
    "ClassResult",
    "Difference",
    "EvaluationOptions",
    "Evaluator",
    "GateCheck",
    "GateResult",
    "ImageResult",
    "ModelOptions",
    "Preprocessing",
    "Result",
    "ResultWarning",
    "adversary_engine",
    "attack_code_digest",
    "blocks_of",
    "build_engine",
    "bypass_warning",
    "collapse_warning",
    "diagnose",
    "has_learned",
    "image_digests",
    "is_constant",
    "is_hardened",
    "is_run_warning",
    "loading_warnings",
    "not_stored_warning",
    "on_device",
    "open_evaluator",
    "open_model",
    "outside_threat_warning",
    "overfitting_warning",
    "paired_difference",
    "require_known_keywords",
    "run_warnings",
    "short_run_warning",
    "stored_warning",
    "voids_figures",
    "warning_to_store",
    "wilson_interval",
]
