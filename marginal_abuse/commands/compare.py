"""`compare`: find out which method is best on your data."""

import logging
import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from marginal_abuse.commands.options import add_source, command_parser, source_from
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError
from marginal_abuse.study.backend import Backend
from marginal_abuse.study.config import Study, read_study
from marginal_abuse.study.store import Store

logger = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    own, settings = _take_fit_settings(args)
    options = _parser().parse_args(own)
    for name in ("workers", "gpus"):
        if options.slurm and options[name] is not None:
            raise UserError(f"--{name} is for this machine. With --slurm, use --sbatch.NAME VALUE.")
    if options.sbatch and not options.slurm:
        raise UserError("--sbatch settings need --slurm.")
    if options.workers is not None and options.workers < 1:
        raise UserError(f"--workers is {options.workers}; it must be 1 or more.")

    from marginal_abuse.study import outputs

    store = Store(options.out)
    if options.status:
        outputs.show_status(store)
        return

    from marginal_abuse.study import local
    from marginal_abuse.study.plan import Plan
    from marginal_abuse.study.runner import Pool, Runner

    study, backend = _study(options, settings), Backend()
    with local.asking(backend) as ask:
        logger.info("Reading the data and checking each method's settings.")
        plan = Plan(study, partial(ask, backend.resolve))
        if options.dry_run:
            outputs.show_plan(plan, store)
            return
        pool: Pool
        if options.slurm:
            from marginal_abuse.study.slurm import SlurmPool

            pool = SlurmPool(store.root / "slurm", options.sbatch)
        else:
            slots = local.make_slots(options.workers, options.gpus, ask(backend.count_gpus))
            pool = local.LocalPool(slots)
        with store.writing():
            results = Runner(plan, store, backend, pool, options.keep_checkpoints).run()
            outputs.publish(results, shlex.join(["marginal-abuse", "compare", *args]))
    if failed := sum(not results.finished(run) for run in results.runs):
        logger.warning("%d of %d runs failed. The same command retries.", failed, len(results.runs))
        raise SystemExit(1)


def _parser() -> ArgumentParser:
    parser = command_parser(
        "compare",
        "Find out which method is best on your data. PATH replaces the study's own data. Any "
        "setting of `fit` applies to every run, as in --model.encoder NAME --trainer.max_epochs 3.",
    )
    add = parser.add_argument
    add("--config", default="default", help="A study config: a path, or a shipped study's name.")
    add("--out", type=Path, default=Path("runs/compare"), help="The study folder.")
    add("--methods", nargs="+", help="Shipped methods or `fit` configs to try beside the baseline.")
    add("--seeds", type=int | list[int] | None, help="How many seeds, or a list of them.")
    add("--trials", type=int | None, help="First search this many settings for each method.")
    add("--groups", nargs="+", metavar="COLUMN", help="Compare fairness over these groups.")
    add("--workers", type=int | None, help="Runs at a time. By default, one for each GPU.")
    add("--gpus", type=list[int] | None, help="The GPUs to use, such as [0,2]. By default, all.")
    add("--slurm", action="store_true", help="Train in Slurm job arrays.")
    add("--sbatch", type=dict[str, Any], default={}, help="As in --sbatch.partition NAME.")
    add("--keep_checkpoints", action="store_true", help="Keep every run's best.ckpt.")
    add("--dry-run", "--dry_run", action="store_true", help="Print the plan and train nothing.")
    add("--status", action="store_true", help="Print the state of the studies in --out.")
    add_source(parser, optional=True)  # a study may name its own data
    return parser


def _take_fit_settings(args: list[str]) -> tuple[list[str], dict[str, str]]:
    """Part `fit`'s flags, which only `fit` can check, from this command's own."""
    own, settings, words = [], {}, iter(args)
    for word in words:
        if not word.startswith(("--model.", "--data.", "--trainer.")):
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


def _study(options: Namespace, settings: dict[str, str]) -> Study:
    default = asdict(Source())
    source = {k: v for k, v in asdict(source_from(options)).items() if v not in (default[k], "")}
    names = ("methods", "seeds", "trials", "groups")
    overrides = {name: options[name] for name in names if options[name] is not None}
    return read_study(options.config, overrides, source, settings)
