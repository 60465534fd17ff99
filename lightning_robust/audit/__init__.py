"""One call that measures a model in every way that applies, and a report that a person can read."""

from lightning_robust.audit._audit import audit
from lightning_robust.audit._report.report import Report

__all__ = ["Report", "audit"]
