"""`score BUNDLE FILE`: stream texts through a bundle."""

from jsonargparse import ArgumentParser

from marginal_abuse.commands.options import command_parser


def main(args: list[str]) -> None:
    parser = command_parser(
        "score",
        "Score each row of a file, in order. The columns are item, score (the model's own), "
        "flagged, truncated, probability (the score, calibrated) and n_windows. Classes and "
        "grades add predicted and p_CLASS, and each of several questions has its own columns.",
    )
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="The folder that `export` wrote.")
    add(
        "file",
        metavar="FILE",
        nargs="?",
        default="-",
        help="CSV, TSV, JSON, Parquet or a workbook; - is standard input.",
    )
    add("--out", metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet; else standard output.")
    add("--item", metavar="COLUMN", help="The id column. Without one, rows are numbered from 1.")
    add("--text", metavar="COLUMN", help="The text column, if its name is not a usual one.")
    add(
        "--context",
        metavar="COLUMNS",
        help="The context columns, such as [post], if they are not named as in training.",
    )
    add("--format", help="The file's type, if it is not plain to see; txt is one text a line.")
    add("--encoding", help="The file's text encoding, such as cp1250. Detected unless given.")
    add_scoring(parser)
    options = parser.parse_args(args)

    from marginal_abuse.serving import score

    settings = {name: value for name, value in options.as_dict().items() if name != "file"}
    score(data=options.file, **settings | {"out": options.out or "-"})


def add_scoring(parser: ArgumentParser) -> None:
    """Add the arguments of `Scorer.load`."""
    add = parser.add_argument
    add(
        "--long_texts",
        choices=("windows", "truncate"),
        default="windows",
        help="Past the length limit, take the highest score of overlapping windows, or score "
        "the start alone and mark the row as truncated.",
    )
    add(
        "--threshold",
        type=float | dict[str, float] | None,
        metavar="P",
        help="The least probability to flag, in place of the bundle's. With several thresholds, "
        "one number replaces them all, and '{threat: 0.8}' only those that it names.",
    )
    add(
        "--backend",
        choices=("auto", "torch", "onnx", "int8"),
        default="auto",
        help="auto takes the first that the bundle has of int8, onnx and torch.",
    )
    add("--device", default="cpu", help="A torch device, such as cuda.")
    add("--batch_size", type=int, default=32, help="The most windows in one pass of the encoder.")
