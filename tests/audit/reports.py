"""Reports with chosen outcomes, made from one real audit, for the tests of the pages and of `compare`."""

import functools
import json
import warnings

import torch

from lightning_robust.audit import Report, audit
from lightning_robust.audit._intervals import share
from lightning_robust.audit._sections.attack_accounts import _account
from tests.support import samples

ROBUST, FOOLED, WRONG = "RFW"


@functools.cache
def _real():
    x, y = samples(12)
    centres = torch.stack([x[y == label].mean(dim=0).flatten() for label in range(4)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = audit(lambda x: x.flatten(1) @ centres.T - centres.square().sum(1) / 2, [(x, y)], 0.1, progress=False)
    return json.dumps(report.to_dict() | {"doubts": [], "warnings": []})


def content(outcomes=None, classes=2, **changes):
    """`outcomes` has a letter for each sample. Their labels count through `classes`."""
    made = json.loads(_real())
    if outcomes is not None:
        made["samples"] = [_sample(index, index % classes, outcome) for index, outcome in enumerate(outcomes)]
        for key, outcome in (("clean_accuracy", "correct"), ("robust_accuracy", "robust")):
            made[key] = share(sample[outcome] for sample in made["samples"])
    made["settings"] |= changes.pop("settings", {})
    made["settings"]["space"] |= changes.pop("space", {})
    return made | changes


def report_of(outcomes=None, **changes):
    return Report(content(outcomes, **changes))


def _sample(index, label, outcome):
    return {
        "index": index,
        "input_hash": f"input {index}",
        "label": label,
        "prediction": label if outcome != WRONG else int(not label),
        "correct": outcome != WRONG,
        "robust": outcome == ROBUST,
        "broken_by": {ROBUST: None, FOOLED: "Triage", WRONG: "clean"}[outcome],
    }


def _as_recorded(attack):
    return {"settings": str(attack), **({"threats": [None]} if isinstance(attack, str) else _account(attack))}


def with_attacks(made, own=None, extra=None, own_threat=False):
    """Both map names to attacks, or to what a report writes of them."""
    turns = made["parts"]["attacks"]["turns"]
    named = (own or {}) | {f"Extra: {name}": attack for name, attack in (extra or {}).items()}
    added = [turns[-1] | {"name": name, **_as_recorded(attack)} for name, attack in named.items()]
    turns[:] = added if own else turns + added
    made["settings"] |= {"attacks": own and list(own), "own_threat": own_threat}
    return made
