"""`distil RUN --encoder NAME --out RUN2`: a small or standard model that gives a run's scores."""

import logging
import shlex

from marginal_abuse.commands.options import command_parser
from marginal_abuse.encoding import SMALL_ENCODER

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = command_parser(
        "distil",
        "Train a standard classifier, the student, to give the scores of a trained run, the "
        "teacher. Use it to make a slow model fast, or to get one that transformers can load. The "
        "student learns from the teacher's training texts and any that you add, and never from "
        "validation or test texts.",
    )
    add = parser.add_argument
    add("run", metavar="RUN", help="The teacher: a run folder that `fit` wrote.")
    add("--encoder", metavar="NAME", default=SMALL_ENCODER, help="The student's encoder.")
    add("--texts", metavar="FILE", help="Unlabelled texts to learn from too. More is better.")
    add("--out", metavar="RUN2", help="The student's run folder. By default, a new one in runs/.")
    add("--epochs", type=int, help="Passes over the texts; by default 3, or more if they are few.")
    add("--seed", type=int, help="The seed; 0 by default.")
    add("--resume", action="store_true", help="Go on with an interrupted run at --out.")
    add("--config", metavar="FILE", action="append", help="Further settings of `fit`, in YAML.")
    add("--text", metavar="COLUMN", help="The column of texts in --texts, if it is not found.")
    add("--format", help="The file type of --texts, such as txt for one text a line.")
    add("--encoding", help="The text encoding of --texts, such as cp1250. Detected unless given.")
    given = {k: v for k, v in parser.parse_args(args).as_dict().items() if v is not None}

    from marginal_abuse.reports.terminal import print_text
    from marginal_abuse.shipping import distil

    run = distil(configs=given.pop("config", ()), **given)
    print_text(str(run.best))
    teacher, student = (shlex.quote(str(path)) for path in (given["run"], run))
    log.info(f"Next, see what it lost: marginal-abuse evaluate {student} --against {teacher}")
