"""What the other packages of this library use beyond the public names. None of it is public."""

from lightning_robust.attacks._base import (
    AttackFunction,
    Outcome,
    check_inputs,
    nested_attacks,
    speculate_on,
    takes_gradient_transforms,
    takes_slabs,
    threat_model_of,
)
from lightning_robust.attacks._checks import (
    check_for_evaluation,
    evaluation_attack,
    require_misclassification,
    require_verdicts,
    untargeted_attack,
)
from lightning_robust.attacks._diagnostics.clever import CleverEstimator
from lightning_robust.attacks._diagnostics.masking import (
    direct_signs,
    may_index_by_fixed_features,
    member_attack,
    unbounded_radius,
    weaker_attacks,
    without_limit,
)
from lightning_robust.attacks._diagnostics.overfitting import (
    COMPARISON_SHAPE,
    Accuracies,
    Losses,
    OverfittingRule,
    compare_attacks,
    read_comparison,
)
from lightning_robust.attacks._divergence import DivergencePGD, kl_divergence
from lightning_robust.attacks._ensemble.member_tap import is_ensemble
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._loop import ActiveSamples, StepRule, last_iterate
from lightning_robust.attacks._noisy_fgsm import NoisyFGSM
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._task_needs import names_its_task, needs_classes
from lightning_robust.attacks._weight_perturbation import weight_perturbation
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.attacks._wrappers.bpda import as_seen_by
from lightning_robust.attacks._wrappers.follow_up import FollowedUp, following_up
from lightning_robust.attacks._wrappers.transfer import has_sharded_surrogate
from lightning_robust.attacks._wrappers.worst_case import by_name
