"""Whether the attacks of an audit were strong enough for the model. If they may not have been, the report says so."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_robust.attacks import BPDA, EOT, MORA, Attack, AutoAttack, Square
from lightning_robust.attacks.internal import nested_attacks
from lightning_robust.audit._sections.base import Findings, Row
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.torch_calls import Function

# A masking finding is answered if one of these ran in the worst case, or if that broke the samples which show it.
ANSWERS: dict[str, tuple[type[Attack], ...]] = {
    "only_one_step": (),
    "only_black_box": (),
    "only_members": (MORA,),
    "unbounded": (Square, AutoAttack, BPDA, EOT, MORA),
    # Every audit adapts to these.
    **dict.fromkeys(("zero_gradients", "saturated", "random_outputs"), (Attack,)),
}
AUTOATTACKS_SQUARE = "AutoAttack's Square"
TRIAGES_SQUARE = "Triage's Square"
_MOST_GAIN_OF_SQUARE = 0.002  # as in the published AutoAttack
_GRADIENT_CALLS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)

OPTIMISES_AT_TEST_TIME = (
    "The model takes gradients inside its forward pass, as a defence does that optimises at test time. Standard "
    "attacks overrate such a model, so the result may be too good. Judge it by an attack made for it, in extra_attacks."
)


def judge_masking(found: Mapping[str, str], surviving: set[str], attacks: Mapping[str, Attack], norm: str) -> Findings:
    """A note for each masking finding that was answered, and a doubt for each other.

    Args:
        found: What each failed check means, by its key.
        surviving: Those that still fail on the samples that survived the worst case.
        attacks: Those of the worst case.
        norm: Of the audit. A doubt names only attacks that work in it.
    """
    findings = Findings([], [])
    for check, meaning in found.items():
        kinds = tuple(kind for kind in ANSWERS.get(check, ()) if norm != "l1" or kind is not MORA)
        answers = [
            name for name, attack in attacks.items() if any(isinstance(a, kinds) for a in nested_attacks(attack))
        ]
        if answers or check not in surviving:
            answer = f"includes {answers[0]}" if answers else "broke those samples, or adapted to the cause"
            findings.notes.append(
                f"Masking check {check!r} failed and was answered. {meaning.partition('. ')[0].rstrip('.')}. That "
                f"raises no doubt, since the audit's own search {answer}."
            )
        else:
            such_as = f", such as {' or '.join(kind.__name__ for kind in kinds)}" if kinds else " that breaks them too"
            findings.doubts.append(
                f"Masking check {check!r}: {meaning} No adapted attack answered this, so the result may be too good. "
                f"Give extra_attacks one{such_as}."
            )
    return findings


def check_gain_of_square(records: list[Row], was_adapted: bool) -> list[str]:
    """What it broke had survived the white-box attacks. That is no surprise where the model gave them no gradient."""
    gained = sum(str(record["broken_by"]).startswith(AUTOATTACKS_SQUARE) for record in records)
    if not was_adapted:
        with_gradients = (record for record in records if not record.get("masking", {}).get("zero_gradients"))
        gained += sum(record["broken_by"] == TRIAGES_SQUARE for record in with_gradients)
    if gained <= _MOST_GAIN_OF_SQUARE * len(records):
        return []
    return [
        f"Square broke {gained:,} of {len(records):,} samples that every white-box attack missed, so gradients mislead "
        "those and the result may be too good. Give extra_attacks one made for this model, or a longer Square."
    ]


def optimises_at_test_time(probed: ProbedModel, x: Tensor) -> bool:
    with _GradientCalls() as calls:
        probed.forward(x)
    return calls.were_made


class _GradientCalls(TorchFunctionMode):
    were_made = False

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.were_made |= func in _GRADIENT_CALLS
        return func(*args, **(kwargs or {}))
