"""The `export` command: a run's best model as a bundle, with thresholds that hold for the bundle.

The 8-bit model gives other scores than the checkpoint, so it is evaluated again for its own.
`ship` exports a build, and writes its build.json and page, which follow from the same evaluation.
"""

import logging
import shlex
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from marginal_abuse.encoding import chosen_threads
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation import (
    Assessment,
    EvaluationResult,
    Predictions,
    compute_metrics,
    report,
    tables,
)
from marginal_abuse.evaluation.metrics import metrics_with_intervals
from marginal_abuse.evaluation.render import render_markdown
from marginal_abuse.evaluation.verdict import judge
from marginal_abuse.files import file_names, read_json, replacing_files, write_json
from marginal_abuse.migrations import Stored, upgraded, version_of
from marginal_abuse.reports import render_page, titled
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import ONNX_EXTRA
from marginal_abuse.serving.bundle import CARD, GRAPHS, Bundle, Floats, check_destination
from marginal_abuse.serving.runs import rescored, with_evaluation
from marginal_abuse.shipping import run_predictions
from marginal_abuse.shipping.probing import probing_run
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.metrics import can_be_judged
from marginal_abuse.stats.thresholds import share
from marginal_abuse.tasks.actions import never_applying
from marginal_abuse.training.config import Place

logger = logging.getLogger(__name__)
_verdicts = logger.getChild("verdicts")

_N_TIMED = 100
_LEAST_WIDTH = 128  # a narrower encoder, such as `scratch`, is fast enough on torch
_RECALL_TOLERANCE = 0.05  # that int8 may lose at a target, where its own threshold falls higher


@dataclass(frozen=True)
class Exported(EvaluationResult):
    """What `export` wrote, with its default backend's evaluation. It can be given as a path."""

    path: Path

    def show(self) -> None:
        """Say what to do with the bundle."""
        out = shlex.quote(str(self.path))
        logger.info(f"Wrote {out}. Next: marginal-abuse score {out} TEXTS.csv, or serve {out}")

    def __fspath__(self) -> str:
        return str(self.path)

    __repr__ = __fspath__


def export(
    run: Place,
    out: Place,
    *,
    onnx: bool | None = None,
    int8: bool | None = False,
    int8_tolerance: float = 0.005,
    overwrite: bool = False,
    transformers: bool = False,
) -> Exported:
    """Write a trained model as a bundle: a folder that `score` and `serve` load.

    It takes the thresholds and actions that `evaluate` chose, or else the threshold with the best
    F1 on the validation items.

    Args:
        run: The run folder that `fit` wrote.
        out: A new or empty folder.
        onnx: Add an ONNX copy of the model, which gives the same scores faster and without torch.
            By default it is added if the `onnx` extra is installed and the encoder converts.
            --no_onnx leaves it out.
        int8: Also add a copy with 8-bit weights, which is faster still, if it ranks the validation
            texts about as well. It gets its own threshold, and becomes the bundle's default.
            With None, it is tried wherever an ONNX copy is added.
        int8_tolerance: The most PR AUC that the 8-bit model may lose. With several questions,
            classes or grades, this is the mean over them.
        overwrite: Replace the bundle at `out`.
        transformers: Add BUNDLE/transformers, which transformers' pipeline loads. The run must
            come from `distil`, or from `fit --model.readout native`.
    """
    if int8 and onnx is False:
        raise UserError(
            "The 8-bit model is made from the ONNX one, so --int8 cannot go with --no_onnx."
        )
    run = RunFolder.of(run)
    out = Path(out)
    onnx = int8 or onnx
    if not run.best.is_file():
        raise UserError(f"There is no {run.best}. Give the run folder that `fit` wrote.")
    can_convert = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
    if onnx and not can_convert:
        raise UserError(f"Exporting to ONNX needs more packages: {ONNX_EXTRA}")
    if not 0 <= int8_tolerance <= 1:
        raise UserError(f"int8_tolerance must be from 0 to 1, not {int8_tolerance:g}.")
    check_destination(out, overwrite)

    # This loads torch, which is slow, so it comes after the checks.
    from marginal_abuse.shipping.bundling import Reference, add_standard, check_standard

    run_predictions.complete_predictions(run)
    splits = run_predictions.run_assessment(run)
    reference = Reference(run, splits.validation)
    trial = None
    model = reference.model
    if transformers:
        check_standard(model, run)
    wants_onnx = model.encoder.width >= _LEAST_WIDTH if onnx is None else onnx
    if wants_onnx and not can_convert:
        logger.info(f"Bundles score several times as fast with more packages: {ONNX_EXTRA}")
    evaluation = run_predictions.current_evaluation(run, splits)
    evaluation = _without_outdated_claims(evaluation, run, splits.test)
    with replacing_files(out, outdated=file_names(out)) as folder:
        check_destination(out, overwrite)  # another export may have come first
        reference.write(with_evaluation(reference.bundle, evaluation), folder)
        if wants_onnx and can_convert:
            try:
                reference.add_onnx(int8 is not False)
                if int8 is False and not onnx:
                    logger.info("With --int8, the bundle would also hold a faster, 8-bit model.")
            except Exception:  # the converter's errors share no narrower base
                if onnx:
                    raise
                _remove(folder, "*.onnx")
                logger.warning(
                    "This encoder does not convert to ONNX, so it runs on torch. --onnx says why."
                )
        if transformers:
            add_standard(reference)
        bundle = reference.bundle
        if bundle.files.has(GRAPHS["int8"]):
            trial, of_int8 = _try_int8(run, bundle, splits, evaluation, int8_tolerance)
            if of_int8:  # it becomes the default backend, so the card's figures are its own
                bundle = replace(bundle, int8=with_evaluation(bundle, of_int8))
                evaluation = of_int8
        encoder = Path(model.hparams["encoder"])
        record = {
            "weights": evaluation.weights,
            "method": evaluation.method,
            # A whole path may name this machine's user.
            "encoder": encoder.name if encoder.is_absolute() else model.hparams["encoder"],
            "simulated": bool(evaluation.simulated),
            "frozen": bool(model.hparams["frozen"]),
            "subject": model.spec.data_record.get("subject"),
            "training": model.spec.data_record["training"],
            "verdict": evaluation.status,
            "checks": reference.checks,
            "int8": trial,
        }
        bundle.write(**record)
        card = render_markdown("card.md", result=evaluation, record=record, bundle=bundle)
        (folder / CARD).write_text(card, encoding="utf-8")
    _announce(evaluation)
    return Exported(out, **vars(evaluation))


def ship(run: RunFolder, evaluation: EvaluationResult, facts: Stored) -> Stored:
    """Export the run that has this evaluation, and return the content of its build.json.

    That is the `facts` of how the model was chosen, with the bundle's own `verdict`, `pr_auc`,
    `roc_auc` and `cross_entropy`, and its `speed`.
    """
    with silenced(_verdicts.name):  # `build` and `evaluate` show the verdict with their results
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


def ship_again(run: RunFolder, evaluation: EvaluationResult) -> Stored:
    """Return a finished build's build.json, after shipping it again if the evaluation is news."""
    facts = upgraded("build", read_json(run.build), run.build)
    return facts if facts | _basis(evaluation) == facts else ship(run, evaluation, facts)


def _basis(evaluation: EvaluationResult) -> Stored:
    """Return the keys of build.json that say what its thresholds and verdict follow from."""
    return {
        "target": asdict(evaluation.target),
        "predictions": evaluation.predictions_sha256,
        "float32_verdict": asdict(evaluation.verdict),
    }


def _remove(folder: Path, graphs: str) -> None:
    """Delete the ONNX graphs that match a pattern from a bundle that is being written."""
    for path in folder.glob(f"{graphs}*"):  # a large graph has a second file
        path.unlink()


def _try_int8(
    run: RunFolder, bundle: Bundle, splits: Assessment, float32: EvaluationResult, tolerance: float
) -> tuple[Stored, EvaluationResult | None]:
    """Return what `_int8_trial` measured, and int8's own evaluation for the same target.

    If it loses more than `tolerance` of PR AUC, or a threshold that float32 has, or much of the
    recall there, its files are removed and the evaluation is None. Only validation decides that.

    `splits` holds the checkpoint's predictions, and `float32` is their evaluation.
    """
    scorer = Scorer(bundle, "int8")
    rounded = partial(rescored, predict=scorer.predict, original=Scorer(bundle, "onnx").predict)
    is_one_split = splits.test.is_out_of_fold
    logger.info("Measuring int8 on the validation texts.")
    validation = rounded(splits.test if is_one_split else splits.validation)
    trial = _int8_trial(splits.validation, validation, tolerance)
    if trial["accepted"]:
        logger.info(f"Choosing int8's own threshold, and testing it on {len(splits.test):,} texts.")
        own = Assessment(
            validation,
            validation if is_one_split else rounded(splits.test),
            float32.target,
            prevalence=float32.prevalence,
            slices=(),
            groups=float32.public_groups,
            hatecheck=splits.hatecheck and rounded(splits.hatecheck),
        )
        result = probing_run(own, run, scorer).result()
        # An evaluation from before there were actions has none, and the backends must agree.
        result = replace(result, actions=float32.actions and result.actions)
        lost = _recalls(float32, splits.validation) - _recalls(result, validation)
        if lost.max() <= _RECALL_TOLERANCE:
            return trial, result
        logger.warning("int8 is left out: on validation, float32 meets a target much better.")
        trial |= {"accepted": False, "misses_target": True}
    _remove(bundle.path, GRAPHS["int8"])
    return trial, None


def _recalls(result: EvaluationResult, items: Predictions) -> Floats:
    """Return each decision's and action's recall on the items, or -1 if it has no threshold.

    With no target, any recall is as good as another, and counts as 0.
    """
    cuts = [*result.thresholds.items(), *((a["decision"], a["threshold"]) for a in result.actions)]
    recalls = np.zeros(len(cuts))
    for position, (name, cut) in enumerate(cuts):
        side = items.decision(name)
        if cut is None:
            recalls[position] = -1
        elif result.target.entries and side.labels.any():
            positives = result.calibrators[name](side.scores[side.labels == 1])
            recalls[position] = np.mean(positives >= cut)
    return recalls


def _int8_trial(before: Predictions, after: Predictions, tolerance: float) -> Stored:
    """Return what rounding to int8 does to PR AUC on validation, and whether that is accepted.

    `before` and `after` are the validation predictions in float32 and in int8. The keys are
    `accepted`, `tolerance`, `n_texts`, the scores' `mean_difference`, and `float32` and `int8`,
    each with its `pr_auc`. With named decisions, `worst` has the `name`, `figure` and `loss` of the
    one that loses most.
    """
    was, now = (compute_metrics(predictions)["pr_auc"] for predictions in (before, after))
    loss = None if was is None or now is None else was - now
    trial = {
        "accepted": loss is not None and loss <= tolerance,
        "tolerance": tolerance,
        "n_texts": len(before),
        "mean_difference": np.abs(after.decision_scores - before.decision_scores).mean(),
        "float32": {"pr_auc": was},
        "int8": {"pr_auc": now},
    }
    change = "an amount that cannot be measured" if loss is None else f"{-loss:+z.4f}"
    losses = {}
    for name in filter(None, before.decisions):
        old = before.decision(name)
        if can_be_judged(old.labels):
            new = after.decision(name)
            losses[name] = compute_metrics(old)["pr_auc"] - compute_metrics(new)["pr_auc"]
    if losses:
        name = max(losses, key=losses.__getitem__)
        trial["worst"] = {"name": name, "figure": "PR AUC", "loss": losses[name]}
        change += f" on average (at worst by {-losses[name]:+z.4f}, for {name})"
    if trial["accepted"]:
        logger.info(f"On validation, int8 changes PR AUC by {change}, which is allowed.")
    else:
        logger.warning(
            f"int8 is left out: on validation it changes PR AUC by {change}, and --int8_tolerance "
            f"is {tolerance:g}."
        )
    return trial


def _announce(evaluation: EvaluationResult) -> None:
    """Log the verdict, the actions that never apply, and each decision's threshold, if any."""
    log = _verdicts.warning if evaluation.status in ("unfit", "unproven") else _verdicts.info
    log(evaluation.verdict.headline)
    for warning in evaluation.serious + never_applying(evaluation.actions):
        _verdicts.warning(warning)
    for decision in evaluation.decisions:
        log = logger.warning if decision.threshold.value is None else logger.info
        log(titled(decision.name, report.threshold_line(decision)))
    if evaluation.simulated:
        logger.warning("The model comes from simulated data, and is of no use on real texts.")


def _without_outdated_claims(
    result: EvaluationResult, run: RunFolder, test: Predictions
) -> EvaluationResult:
    """Return an old evaluation with its thresholds, but no claim that the bundle may not meet.

    Intervals that ignored groups are computed again from the run's `test` predictions. If the
    evaluation used other scores than a bundle gives, as for long texts, it gains a caution. Then,
    or if its figures are not fit by today's rules, a verdict of `fit` becomes `unproven`. An
    up-to-date evaluation is returned as it is.
    """
    if "n_units" not in result.decisions[0].test:  # its intervals ignored groups
        intervals = metrics_with_intervals(test, result.target.confidence)
        result = replace(result, test=result.test | intervals)
    verdict = result.verdict
    advice = "Run `evaluate` again, and then `export`."
    doubt = None
    splits = (Predictions.load(run.predictions(split)) for split in ("val", "test"))
    if not result.as_shipped and (count := sum(len(split.rows_to_rescore()) for split in splits)):
        doubt = "long texts were judged by their start"
        caution = report.not_as_shipped(count)
        logger.warning(f"In {run.evaluation}, {caution} {advice}")
        if caution not in verdict.cautions:
            verdict.cautions.append(caution)
    elif any(
        judge(decision, result.target)[0] in ("unfit", "unproven") for decision in result.decisions
    ):
        doubt = "the stored verdict is from an earlier release, whose rules were laxer"
    if doubt and verdict.status == "fit":
        headline = f"Not shown fit to ship: {doubt}. {advice}"
        verdict = replace(verdict, status="unproven", headline=headline)
    return replace(result, verdict=verdict)
