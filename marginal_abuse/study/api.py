"""`compare`: plan a study, train what it lacks, and publish the results."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data import storable
from marginal_abuse.errors import UserError
from marginal_abuse.study import local, outputs
from marginal_abuse.study.config import AUTO, read_study
from marginal_abuse.study.fitter import Fitter
from marginal_abuse.study.forecast import forecast
from marginal_abuse.study.plan import Plan
from marginal_abuse.study.runner import Runner
from marginal_abuse.study.store import Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """`table` has a row a method, and `run` is the first data set's recommended run."""

    verdict: str
    table: pl.DataFrame
    run: Path | None = None
    summary: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        with pl.Config(tbl_hide_column_data_types=True, float_precision=3, tbl_rows=20):
            return f"{self.verdict}\n{self.table}" + (f"\nRun: {self.run}" if self.run else "")


def compare(
    data: Any = None,
    methods: Sequence[str | Path | dict[str, Any]] | None = None,
    *,
    config: str | Path = "default",
    out: str | os.PathLike[str] = "runs/compare",
    encoder: str | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    folds: int | str | None = None,
    metric: str | None = None,
    trials: int | None = None,
    groups: Sequence[str] | None = None,
    workers: int | None = None,
    gpus: Sequence[int] | None = None,
    slurm: Mapping[str, Any] | None = None,
    keep_checkpoints: bool = False,
    dry_run: bool = False,
    command: str | None = None,
    **source_fields: Any,
) -> StudyResult:
    """Find out which method is best on `data`: a frame, a path, a set's name or a `Source`.

    The arguments are the options of the command `compare`. `settings` are those of `fit`, with
    dotted names. `slurm` holds sbatch parameters, and `{}` takes the usual ones. The report shows
    `command` as the way to repeat the study. A dry run returns the plan and trains nothing.
    """
    if slurm is not None and (workers, gpus) != (None, None):
        raise UserError("--workers and --gpus are for this machine. With --slurm, use --sbatch.")
    if workers is not None and workers < 1:
        raise UserError(f"--workers is {workers}; it must be 1 or more.")
    store, fitter = Store(Path(out)), Fitter()
    keys = {"methods": methods, "seeds": seeds, "trials": trials, "groups": groups}
    keys |= {"folds": folds, "metric": metric}
    keys = {name: value for name, value in keys.items() if value is not None}
    fixed = dict(settings or {}) | ({"model.encoder": str(encoder)} if encoder else {})
    source = source_fields if data is None else asdict(storable(data, store.root, **source_fields))
    study = read_study(str(config), keys, source, fixed)
    if study.folds == AUTO and folds is None and store.predates("folds", Path(config).stem):
        logger.info(
            "The study in %s began on one split, so it goes on without folds. Give --folds to "
            "change that.",
            store.root,
        )
        study = replace(study, folds=0)
    if config == "default":  # any other config, and a study that is under way, keeps its runs
        study = replace(study, enough_steps=not store.predates("enough_steps", "default"))
    command = command or f"compare({source.get('path')!r}, **{source_fields | keys}, {settings=})"
    if slurm is not None:
        from marginal_abuse.study.slurm import SlurmPool

        pool = SlurmPool(store.root / "slurm", slurm).run
    with local.asking(fitter) as ask:
        logger.info("Reading the data and checking each method's settings.")
        plan = Plan(study, partial(ask, fitter.resolve))
        slots = []
        if slurm is None:
            slots = local.make_slots(workers, gpus, ask(fitter.count_gpus))
            pool = partial(local.run, slots)
        runs, waiting, table = outputs.describe_plan(plan, store)
        lines = forecast(plan, runs, waiting, partial(_pace, fitter, slots), len(slots))
        if dry_run:
            count = f"{'At most ' * bool(study.trials)}{len(waiting):,} runs to train"
            return StudyResult(" ".join([f"{count} in {store.root}.", *lines]), table)
        logger.info("%s", "\n".join(lines))
        with store.writing():
            results = Runner(plan, store, fitter, pool, keep_checkpoints).run()
            summary = outputs.publish(results, command)
    best = summary["data_sets"][0]["best_run"]
    run = best and store.root / best["run"]
    return StudyResult(summary["verdict"], outputs.method_frame(summary), run, summary)


def _pace(
    fitter: Fitter, slots: list[local.Slot], settings: dict[str, Any], texts: list[str]
) -> tuple[float, float] | None:
    """Time the encoder on this machine, unless the runs go to a cluster.

    An error is ignored here, because the runs will report it.
    """
    if slots:
        with suppress(Exception), local.asking(fitter, slots[0]) as ask:
            return ask(fitter.pace, settings, texts)
    return None
