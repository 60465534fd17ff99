"""One call that measures a model in every way that applies, a report that a person can read, and a test between two."""

from lightning_robust.audit._audit import audit
from lightning_robust.audit._comparison.comparison import compare
from lightning_robust.audit._report.report import Report

__all__ = ["Report", "audit", "compare"]
