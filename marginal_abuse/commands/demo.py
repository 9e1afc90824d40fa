"""`demo`: train and evaluate a model on simulated data."""

from pathlib import Path

from marginal_abuse.commands.options import command_parser


def main(args: list[str]) -> None:
    parser = command_parser(
        "demo", "Train a tiny model on simulated data, and report on it. Nothing is downloaded."
    )
    parser.add_argument("--out", type=Path | None, help="The run folder; by default, under runs/.")
    out = parser.parse_args(args).out

    from marginal_abuse.reports.evaluation import REPORT, print_evaluation
    from marginal_abuse.reports.terminal import print_text
    from marginal_abuse.shipping import evaluate
    from marginal_abuse.training import fit

    run = fit("simulated", "majority_soft", out=out, encoder="scratch", score=["val", "test"])
    evaluation = evaluate(run, target_recall=0.8)
    print_text()
    print_text("A tiny model was trained on simulated texts and raters. Can it catch 80% of abuse?")
    print_evaluation(evaluation.summary)
    print_text("For labels of your own, start with: marginal-abuse audit LABELS.csv --out audit")
    print_text(f"Open this report in a browser: {evaluation.folder / REPORT}", style="bold")
