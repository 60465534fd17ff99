"""What a comparison means, in words."""

from lightning_robust.audit._intervals import CONFIDENCE
from lightning_robust.audit._report.formatting import as_p_value, as_points, counted, percent
from lightning_robust.audit._report.wording import class_name
from lightning_robust.audit._sections.base import Row

_MOST_CLASSES = 3


def direction(result: Row) -> int:
    """The sign of a significant difference, and otherwise 0."""
    if result["p_value"] >= 1 - CONFIDENCE:
        return 0
    return 1 if result["difference"] > 0 else -1


def results_of(content: Row) -> dict[str, Row]:
    """By title."""
    clean = {"Clean accuracy": content["clean"]} if content["clean"] else {}
    return clean | {content["wording"]["result"]: content["robust"]}


def verdict(result: Row) -> str:
    return {1: "B is higher", -1: "B is lower", 0: "No clear difference"}[direction(result)]


def failures_of(content: Row) -> list[str]:
    worse = {title: result for title, result in results_of(content).items() if direction(result) < 0}
    failures = [f"{title} is significantly lower in B: {_difference(result)}." for title, result in worse.items()]
    return failures + [f"B is in doubt. {doubt['text']}" for doubt in content["doubts"] if doubt["flatters"] == "b"]


def classes_that_moved(content: Row, sign: int) -> list[Row]:
    """Those whose number of robust samples rose or fell, by `sign`, the largest change first."""

    def change(entry: Row) -> int:
        return sign * (entry["robust"]["b"] - entry["robust"]["a"])

    return sorted((entry for entry in content["classes"] if change(entry) > 0), key=change, reverse=True)


def summary_of(content: Row) -> str:
    wording, robust = content["wording"], content["robust"]
    lines = [f"A: {content['a']['name']}", f"B: {content['b']['name']}"]
    if content["labels"] == "predicted":
        lines.append("The data has no labels, so this compares stability, not accuracy.")
    for title, result in results_of(content).items():
        shares = f"A {percent(result['a'], False)}, B {percent(result['b'], False)}"
        lines.append(f"{title}: {shares}. {verdict(result)}: {_difference(result)}")
    lines.append(f"  Against {wording['threat']}")
    if wording["own_attacks"]:
        lines.append(f"  Only your own attacks were tried: {'; '.join(wording['own_attacks'])}")
    lines.append(f"  B gained {counted(robust['gained'], 'sample')}, and lost {robust['lost']:,}")
    for sign, verb in ((-1, "fell"), (1, "rose")):
        if moved := classes_that_moved(content, sign)[:_MOST_CLASSES]:
            lines.append(f"  Classes that {verb} most: {'; '.join(_class(entry, content) for entry in moved)}")
    lines += [f"Doubt: {doubt['text']}" for doubt in content["doubts"]]
    lines += [f"Note: {note}" for note in content["notes"]]
    title = f"B minus A, on the same {counted(robust['a']['total'], 'sample')}, with 95% confidence intervals"
    return "\n  ".join([title, *lines])


def _difference(result: Row) -> str:
    difference, low, high = (as_points(result[key]) for key in ("difference", "low", "high"))
    return f"{difference} points ({low} to {high}), {as_p_value(result['p_value'])}"


def _class(entry: Row, content: Row) -> str:
    counts = entry["robust"]
    return f"{class_name(entry['label'], content['class_names'])} ({counts['a']} to {counts['b']} of {entry['total']})"
