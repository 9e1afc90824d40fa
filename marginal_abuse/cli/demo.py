"""The `demo` command: a first model and its report, from simulated data."""

import os

from marginal_abuse.reports import print_text
from marginal_abuse.shipping import evaluate
from marginal_abuse.training import fit


def demo(*, out: str | os.PathLike[str] | None = None) -> None:
    """Train a tiny model on simulated data, and report on it. Nothing is downloaded.

    Args:
        out: The run folder. By default, a new one under runs/.
    """
    run = fit("simulated", "majority_soft", out=out, encoder="scratch", score=["val", "test"])
    evaluation = evaluate(run, target_recall=0.8)
    print_text()
    print_text("A tiny model was trained on simulated texts and raters. Can it catch 80% of abuse?")
    evaluation.show()
    print_text("For labels of your own, start with: marginal-abuse audit LABELS.csv --out audit")
    print_text(f"Open this report in a browser: {evaluation.folder / 'report.html'}", style="bold")
