"""Whether two audits asked the same question, and tried equally hard to answer it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_robust.audit._comparison.attack_settings import is_a_function, without_normalisation, without_settings
from lightning_robust.audit._comparison.pairing import Pairing
from lightning_robust.audit._report.formatting import as_percent, briefly, counted, radius
from lightning_robust.audit._sections.base import Row
from lightning_robust.audit._settings import EXTRA

# Their attacks count against robust accuracy, or put it in doubt.
_SECTIONS_THAT_ATTACK = ("curve", "masking")
_ON_MEMBERS = ("MORA", "SummedLogits")  # a quick audit adds one if it is told where the members are
_INCIDENTAL = ("seed", "tuned")  # to an attack's strength
_COLLAPSE = 0.2  # how much more often B may give its commonest answer than A does
_TOLERANCE = 1e-6  # 8/255 may have been through float32, or been typed as a decimal


class Remark(NamedTuple):
    text: str
    flatters: Literal["a", "b", None] = None
    """Whose result may be too good, which makes this a doubt."""


def require_comparable(a: Row, b: Row) -> None:
    for side, report in (("A", a), ("B", b)):
        if report["task"] != "classification":
            raise ValueError(
                f"{side} is an audit of {report['task']}, and compare takes only classifiers, where each sample is "
                "right or wrong. Set the two reports' metrics side by side."
            )
    if a["labels"] != b["labels"]:
        without, other = "AB" if a["labels"] == "predicted" else "BA"
        raise ValueError(
            f"{without} had no labels and measures stability, while {other} measures accuracy. Audit both models on "
            "the same labelled data."
        )
    if not (a["settings"]["own_threat"] and b["settings"]["own_threat"]):  # whose attacks say it all
        _require_the_same_threat(a["settings"], b["settings"])
    _require_the_same_attacks(a, b)


def _require_the_same_threat(a: Row, b: Row) -> None:
    def refuse(setting: str, of_a: str, of_b: str) -> None:
        raise ValueError(
            f"A and B faced other threats: A has {setting} {of_a}, and B has {of_b}. Audit both with the same "
            f"{setting}."
        )

    if a["norm"] != b["norm"]:
        refuse("norm", a["norm"], b["norm"])
    if not _agree(a["eps"], b["eps"]):
        refuse("eps", *(briefly(eps) if isinstance(eps, list) else _exactly(eps) for eps in (a["eps"], b["eps"])))
    bounds = [settings["space"]["bounds"] or [None, None] for settings in (a, b)]
    if not all(map(_agree, *bounds)):
        refuse("bounds", *(f"{briefly(low)} to {briefly(high)}" for low, high in bounds))
    if not _agree(a["space"].get("mask", True), b["space"].get("mask", True)):
        refuse("mask", *(briefly(settings["space"].get("mask")) for settings in (a, b)))


def _exactly(eps: float) -> str:
    return radius(eps) if "/" in radius(eps) else f"{eps:.7g}"


def _agree(one: Any, other: Any) -> bool:
    """Numbers or lists of them, with `None` for infinity."""
    try:
        return np.allclose(np.array(one, float), np.array(other, float), _TOLERANCE, 0, equal_nan=True)
    except ValueError:  # their shapes differ
        return False


def _require_the_same_attacks(a: Row, b: Row) -> None:
    """B may have more extra attacks, since a doubt about a defence asks for one that is made for it."""
    presets = a["settings"]["preset"], b["settings"]["preset"]
    if presets[0] != presets[1]:
        raise ValueError(
            f"A is a {presets[0]} audit, and B a {presets[1]} one, so the weaker attacks would flatter "
            f"{'A' if presets[0] == 'quick' else 'B'}. Audit both with the same preset."
        )
    own_a, own_b = _own_attacks(a), _own_attacks(b)
    if own_a != own_b:
        of_a, of_b = ("; ".join(own) or "the audit's default attacks" for own in (own_a, own_b))
        raise ValueError(f"A and B faced other attacks: A faced {of_a}, and B {of_b}. Give both the same attacks=.")
    if missing := _lacks_extra_attacks(b, a):
        raise ValueError(
            f"Only A faced the extra attack {missing[0]}, which would flatter B. Give B's audit the same extra_attacks."
        )
    for side, report, other in (("A", a, b), ("B", b, a)):
        if skipped := [name for name in _lacks_sections(report, other) if name in report["settings"]["skip"]]:
            raise ValueError(
                f"Only {side} skipped the section {skipped[0]!r}, whose attacks can find errors, so {side} would be "
                "flattered. Audit both with the same skip."
            )


def _own_attacks(report: Row) -> list[str]:
    names = report["settings"]["attacks"] or ()
    return sorted({_essence(turn) for turn in report["parts"]["attacks"]["turns"] if turn["name"] in names})


def _lacks_extra_attacks(report: Row, other: Row) -> list[str]:
    own, others = (
        {_essence(turn) for turn in each["parts"]["attacks"]["turns"] if turn["name"].startswith(EXTRA)}
        for each in (report, other)
    )
    return sorted(others - own)


def _essence(turn: Row) -> str:
    """What two attacks that are the same have in common. All lambdas look alike, so their given names count too."""
    if is_a_function(turn):
        return f"{turn['name'].removeprefix(EXTRA)} {turn['settings'].removeprefix('_FunctionAttack')}"
    return without_settings(without_normalisation(turn["settings"]), _INCIDENTAL)


def _changed_unseen(a: Row, b: Row) -> list[str]:
    """A's attacks of which B has only look-alikes, with other fingerprints. Older reports have none."""
    of_a, of_b = ([turn for turn in each["parts"]["attacks"]["turns"] if turn.get("fingerprint")] for each in (a, b))
    alike = ((turn, [other["fingerprint"] for other in of_b if _essence(other) == _essence(turn)]) for turn in of_a)
    return [turn["name"] for turn, prints in alike if prints and turn["fingerprint"] not in prints]


def _lacks_sections(report: Row, other: Row) -> list[str]:
    return [name for name in _SECTIONS_THAT_ATTACK if name in other["parts"] and name not in report["parts"]]


def remarks_on(a: Row, b: Row, pairing: Pairing) -> list[Remark]:
    """What a reader has to know of a pair that was not refused."""
    remarks = [Remark(f"B's audit: {doubt}", "b") for doubt in b["doubts"]]
    remarks += [Remark(f"A's audit: {doubt}", "a") for doubt in a["doubts"]]
    remarks += [*_on_attacks(a, b), *_on_samples(a, b, pairing)]
    return remarks + (_on_stability(pairing) if a["labels"] == "predicted" else [])


def _on_attacks(a: Row, b: Row) -> Iterator[Remark]:
    if _has_older_attacks(a) and _has_older_attacks(b):
        yield Remark("Both audits ran the weaker attacks of an older release, so new ones may give lower results.")
    if names := ", ".join(turn["name"] for turn in a["parts"]["attacks"]["turns"] if is_a_function(turn)):
        yield Remark(f"A function is known only by its name. Check that both audits ran the same: {names}.")
    for name in _changed_unseen(a, b):
        # No refusal, since what changed may be a mere counter.
        yield Remark(f"The attack {name!r} held other numbers or another surrogate for B, so it may be weaker.", "b")
    sides: tuple[tuple[Literal["a", "b"], Row, Row], ...] = (("a", a, b), ("b", b, a))
    for side, report, other in sides:
        name = side.upper()
        flattered = f"so the difference may favour {name}"
        if _has_older_attacks(report) and not _has_older_attacks(other):
            text = f"Only {name} faced the weaker attacks of an older release, {flattered}. Audit {name} again."
            yield Remark(text, side)
        for attack in _lacks_extra_attacks(report, other):
            yield Remark(f"{name} did not face the extra attack {attack}, {flattered}.", side)
        only_there = [attack for attack in _ON_MEMBERS if attack in _names(other) and attack not in _names(report)]
        if only_there and other["settings"]["members"] and "transfer" in report["parts"]:
            text = f"Both models have members, but only {'AB'.replace(name, '')}'s were attacked by {only_there[0]}"
            yield Remark(f"{text}, {flattered}. Give both audits members=.", side)
        for section in _lacks_sections(report, other):
            reason = report["skipped"].get(section, "")
            yield Remark(f"{name} did not face the attacks of the section {section!r}, {flattered}. {reason}", side)


def _has_older_attacks(report: Row) -> bool:
    return not report["settings"]["attacks"] and "Triage" not in _names(report)


def _names(report: Row) -> list[str]:
    return [turn["name"] for turn in report["parts"]["attacks"]["turns"]]


def _on_samples(a: Row, b: Row, pairing: Pairing) -> Iterator[Remark]:
    if pairing.key == "index":
        yield Remark(
            "A report of an older release has no hashes of its inputs, so the samples were matched by their index, "
            "their label and the pictures that both reports hold. Check that both audits read the same data."
        )
        sources = a["details"].get("Data"), b["details"].get("Data")
        if all(sources) and sources[0] != sources[1]:
            yield Remark(f"The reports describe their data differently. A: {sources[0]}. B: {sources[1]}.")
    elif count := sum(one.get("input_hash") != other.get("input_hash") for one, other in pairing.pairs):
        text = (
            f"The files are the same, but {count:,} were prepared differently for A and B, as by another size or crop."
        )
        if (norm := a["settings"]["norm"]) == "linf":
            yield Remark(text)
        else:
            yield Remark(f"{text} In {norm}, the same eps is a weaker threat to a larger image. Use one size.", "b")


def _on_stability(pairing: Pairing) -> list[Remark]:
    differ = sum(one["label"] != other["label"] for one, other in pairing.pairs)
    remarks = [Remark(f"Without an attack, the two models give different answers on {counted(differ, 'sample')}.")]
    sides = zip(*pairing.pairs, strict=True)
    of_a, of_b = (max(Counter(sample["label"] for sample in side).values()) / len(pairing.pairs) for side in sides)
    if of_b == 1 > of_a or of_b - of_a > _COLLAPSE:
        found = f"B gives {as_percent(of_b)} of the samples the same answer, and A at most {as_percent(of_a)}"
        remarks.append(Remark(f"{found}. A model that ignores its input is stable.", "b"))
    return remarks
