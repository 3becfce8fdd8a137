"""The controls and diagnostics that say whether a high IIA can be trusted."""

from intervene.das.auditing.report import Audit, Control
from intervene.das.auditing.running import audit

__all__ = ["Audit", "Control", "audit"]
