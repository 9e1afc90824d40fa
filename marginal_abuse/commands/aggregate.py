"""`aggregate`: turn votes into one label for each item."""

from pathlib import Path
from typing import Any

from marginal_abuse.aggregation import aggregate_votes
from marginal_abuse.aggregation.run import METHODS, PLUG_INS
from marginal_abuse.commands.options import add_source, command_parser, source_from
from marginal_abuse.tables import write_table


def main(args: list[str]) -> None:
    parser = command_parser(
        "aggregate",
        "Turn votes into one label for each item and question. With --grades, the label is the "
        "median. Here --gold is for the methods bayesian and with_text: those items keep their "
        "label, and show which raters are right.",
    )
    parser.add_argument(
        "--method",
        type=str,
        default="majority",
        help="majority counts the votes. bayesian also learns how far to trust each rater. "
        "with_text also reads the texts, and works even with one vote an item. "
        f"The choices are {', '.join([*METHODS, *PLUG_INS])}, or a class path.",
    )
    parser.add_argument(
        "--prior",
        type=float | list[float] | dict[str, float | list[float]] | None,
        help="For snorkel and flyingsquid: the positive rate, or a list of one rate a class. "
        'For several questions, give them by name: "{hate: 0.1, threat: 0.02}".',
    )
    parser.add_argument(
        "--settings",
        type=dict[str, Any],
        default={},
        help="Any other setting of the method, as in --settings.n_iter 500. For texts that are "
        "not in English, give with_text another Hugging Face model: --settings.encoder NAME.",
    )
    parser.add_argument(
        "--out",
        type=Path | None,
        help="A .csv, .tsv, .jsonl or .parquet file; else CSV is printed.",
    )
    parser.add_argument(
        "--rater_table", type=Path | None, help="Also write each rater's estimated accuracy here."
    )
    add_source(parser)
    options = parser.parse_args(args)
    named = {name: options[name] for name in ("prior", "gold", "settings", "out", "rater_table")}
    labels = aggregate_votes(source_from(options), options.method, **named)
    if not options.out:
        write_table(labels.items, None)
