"""`evaluate RUN`: is the model fit to ship, and at which threshold?"""

import csv
import logging
from pathlib import Path

from marginal_abuse.commands.options import command_parser

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "evaluate",
        "Calibrate a model and choose its threshold on RUN/val, then measure both on RUN/test. "
        "With no target, the threshold is the one with the best F1.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="A run folder on which `validate` and `test` have run.")
    add("--target_precision", type=float, help="The least precision to accept, such as 0.9.")
    add("--target_recall", type=float, help="The least recall to accept, such as 0.8.")
    add("--confidence", type=float, default=0.95, help="The level of every bound and interval.")
    add(
        "--prevalence",
        type=float,
        help="The share of positives in deployment, such as 0.02. Precision is reported there "
        "too, and a target precision must hold there.",
    )
    for flag, summary in (
        ("--slices", "Columns to break the figures down by. Without it, those with few values."),
        ("--groups", "Columns that name the groups an item is about, with | between several."),
    ):
        add(flag, nargs="+", action="extend", metavar="COLUMN", help=summary)
    add(
        "--hatecheck",
        metavar="DIR",
        help="Where `predict --data.source.path hatecheck` wrote, if not to RUN/predict.",
    )
    add("--out", metavar="DIR", help="Where to write, if not to RUN/evaluation.")
    options = parser.parse_args(args)

    from marginal_abuse.evaluation.run import evaluate_run
    from marginal_abuse.evaluation.thresholds import Target
    from marginal_abuse.files import write_json
    from marginal_abuse.reports.evaluation import print_evaluation, write_evaluation_page

    run = Path(options.run)
    evaluation = evaluate_run(
        run,
        Target(
            options.target_precision, options.target_recall, options.confidence, options.prevalence
        ),
        slices=_columns(options.slices) if options.slices else None,
        groups=_columns(options.groups or []),
        hatecheck=Path(options.hatecheck) if options.hatecheck else None,
    )
    out = Path(options.out) if options.out else run / "evaluation"
    write_evaluation_page(evaluation, out / "report.html", name=run.resolve().name)
    write_json(out / "evaluation.json", evaluation)
    print_evaluation(evaluation)
    log.info("Wrote %s and %s", out / "evaluation.json", out / "report.html")


def _columns(values: list[str]) -> list[str]:
    """`a b`, `a,b` and `[a, b]` are the same. Double quotes keep a name with a comma whole."""
    lines = (value[1:-1] if value[:1] + value[-1:] == "[]" else value for value in values)
    return [name for row in csv.reader(lines, skipinitialspace=True) for name in row]
