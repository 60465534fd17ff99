"""A report in a few lines of text."""

from lightning_robust.audit._report.page import METRIC_TITLES, masked, percent, radius, score
from lightning_robust.audit._sections.base import Row


def summary_of(report: Row) -> str:
    settings, is_classifier = report["settings"], report["task"] == "classification"
    threat = f"{settings['norm']} {radius(settings['eps'])}{masked(settings)}"
    lines = _of_a_classifier(report, threat) if is_classifier else _of_metrics(report, threat)
    if report["run"]["resumed_outcomes"]:
        lines.append("It resumed an earlier run.")
    if not is_classifier:
        lines += [f"Skipped {name}: {reason}" for name, reason in report["skipped"].items()]
    elif report["skipped"]:
        lines.append(f"Skipped: {', '.join(report['skipped'])}")
    lines += [f"{'Doubt' if text in report['doubts'] else 'Note'}: {text}" for text in report["warnings"]]
    title = f"{report['name']}: {settings['preset']} audit of {len(report['samples']):,} samples, with 95% intervals"
    return "\n  ".join([title, *lines])


def _of_a_classifier(report: Row, threat: str) -> list[str]:
    lines = [
        f"Clean accuracy: {percent(report['clean_accuracy'])}",
        f"Robust accuracy, {threat}: {percent(report['robust_accuracy'])}",
    ]
    if geometric := report["parts"].get("geometric"):
        lines.append(f"Safe under {geometric['transform']}, not proved: {percent(geometric['safe'])}")
        unsafe, unknown = (percent(geometric[verdict], interval=False) for verdict in ("unsafe", "unknown"))
        lines.append(f"  Unsafe: {unsafe}. Undecided, and not counted as safe: {unknown}")
    return lines


def _of_metrics(report: Row, threat: str) -> list[str]:
    attacks = [attack["name"] for attack in report["parts"]["attacks"]["turns"]]
    lines = [f"{report['task'].capitalize()}, within {threat}: the worst of {', '.join(attacks)}"]
    for name, sides in report["metrics"].items():
        lines.append(f"{METRIC_TITLES[name]}: " + ", ".join(f"{side} {score(sides[side], name)}" for side in sides))
    if report["task"] == "segmentation" and report["settings"]["preset"] == "quick":
        lines.append("A quick audit cuts SEA short, which weakens it. Publish only the result of a thorough one.")
    return lines
