"""`budget`: at equal cost, more items or more votes for each?"""

import logging
from pathlib import Path

from marginal_abuse.commands.options import add_source, command_parser, source_from

logger = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "budget",
        "Find out whether to pay for more items or for more votes on each, by training a quick "
        "model on parts of your labels. Answers for training and for testing, and estimates what "
        "twice the budget would bring.",
    )
    add = parser.add_argument
    add("--out", metavar="DIR", help="The folder for budget.json and report.html, with the chart.")
    add("--vote_cost", type=float, default=1.0, help="What one vote costs, in any currency.")
    add(
        "--item_cost",
        type=float,
        default=0.0,
        help="What an item costs apart from its votes, such as finding or translating it.",
    )
    add(
        "--draws",
        type=int | None,
        help="How often each purchase is replayed, with other items and votes. By default 5 to "
        "10, and more for fewer items.",
    )
    add("--encoder", help="The quick model's frozen encoder; all-MiniLM-L6-v2 by default.")
    add("--seed", type=int, default=0, help="Decides which items and votes are drawn.")
    add_source(parser)
    options = parser.parse_args(args)

    # SciPy would slow `--help` down.
    from marginal_abuse.labelling import budget
    from marginal_abuse.reports.budget import print_budget

    names = ("out", "vote_cost", "item_cost", "draws", "encoder", "seed")
    print_budget(budget(source_from(options), **{name: options[name] for name in names}).summary)
    if options.out:
        logger.info(f"The chart is in {Path(options.out, 'report.html')}.")
