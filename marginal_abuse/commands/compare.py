"""`compare`: find out which method is best on your data."""

import logging
import re
import shlex
from pathlib import Path
from typing import Any, Literal

from jsonargparse import ArgumentParser

from marginal_abuse.commands.options import add_source, command_parser, source_fields
from marginal_abuse.errors import UserError

_PASSED = ("config", "out", "methods", "seeds", "folds", "metric", "trials", "groups")
_TIME = "sbatch.time"
logger = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    own, settings = _take_fit_settings(args)
    options = _parser().parse_args(own)
    sbatch = options.sbatch | ({"time": settings.pop(_TIME)} if _TIME in settings else {})
    if sbatch and not options.slurm:
        raise UserError("--sbatch settings need --slurm.")

    from marginal_abuse.reports.study import print_summary
    from marginal_abuse.reports.terminal import print_table
    from marginal_abuse.study import compare, outputs, store

    if options.status:
        outputs.show_status(store.Store(options.out))
        return
    result = compare(
        options.path or None,
        settings=settings,
        slurm=sbatch if options.slurm else None,
        command=shlex.join(["marginal-abuse", "compare", *args]),
        **{
            name: options[name]
            for name in (*_PASSED, "workers", "gpus", "keep_checkpoints", "dry_run")
        },
        **source_fields(options),
    )
    if options.dry_run:
        print_table(result.verdict, result.table.columns, result.table.rows())
        return
    print_summary(result.summary, options.out)
    if failed := [run for run in result.summary["failures"] if not run["trial"]]:
        logger.warning("%d runs failed. The same command tries them again.", len(failed))
        raise SystemExit(1)


def _parser() -> ArgumentParser:
    parser = command_parser(
        "compare",
        "Train several methods on your labels, and find out which is best, as in `compare "
        "labels.csv --positive toxic`. Add --model.frozen true for a quick preview. Any other "
        "setting of `fit` applies to every run too, as in --model.encoder NAME or "
        "--trainer.max_epochs 3. If it is stopped, the same command goes on where it was.",
    )
    add = parser.add_argument
    add(
        "--config",
        default="default",
        help="Which methods and settings to compare: a YAML file, or the name of a study that "
        "comes with the program. PATH replaces the data that it names.",
    )
    add(
        "--out",
        type=Path,
        default=Path("runs/compare"),
        help="The folder for the runs and the report.",
    )
    add(
        "--methods",
        nargs="+",
        help="The methods to compare with majority vote, such as majority_soft shared_rater, or "
        "configs of `fit`.",
    )
    add(
        "--seeds",
        type=int | list[int] | None,
        help="How many times to train each method with another random seed, or a list of seeds.",
    )
    add(
        "--folds",
        type=int | Literal["auto"] | None,
        help="Divide the items into this many parts, and test each part with models trained on "
        "the others. With 0, one split is used. The default study takes 3 for up to 20,000 "
        "items that have no split of their own.",
    )
    add(
        "--metric",
        help="The figure that picks the winner: pr_auc (the default), roc_auc or cross_entropy.",
    )
    add(
        "--trials",
        type=int | None,
        help="First try this many settings (learning rate and so on) for each method, and keep "
        "the best.",
    )
    add(
        "--groups",
        nargs="+",
        metavar="COLUMN",
        help="Columns that name the groups an item is about. Each group gets its own figures.",
    )
    add(
        "--workers",
        type=int | None,
        help="How many runs to train at a time. By default, one for each GPU, or else 2 or more.",
    )
    add("--gpus", type=list[int] | None, help="The GPUs to use, such as [0,2]. By default, all.")
    add("--slurm", action="store_true", help="Train on a Slurm cluster, as job arrays.")
    add(
        "--sbatch",
        type=dict[str, Any],
        default={},
        help="Settings of the Slurm jobs, as in --sbatch.partition NAME.",
    )
    add(
        "--keep_checkpoints",
        action="store_true",
        help="Keep the model of every run, not only the recommended one.",
    )
    add("--dry-run", "--dry_run", action="store_true", help="Print the plan and train nothing.")
    add("--status", action="store_true", help="Print the state of the studies in --out.")
    add_source(parser, optional=True)  # a study may name its own data
    return parser


def _take_fit_settings(args: list[str]) -> tuple[list[str], dict[str, str]]:
    """Set aside `fit`'s flags, which only it can check, and a time, which YAML would misread."""
    own, settings, words = [], {}, iter(args)
    for word in words:
        if not word.startswith(("--model.", "--data.", "--trainer.", f"--{_TIME}")):
            if found := re.search(
                r"""\{.*\btime['"]?: *['"]?([\w:-]+)""", word
            ):  # --sbatch '{...}'
                settings[_TIME] = found[1]
            own.append(word)
            continue
        name, equals, value = word.removeprefix("--").partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"--{name} needs a value.")
        if name == "data.source.path":
            own.append(value)
        elif name.startswith("data.source."):
            own.append(f"--{name.removeprefix('data.source.')}={value}")
        else:
            settings[name] = value
    return own, settings
