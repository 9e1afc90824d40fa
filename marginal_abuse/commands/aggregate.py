"""`aggregate`: turn votes into one label for each item."""

from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.aggregation import aggregate, get_aggregator, hard_labels
from marginal_abuse.aggregation.base import Floats
from marginal_abuse.aggregation.run import METHODS
from marginal_abuse.commands.options import add_source, command_parser, source_from
from marginal_abuse.data import Annotations, load
from marginal_abuse.errors import UserError
from marginal_abuse.tables import write_table


def main(args: list[str]) -> None:
    parser = command_parser("aggregate", "Turn votes into one label for each item.")
    parser.add_argument(
        "--method", type=str, default="majority", help=f"{', '.join(METHODS)}, or a class path."
    )
    parser.add_argument(
        "--prior",
        type=float | list[float] | None,
        help="For snorkel and flyingsquid: the positive rate, or a list of one rate a class.",
    )
    parser.add_argument(
        "--gold", type=str | None, help="For bayesian: a table of items whose label is known."
    )
    parser.add_argument(
        "--settings",
        type=dict[str, Any],
        default={},
        help="Any other setting of the method, as in --settings.n_iter 500.",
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

    source = source_from(options)
    _refuse_overwriting([source.path, source.texts, options.gold], options.out, options.rater_table)
    named = {name: options[name] for name in ("prior", "gold") if options[name] is not None}
    aggregator = get_aggregator(options.method, **options.settings | named)
    annotations = load(source)
    result = aggregate(aggregator, annotations)
    if options.rater_table:
        write_table(result.model.rater_table(annotations), options.rater_table)
    write_table(_label_table(annotations, result.probabilities), options.out)


def _label_table(annotations: Annotations, probabilities: Floats) -> pl.DataFrame:
    return annotations.items.select(
        *(name for name in ("item", "split") if name in annotations.items.columns),
        pl.Series("label", annotations.classes).gather(hard_labels(probabilities)),
        pl.Series("n_votes", annotations.votes_per_item()),
        *(
            pl.Series(f"p_{name}", probabilities[:, k])
            for k, name in enumerate(annotations.classes)
        ),
    )


def _refuse_overwriting(inputs: list[str | None], *outputs: Path | None) -> None:
    taken = {Path(path).resolve() for path in inputs if path}
    for out in filter(None, outputs):
        if out.resolve() in taken:
            raise UserError(f"{out} is already an input or output of this command. Name another.")
        taken.add(out.resolve())
