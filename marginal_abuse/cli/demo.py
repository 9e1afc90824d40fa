"""The `demo` command: a first model and its report, from simulated data."""

from marginal_abuse.building import build
from marginal_abuse.files import StrPath
from marginal_abuse.reports import print_text
from marginal_abuse.runs import RunFolder


def demo(*, out: StrPath | None = None) -> None:
    """Build a tiny model on simulated data, and report on it. Nothing is downloaded.

    Args:
        out: The folder to write. By default, a new one under runs/.
    """
    actions = [{"name": "remove", "precision": 0.85}, {"name": "review", "recall": 0.9}]
    built = build(
        "simulated:n_items=1600,n_raters=12",
        out=out or RunFolder.new(),
        encoders="scratch",
        actions=actions,
    )
    print_text()
    print_text("A tiny model was built on simulated texts and raters.")
    built.show()
    print_text("For labels of your own: marginal-abuse build LABELS.csv --out model", style="bold")
