"""`fit`, `validate`, `test` and `predict`."""

import logging
import os

from marginal_abuse.reports.terminal import print_table, print_text
from marginal_abuse.training.lightning_cli import run


def main(args: list[str]) -> None:
    if any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID")):
        logging.getLogger("marginal_abuse").setLevel(logging.ERROR)  # rank 0 says it all
    if (outcome := run(args)) is None:
        return
    if args[0] == "fit":
        print_text(outcome.metrics["checkpoint"])
    else:
        print_table(str(outcome.folder), ["metric", "value"], outcome.metrics.items())
