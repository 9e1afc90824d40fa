"""Have a model score texts that are not among its labels: disguised copies, and HateCheck.

Encoders that learnt from toxic comments tend to over-flag mentions of minorities, which a team's
own labels seldom show. So every model of English texts is tested on a sample of HateCheck.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse.data import Source
from marginal_abuse.data.datasets import fetch
from marginal_abuse.encoding.languages import language_shares
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Assessment, Predictions
from marginal_abuse.evaluation.breakdowns import HATECHECK_COLUMNS
from marginal_abuse.evaluation.disguises import Probe
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.stats.metrics import Scores
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

Predict = Callable[[pl.DataFrame], pl.DataFrame]


def probing_run(splits: Assessment, run: RunFolder, int8: Scorer | None = None) -> Assessment:
    """Return what `probing` does, for a run's model or its `int8` copy. The run keeps scores."""
    weights, pooling = map(splits.test.metadata.get, ("weights", "pooling"))

    @cache
    def scorer() -> Scorer:
        loaded = int8 or Scorer.load(run.best, device="auto")
        if not int8 and loaded.bundle.record["weights"] != weights:
            raise UserError(f"{run.best} did not make the run's predictions.")
        return loaded

    if not (run.best.is_file() or run.probes.is_file()):
        return splits
    model = weights, pooling, bool(int8)
    return probing(
        splits, lambda items: scorer().predict(items), splits.test.context, run.probes, model
    )


def probing(
    splits: Assessment,
    predict: Predict,
    context: list[str],
    store: Path | None = None,
    model: object = None,
) -> Assessment:
    """Return the splits with a `probe` and, if they are English and lack it, HateCheck's sample.

    `predict` is as `Scorer.predict`, and reads `context`. `store` is a file that keeps the scores
    of any model, each under its own name in `model`.
    """
    test = splits.test
    if "text" not in test.table:
        return splits
    names = [dotted(name, "score") for name in test.decisions]
    scores = partial(_scores, predict, names, store, model)
    is_real = not test.metadata.get("simulated")
    is_english = not is_real or language_shares(test.table["text"]).get("en", 0) > 0.5
    splits = replace(splits, probe=Probe(scores, context, is_english))
    if is_real and is_english and not splits.hatecheck and (cases := _hatecheck()) is not None:
        found = scores(cases.select("text", **dict.fromkeys(context, pl.lit(""))))
        if np.isfinite(found).all():
            unused = {dotted(name, "score"): 0.0 for name in test.tasks}  # if it has decisions
            splits.hatecheck = Predictions(
                cases.with_columns(**unused | dict(zip(names, found.T, strict=True))),
                test.metadata | {"context": [], "shipped": True, "is_sample": True},
            )
    return splits


def _scores(
    predict: Predict, names: list[str], store: Path | None, model: object, items: pl.DataFrame
) -> Scores:
    """Return the named columns of `predict`. Only new rows are scored, and NaN if that fails."""
    known = {}
    if store:
        with suppress(OSError, pl.exceptions.PolarsError):
            known = dict(pl.read_parquet(store, glob=False)["key", "scores"].rows())
    keys = [sha256(repr((model, row)).encode()).digest()[:12] for row in items.iter_rows()]
    if new := {key: row for row, key in enumerate(keys) if key not in known}:
        logger.info(f"Scoring {len(new):,} texts to test the model's weak spots.")
        try:
            known.update(zip(new, predict(items[[*new.values()]])[names].rows(), strict=True))
            if store:
                write_parquet(
                    pl.DataFrame({"key": [*known], "scores": [*map(list, known.values())]}), store
                )
        except (UserError, ImportError) as error:
            logger.warning(f"Disguises and HateCheck are measured as far as scores exist. {error}")
    return np.reshape([known.get(key, [np.nan] * len(names)) for key in keys], (-1, len(names)))


def _hatecheck() -> pl.DataFrame | None:
    """Return every fifth template of each functionality, or None if HateCheck cannot be had."""
    try:
        cases = pl.read_csv(str(fetch(Source(path="hatecheck"), timeout=3).texts), glob=False)
    except UserError as error:
        logger.info(f"HateCheck is left out. {str(error).partition(': ')[0]}.")
        return None
    return cases.filter(pl.col("templ_id").rank("dense").over("functionality") % 5 == 1).select(
        *HATECHECK_COLUMNS, item="case_id", text="test_case"
    )
