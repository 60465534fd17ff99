"""What a comparison finds, as the plain values of comparison.json."""

from collections import defaultdict

from lightning_robust import __version__
from lightning_robust.audit._comparison.conditions import remarks_on, require_comparable
from lightning_robust.audit._comparison.pairing import Pair, pair_samples
from lightning_robust.audit._intervals import CONFIDENCE, paired_difference, share
from lightning_robust.audit._report.wording import own_attacks, terms_of, threat_of
from lightning_robust.audit._sections.base import Row

FORMAT_VERSION = 1
_OUTCOME = ("index", "prediction", "correct", "robust", "broken_by")


def content_of(a: Row, b: Row) -> Row:
    require_comparable(a, b)
    pairing = pair_samples(a, b)
    pairs, remarks = pairing.pairs, remarks_on(a, b, pairing)
    # B's names fit A's labels only if both number the classes alike.
    are_alike = all(one["label"] == other["label"] for one, other in pairs)
    names = a["class_names"] or (b["class_names"] if are_alike else None)
    return {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "a": _audit(a),
        "b": _audit(b),
        "labels": a["labels"],
        "settings": {key: a["settings"][key] for key in ("eps", "norm", "preset", "attacks", "own_threat")},
        "wording": {"threat": threat_of(a), "own_attacks": own_attacks(a), **terms_of(a)._asdict()},
        "confidence": CONFIDENCE,
        "paired_by": pairing.key,
        "robust": _paired(pairs, "robust"),
        "clean": _paired(pairs, "correct") if a["labels"] == "given" else None,
        "doubts": [{"text": text.strip(), "flatters": side} for text, side in remarks if side],
        "notes": [text for text, side in remarks if not side],
        "class_names": names,
        "classes": _classes(pairs),
        "changed": [_change(*pair) for pair in pairs if any(pair[0][k] != pair[1][k] for k in ("correct", "robust"))],
    }


def _audit(report: Row) -> Row:
    facts = {key: report[key] for key in ("name", "model", "details", "class_names")}
    return facts | {
        "finished": report["run"]["finished"],
        "attacks": [{key: turn[key] for key in ("name", "settings")} for turn in report["parts"]["attacks"]["turns"]],
        "curve": report["parts"].get("curve", {}).get("points"),
    }


def _paired(pairs: list[Pair], outcome: str) -> Row:
    counts = _counts(pairs, outcome)
    shares = {side: share(pair[place][outcome] for pair in pairs) for place, side in enumerate("ab")}
    return counts | shares | paired_difference(counts["gained"], counts["lost"], len(pairs))


def _counts(pairs: list[Pair], outcome: str) -> Row:
    return {
        "a": sum(one[outcome] for one, _ in pairs),
        "b": sum(other[outcome] for _, other in pairs),
        "gained": sum(other[outcome] and not one[outcome] for one, other in pairs),
        "lost": sum(one[outcome] and not other[outcome] for one, other in pairs),
    }


def _classes(pairs: list[Pair]) -> list[Row]:
    by_class = defaultdict(list)
    for pair in pairs:
        by_class[pair[0]["label"]].append(pair)
    return [
        {"label": label, "total": len(own), "robust": _counts(own, "robust"), "clean": _counts(own, "correct")}
        for label, own in sorted(by_class.items())
    ]


def _change(one: Row, other: Row) -> Row:
    outcomes = {side: {key: sample[key] for key in _OUTCOME} for side, sample in (("a", one), ("b", other))}
    return {"label": one["label"], "name": one.get("name", other.get("name")), **outcomes}
