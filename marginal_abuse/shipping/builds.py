"""Write a build's bundle, build.json and page, which all follow from its evaluation."""

import time
from dataclasses import asdict
from typing import Any

from marginal_abuse.encoding import chosen_threads
from marginal_abuse.evaluation import EvaluationResult, Predictions, report, tables
from marginal_abuse.files import read_json, write_json
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.reports import render_page
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping.export import export
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.thresholds import share

_N_TIMED = 100


def ship_again(run: RunFolder, evaluation: EvaluationResult) -> None:
    """Ship a finished build again, unless its bundle follows from this evaluation already."""
    facts = upgraded("build", read_json(run.build), run.build)
    if facts | _basis(evaluation) != facts:
        ship(run, evaluation, facts)


def _basis(evaluation: EvaluationResult) -> dict[str, Any]:
    """Return the keys of build.json that say what its thresholds and verdict follow from."""
    return {
        "target": asdict(evaluation.target),
        "predictions": evaluation.predictions_sha256,
        "float32_verdict": asdict(evaluation.verdict),
    }


def ship(run: RunFolder, evaluation: EvaluationResult, facts: dict[str, Any]) -> dict[str, Any]:
    """Export the run that has this evaluation, and return the content of its build.json.

    That is the `facts` of how the model was chosen, with the bundle's own `verdict`, `pr_auc`,
    `roc_auc` and `cross_entropy`, and its `speed`.
    """
    shipped = export(run, run.bundle, int8=None, overwrite=True)
    scorer = Scorer.load(run.bundle)
    texts = Predictions.load(run.predictions("val")).inputs()
    texts = texts.gather_every(len(texts) // _N_TIMED + 1)
    started = time.monotonic()
    scorer.predict(texts)
    speed = {
        "texts_a_second": len(texts) / (time.monotonic() - started),
        "backend": scorer.backend,
        "threads": chosen_threads(),
    }
    figures = {name: shipped.test[name] for name in FIGURES}
    summary = version_of("build") | facts | figures | _basis(evaluation)
    summary |= {"verdict": asdict(shipped.verdict), "serious": shipped.serious, "speed": speed}
    render_page(
        "build.html",
        run.report,
        result=shipped,
        build=summary,
        run=run,
        report=report,
        tables=tables,
        share=share,
    )
    write_json(run.build, summary)
    return summary
