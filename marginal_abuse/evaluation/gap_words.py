# SHIM
from marginal_abuse.evaluation.report import group_finding


def describe(*args):  # SHIM: use report.group_finding
    return group_finding(*args)[1:3]
