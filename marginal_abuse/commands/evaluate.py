"""`evaluate RUN`: is the model fit to ship, and at which threshold?"""

from marginal_abuse.commands.options import add_source, command_parser, name_list

_COLUMNS = ("slices", "groups", "rater_groups")


def main(args: list[str]) -> None:
    parser = command_parser(
        "evaluate",
        "Choose a model's threshold on its validation items, and measure it on its test items. "
        "With no target, the threshold is the one with the best F1. Each grade, class and question "
        "gets a threshold of its own, for the same target.",
    )
    add = parser.add_argument
    add("--target_precision", type=float, help="The least precision to accept, such as 0.9.")
    add("--target_recall", type=float, help="The least recall to accept, such as 0.8.")
    add("--confidence", type=float, default=0.95, help="How sure every bound and interval must be.")
    add(
        "--prevalence",
        type=float,
        help="The share of your live content that is positive, such as 0.02. Precision is also "
        "reported at that share, and a target precision must hold at it.",
    )
    for flag, summary in (
        ("--slices", "Columns to break the figures down by. By default, those with few values."),
        ("--groups", "Columns that say whom an item is about, to check for unfair flags."),
    ):
        add(flag, nargs="+", action="extend", metavar="COLUMN", help=summary)
    add(
        "--rater_groups",
        action="append",
        metavar="COLUMN",
        help="Show whose votes the model follows, by a fact about the raters such as age or team. "
        "It is a column of the label file or of --backgrounds. Put commas between several.",
    )
    add(
        "--hatecheck",
        metavar="DIR",
        help="The folder of the run's HateCheck predictions, if it is not RUN/predict.",
    )
    add(
        "--against",
        metavar="X",
        help="A scorer to compare with: another run, a bundle, or a file of `item,score`.",
    )
    add(
        "--scores",
        metavar="FILE",
        help="Evaluate this file of `item,score` in place of a run. PATH is then the labels.",
    )
    add(
        "--out",
        metavar="DIR",
        help="The folder to write to. By default RUN/evaluation, or with --scores runs/evaluation.",
    )
    add_source(parser, path_help="The run folder that `fit` wrote or, with --scores, the labels.")
    options = parser.parse_args(args)

    from marginal_abuse.reports.evaluation import print_evaluation
    from marginal_abuse.shipping import evaluate

    given = {name: value for name, value in options.as_dict().items() if value is not None}
    given |= {name: name_list(given[name]) for name in _COLUMNS if name in given}
    print_evaluation(evaluate(given.pop("path"), **given).summary)
