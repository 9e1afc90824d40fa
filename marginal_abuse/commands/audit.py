"""`audit`: report on the quality of a label file and its raters."""

from marginal_abuse.commands.options import add_source, command_parser, name_list, source_from


def main(args: list[str]) -> None:
    parser = command_parser("audit", "Report on the quality of a label file and its raters.")
    parser.add_argument(
        "--out",
        help="The folder for audit.json, raters.csv, items.csv and report.html. Without it, only "
        "the summary is printed.",
    )
    parser.add_argument(
        "--methods",
        default="majority,dawid_skene,snorkel,flyingsquid,bayesian",
        help="The ways of turning votes into labels to try: names or class paths, with commas "
        "between.",
    )
    parser.add_argument(
        "--candidates",
        action="append",
        metavar="A,B",
        help="Raters in the file that are a language model or a vendor. Each is tested on whether "
        "it could stand in for one of the other raters, and is left out of all other figures.",
    )
    parser.add_argument(
        "--epsilon",
        type=float,
        default=0.1,
        help="How far a candidate may trail a rater and still pass, since it costs less: the share "
        "of items on which the rater is closer to the others, less the share on which the "
        "candidate is. Use 0.1 against crowd workers and 0.2 against experts.",
    )
    parser.add_argument(
        "--rater_groups",
        action="append",
        metavar="COLUMN",
        help="Compare raters by a fact about them, such as age or team. It is a column of the "
        "label file or of --backgrounds. Put commas between several.",
    )
    add_source(parser)
    options = parser.parse_args(args)

    # SciPy would slow `--help` down.
    from marginal_abuse.audit import audit
    from marginal_abuse.reports.audit import print_audit

    result = audit(
        source_from(options),
        name_list([options.methods]),
        out=options.out,
        candidates=name_list(options.candidates or []),
        epsilon=options.epsilon,
        rater_groups=name_list(options.rater_groups or []),
    )
    print_audit(result.summary, result.raters)
