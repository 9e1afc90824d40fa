"""The quality of a set of labels and of the raters who gave them."""

from marginal_abuse.audit.agreement import krippendorff_alpha
from marginal_abuse.audit.raters import flagged_raters
from marginal_abuse.audit.run import Audit, audit

__all__ = ["Audit", "audit", "flagged_raters", "krippendorff_alpha"]
