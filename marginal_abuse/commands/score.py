"""`score BUNDLE FILE`: stream texts through a bundle."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from marginal_abuse.commands.options import command_parser
from marginal_abuse.errors import UserError

if TYPE_CHECKING:
    import polars as pl

    from marginal_abuse.serving import Scorer

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "score",
        "Score each row of a file, in order. The columns are item, score (the model's own), "
        "flagged, truncated, probability (the score, calibrated) and n_windows.",
    )
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="The folder that `export` wrote.")
    add(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help="CSV, TSV, JSON Lines or Parquet; - is standard input.",
    )
    add("--out", metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet; else standard output.")
    add("--item", metavar="COLUMN", help="The id column. Without one, rows are numbered from 1.")
    add("--text", metavar="COLUMN", help="The text column, if its name is not a usual one.")
    add("--format", help="The file's type, if it is not plain to see; txt is one text a line.")
    add(
        "--long_texts",
        choices=("windows", "truncate"),
        default="windows",
        help="Past the length limit, take the highest score of overlapping windows, or score "
        "the start alone and mark the row as truncated.",
    )
    add("--threshold", type=float, help="The least probability to flag, in place of the bundle's.")
    add(
        "--backend",
        choices=("auto", "torch", "onnx", "int8"),
        default="auto",
        help="auto takes the first that the bundle has of int8, onnx and torch.",
    )
    add("--device", default="cpu", help="A torch device, such as cuda.")
    add("--batch_size", type=int, default=32, help="Windows in one pass of the encoder.")
    options = parser.parse_args(args)

    from marginal_abuse.data.stream import stream_texts
    from marginal_abuse.serving import Scorer
    from marginal_abuse.tables import write_tables

    out, file = Path(options.out) if options.out not in (None, "-") else None, Path(options.file)
    if out and out.is_file() and file.is_file() and out.samefile(file):
        raise UserError(f"--out would replace the texts in {file}. Name another file.")
    names = ("backend", "device", "batch_size", "long_texts", "threshold")
    scorer = Scorer.load(options.bundle, **{name: options[name] for name in names})
    if scorer.threshold is None:
        log.warning(
            "The bundle has no threshold (its README.md says why), so `flagged` is empty. "
            "--threshold sets one."
        )
    batches = stream_texts(options.file, options.item, options.text, options.format)
    totals: Counter[str] = Counter()
    write_tables(_scored(scorer, batches, totals), out)
    flagged = "" if scorer.threshold is None else f" Flagged: {totals['flagged']:,}."
    log.info("Texts scored with %s: %s.%s", scorer.backend, f"{totals['texts']:,}", flagged)
    if totals["windowed"]:
        log.info("Past the length limit, and scored in windows: %s.", f"{totals['windowed']:,}")
    if totals["truncated"]:
        log.warning("Past the length limit, and truncated: %s.", f"{totals['truncated']:,}")


def _scored(
    scorer: "Scorer", batches: Iterable["pl.DataFrame"], totals: Counter[str]
) -> Iterator["pl.DataFrame"]:
    for batch in batches:
        table = scorer.table(batch["text"]).insert_column(0, batch["item"])
        totals.update(
            texts=len(table),
            flagged=int(table["flagged"].sum()),
            truncated=int(table["truncated"].sum()),
            windowed=int((table["n_windows"] > 1).sum()),
        )
        yield table
