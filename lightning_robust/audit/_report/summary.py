"""A report in a few lines of text."""

from lightning_robust.audit._report.formatting import as_number, counted, percent, score
from lightning_robust.audit._report.wording import (
    METRIC_TITLES,
    SECTION_TITLES,
    own_attacks,
    terms_of,
    threat_of,
    transforms_of,
)
from lightning_robust.audit._sections.base import Row

_MOST_VALUES_SHOWN = 12


def summary_of(report: Row) -> str:
    is_classifier = report["task"] == "classification"
    lines = _of_a_classifier(report) if is_classifier else _of_metrics(report)
    lines += map(_of_an_extra_metric, report["extra_metrics"])
    if kept := report["adversarial"]:
        lines.append(f"Saved in the folder adversarial: {counted(kept['count'], 'adversarial input')}")
    if report["run"]["resumed_outcomes"]:
        lines.append("It resumed an earlier run.")
    skipped = {SECTION_TITLES[name].lower(): reason for name, reason in report["skipped"].items()}
    if not is_classifier:
        lines += [f"Skipped {title}: {reason}" for title, reason in skipped.items()]
    elif skipped:
        lines.append(f"Skipped: {', '.join(skipped)}")
    lines += [f"{'Doubt' if text in report['doubts'] else 'Note'}: {text}" for text in report["warnings"]]
    samples = counted(len(report["samples"]), "sample")
    title = f"{report['name']}: {report['settings']['preset']} audit of {samples}, with 95% confidence intervals"
    return "\n  ".join([title, *lines])


def _of_a_classifier(report: Row) -> list[str]:
    has_labels = report["labels"] != "predicted"
    lines = [
        f"Clean accuracy: {percent(report['clean_accuracy'])}"
        if has_labels
        else "The data has no labels, so this measures stability, not accuracy: whether the model keeps its answer.",
        f"{terms_of(report).result}: {percent(report['robust_accuracy'])}",
        *_of_the_threat(report),
    ]
    if geometric := report["parts"].get("geometric"):
        total, (safe, unsafe) = geometric["safe"]["total"], ("Safe", "Unsafe") if has_labels else ("Stable", "Unstable")
        of_some = f", of {counted(total, 'sample')}" if total < len(report["samples"]) else ""
        lines.append(f"{safe} under {transforms_of(geometric)}, not proved: {percent(geometric['safe'])}{of_some}")
        failed, unknown = (percent(geometric[verdict], interval=False) for verdict in ("unsafe", "unknown"))
        lines.append(f"  {unsafe}: {failed}. Undecided, and not counted as {safe.lower()}: {unknown}")
    return lines


def _of_metrics(report: Row) -> list[str]:
    attacks = [attack["name"] for attack in report["parts"]["attacks"]["turns"]]
    lines = [f"{report['task'].capitalize()}, under the worst of {', '.join(attacks)}", *_of_the_threat(report)]
    for name, sides in report["metrics"].items():
        lines.append(f"{METRIC_TITLES[name]}: " + ", ".join(f"{side} {score(sides[side], name)}" for side in sides))
    if report["task"] == "segmentation" and report["settings"]["preset"] == "quick" and not own_attacks(report):
        lines.append("A quick audit cuts SEA short, which weakens it. Publish only the result of a thorough one.")
    return lines


def _of_the_threat(report: Row) -> list[str]:
    lines = [f"  Against {threat_of(report)}"]
    if attacks := own_attacks(report):
        lines.append(f"  Only your own attacks were tried: {'; '.join(attacks)}")
    return lines


def _of_an_extra_metric(metric: Row) -> str:
    values = [f"{key} {as_number(value)}".lstrip() for key, value in metric["values"].items()]
    if (left_out := len(values) - _MOST_VALUES_SHOWN) > 0:
        values[_MOST_VALUES_SHOWN:] = [f"and {left_out:,} more in the report"]
    return f"{metric['name']}, without an interval: {', '.join(values)}"
