# SHIM
from marginal_abuse.evaluation import EvaluationResult, render, report
from marginal_abuse.evaluation.render import CHANGED, REPORT  # noqa  # SHIM


def write_evaluation_page(evaluation, *args):  # SHIM: use render.write_page
    render.write_page(EvaluationResult.from_json(evaluation), *args)


def summary_lines(evaluation):  # SHIM: use report.summary_lines
    return report.summary_lines(EvaluationResult.from_json(evaluation))


def print_evaluation(evaluation):  # SHIM: use render.print_evaluation
    render.print_evaluation(EvaluationResult.from_json(evaluation))
