"""`suggest`: which texts to label next, and which to label again."""

import logging
import shlex

from marginal_abuse.commands.options import add_source, command_parser, source_from
from marginal_abuse.data.marks import AGAIN
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "suggest",
        "List the texts to label next, best first. The columns are item, kind, priority and text. "
        "The kind is new (the model is unsure of the text), again (a labelled text that needs "
        "another vote) or test (drawn at random, to keep the next evaluation fair).",
    )
    add = parser.add_argument
    add("--n", type=int, required=True, help="How many texts to list. Each stands for one vote.")
    add(
        "--unlabelled",
        metavar="FILE",
        help="New texts, in a file of any size; - is standard input. Without it, only labelled "
        "texts are listed.",
    )
    add("--unlabelled_text", metavar="COLUMN", help="Their column, if it has no usual name.")
    add("--unlabelled_item", metavar="COLUMN", help="Their ids' column, if it has no usual name.")
    add("--run", help="A run or a bundle whose doubts to follow. Else a quick model is fitted.")
    add(
        "--out",
        metavar="FILE",
        help="A .csv, .tsv, .jsonl or .parquet file, or a .json file of tasks that Label Studio "
        "imports. Without it, CSV is printed.",
    )
    add("--test_share", type=float, default=0.15, help="The share of the list that is random.")
    add("--sample", type=int | None, help="To save time, rank only this many new texts, at random.")
    add("--encoder", help="The quick model's frozen encoder; all-MiniLM-L6-v2 by default.")
    add("--seed", type=int, default=0, help="Picks the texts to test on. Keep it between rounds.")
    add_source(parser)
    options = parser.parse_args(args)
    roles = {role: options[f"unlabelled_{role}"] for role in ("text", "item")}
    roles = {role: name for role, name in roles.items() if name}
    if roles and not options.unlabelled:
        raise UserError("Give the file of new texts too, as --unlabelled.")

    from marginal_abuse.labelling import suggest  # scikit-learn would slow `--help` down

    names = ("n", "run", "out", "test_share", "sample", "encoder", "seed")
    unlabelled = Source.of(options.unlabelled, **roles) if options.unlabelled else None
    result = suggest(source_from(options), unlabelled, **{name: options[name] for name in names})
    if not options.out:
        write_table(result.table, None)
    file = shlex.quote(options.out or "THIS_LIST.csv")
    again = ", and give those marked `again` to raters who have not seen them"
    logger.info(
        f"{result}\nHave each row labelled{again * (AGAIN in result.table['kind'])}. Then put the "
        "new labels in one folder with the old, and give that folder to any command.\n"
        "The columns `item` and `kind` must come back with the labels, so that the "
        "random texts are only tested on and the others only train. If your tool drops them, add "
        f"--suggestions {file} (in `fit`, --data.source.suggestions {file})."
    )
