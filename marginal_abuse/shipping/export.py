"""The `export` command: a run's best model as a bundle, with thresholds that hold for the bundle.

The 8-bit model gives other scores than the checkpoint, so it is evaluated again for its own.
"""

import logging
import shlex
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import EvaluationResult
from marginal_abuse.evaluation.metrics import metrics_with_intervals
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.report import not_as_shipped, threshold_line
from marginal_abuse.files import file_names, replacing_files
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import ONNX_EXTRA
from marginal_abuse.serving.bundle import CARD, GRAPHS, STANDARD, Bundle, check_destination
from marginal_abuse.shipping.card import model_card
from marginal_abuse.shipping.evaluate import PathLike, only_threshold
from marginal_abuse.shipping.run_predictions import (
    RunPredictions,
    complete_predictions,
    current_evaluation,
)
from marginal_abuse.stats.metrics import aucs, can_be_judged, mean_aucs

if TYPE_CHECKING:
    from marginal_abuse.shipping.bundling import Reference

logger = logging.getLogger(__name__)

_LEAST_WIDTH = 128  # a narrower encoder, such as `scratch`, is fast enough on torch


@dataclass(frozen=True)
class Exported:
    """What `export` wrote, and the evaluation's verdict on it. `Scorer.load` takes it as a path.

    `status`, `threshold` and `thresholds` are those of the bundle's default backend.
    """

    path: Path
    status: str
    thresholds: dict[str, float | None]

    @property
    def threshold(self) -> float | None:
        """The threshold of a model that makes one decision."""
        return only_threshold(self.thresholds)

    def show(self) -> None:
        """Say what to do with the bundle."""
        out = shlex.quote(str(self.path))
        logger.info(f"Wrote {out}. Next: marginal-abuse score {out} TEXTS.csv, or serve {out}")

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    run: PathLike,
    out: PathLike,
    *,
    onnx: bool | None = None,
    int8: bool = False,
    int8_tolerance: float = 0.005,
    overwrite: bool = False,
    transformers: bool = False,
) -> Exported:
    """Write a trained model as a bundle: a folder that `score` and `serve` load.

    It takes the threshold that `evaluate` chose, or else the one with the best F1 on the
    validation items.

    Args:
        run: The run folder that `fit` wrote.
        out: A new or empty folder.
        onnx: Add an ONNX copy of the model, which gives the same scores faster and without torch.
            By default it is added if the `onnx` extra is installed and the encoder converts.
            --no_onnx leaves it out.
        int8: Also add a copy with 8-bit weights, which is faster still, if it ranks the validation
            texts about as well. It gets its own threshold, and becomes the bundle's default.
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
    run, out, onnx = RunFolder.of(run), Path(out), int8 or onnx
    if not run.best.is_file():
        raise UserError(f"There is no {run.best}. Give the run folder that `fit` wrote.")
    if onnx and not _can_convert():
        raise UserError(f"Exporting to ONNX needs more packages: {ONNX_EXTRA}")
    if not 0 <= int8_tolerance <= 1:
        raise UserError(f"int8_tolerance must be from 0 to 1, not {int8_tolerance:g}.")
    check_destination(out, overwrite)

    # These load torch, which is slow, so they come after the checks.
    from marginal_abuse.shipping.bundling import Reference
    from marginal_abuse.shipping.transformers_export import check_standard, write_standard

    complete_predictions(run)
    stored = RunPredictions.load(run)
    reference = Reference.of(run, stored.validation)
    model = reference.model
    if transformers:
        check_standard(model, run)
    shipped = stored.as_shipped(reference.scorer)
    evaluation = _without_outdated_claims(current_evaluation(run, shipped), stored)
    with replacing_files(out, outdated=file_names(out)) as folder:
        if onnx is None:
            bundle = _try_onnx(reference, folder)
        else:
            bundle = reference.write(folder, onnx, int8)
        bundle = replace(
            bundle, calibrators=evaluation.calibrators, thresholds=evaluation.thresholds
        )
        if transformers:
            reference.checks[STANDARD] = write_standard(reference, bundle, folder / STANDARD)
        trial = None
        if int8:
            trial, of_int8 = _try_int8(bundle, shipped, evaluation, int8_tolerance)
            if of_int8:  # it becomes the default backend, so the card's figures are its own
                evaluation = of_int8
                rounded = replace(
                    bundle, calibrators=of_int8.calibrators, thresholds=of_int8.thresholds
                )
                bundle = replace(bundle, int8=rounded)
        record: dict[str, Any] = {
            "weights": evaluation.weights,
            "method": evaluation.method,
            "encoder": _public_name(model.hparams["encoder"]),
            "simulated": bool(evaluation.simulated),
            "frozen": bool(model.hparams.get("frozen")),
            "training": model.spec.data_record["training"],
            "verdict": evaluation.verdict.status,
            "checks": reference.checks,
            "int8": trial,
        }
        bundle.write(**record)
        card = model_card(evaluation, record, model.max_length, bundle.context)
        (folder / CARD).write_text(card, encoding="utf-8")
    _announce(evaluation)
    return Exported(out, evaluation.verdict.status, evaluation.thresholds)


def _can_convert() -> bool:
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def _try_onnx(reference: "Reference", folder: Path) -> Bundle:
    """Write the bundle, with ONNX where that is worth the time and the encoder converts."""
    if reference.model.encoder.width < _LEAST_WIDTH:
        return reference.write(folder)
    if not _can_convert():
        logger.info("Bundles score several times as fast with more packages: %s", ONNX_EXTRA)
        return reference.write(folder)
    try:
        bundle = reference.write(folder, onnx=True)
        logger.info("With --int8, the bundle would also hold a faster, 8-bit model.")
        return bundle
    except Exception:  # if ONNX is not the cause, the second try fails in the same way
        _remove_graphs(folder, *GRAPHS)
    bundle = reference.write(folder)
    logger.warning("This encoder does not convert to ONNX, so it runs on torch. --onnx says why.")
    return bundle


def _remove_graphs(folder: Path, *backends: str) -> None:
    for backend in backends:
        for path in folder.glob(f"{GRAPHS[backend]}*"):  # a large graph has a second file
            path.unlink()


def _try_int8(
    bundle: Bundle, stored: RunPredictions, float32: EvaluationResult, tolerance: float
) -> tuple[dict[str, Any], EvaluationResult | None]:
    """Return what was measured on validation, and int8's own evaluation for the same target.

    If it loses more than `tolerance` of PR AUC, its files are removed and it has no evaluation.
    """
    rescore = partial(Scorer(bundle, "int8").rescore, everything=True)
    logger.info(f"Measuring int8 on {len(stored.validation):,} validation texts.")
    validation = rescore(stored.validation)
    trial = _int8_trial(stored.validation, validation, tolerance)
    if not trial["accepted"]:
        _remove_graphs(bundle.path, "int8")
        return trial, None
    logger.info(f"Choosing int8's own threshold, and testing it on {len(stored.test):,} texts.")
    cases = stored.hatecheck and rescore(stored.hatecheck)
    rounded = RunPredictions(stored.run, validation, rescore(stored.test), cases)
    result = rounded.assess(float32.target, slices=(), groups=float32.public_groups)
    if lack := _what_int8_lacks(float32, result):
        logger.warning("int8 is the bundle's default, but %s. Consider leaving --int8 out.", lack)
    return trial, result


def _int8_trial(before: Predictions, after: Predictions, tolerance: float) -> dict[str, Any]:
    """Return what rounding to int8 does to PR AUC on validation, and whether that is accepted."""
    mean, new_mean = (mean_aucs(each.labelled_scores())["pr_auc"] for each in (before, after))
    trial: dict[str, Any] = {
        "accepted": mean is not None and mean - (new_mean or 0) <= tolerance,
        "tolerance": tolerance,
        "n_texts": len(before),
        "mean_difference": float(np.abs(after.decision_scores - before.decision_scores).mean()),
        "float32": {"pr_auc": mean},
        "int8": {"pr_auc": new_mean},
    }
    change = f"by {(new_mean or 0) - mean:+.4f}" if mean else "by an amount that cannot be measured"
    losses = {}
    for name in before.decisions:
        old, new = before.decision(name), after.decision(name)
        if name and can_be_judged(old.labels):
            was, now = (aucs(each.labels, each.scores)["pr_auc"] or 0 for each in (old, new))
            losses[name] = was - now
    if losses:
        name = max(losses, key=losses.__getitem__)
        trial["worst"] = {"name": name, "figure": "PR AUC", "loss": losses[name]}
        change += f" on average (at worst by {0 - losses[name]:+.4f}, for {name})"
    if trial["accepted"]:
        logger.info("On validation, int8 changes PR AUC %s, which is allowed.", change)
    else:
        logger.warning(
            f"int8 is left out: on validation it changes PR AUC {change}, and --int8_tolerance is "
            f"{tolerance:g}."
        )
    return trial


def _what_int8_lacks(float32: EvaluationResult, int8: EvaluationResult) -> str | None:
    """Return what only float32's evaluation has. Test figures must not sway the user's choice."""
    for before, after in zip(float32.decisions, int8.decisions, strict=True):
        if after.threshold.value is None and before.threshold.value is not None:
            return "none of its thresholds meets the target on validation"
        if (before.gold or {}).get("n_items") != (after.gold or {}).get("n_items"):
            return "it cannot be tested on the labels of `evaluate --gold`"
        if before.hatecheck and not after.hatecheck:
            return "it cannot be tested on the cases of `evaluate --hatecheck`"
    return None


def _public_name(encoder: str) -> str:
    """Return an encoder's name without its path, which may name this machine's user."""
    path = Path(encoder)
    return path.name if path.is_absolute() else encoder


def _announce(evaluation: EvaluationResult) -> None:
    doubtful = evaluation.verdict.status in ("unfit", "unproven")
    logger.log(logging.WARNING if doubtful else logging.INFO, "%s", evaluation.verdict.headline)
    for decision in evaluation.decisions:
        name, threshold = decision.name, decision.threshold
        if threshold.value is not None:
            logger.info("%s%s", f"{name}: " if name else "", threshold_line(decision))
        elif name:
            logger.warning(
                f"The bundle has no threshold for {listed([name])}, so it flags no text as that. "
                f"{threshold.reason}"
            )
        else:
            logger.warning(f"The bundle has no threshold, so it flags no text. {threshold.reason}")
    if evaluation.simulated:
        logger.warning("The model comes from simulated data, and is of no use on real texts.")


def _without_outdated_claims(result: EvaluationResult, stored: RunPredictions) -> EvaluationResult:
    """Return an evaluation with its thresholds, and without claims that the bundle may not meet."""
    if "n_units" not in result.decisions[0].test:  # MIGRATION: its intervals ignored groups
        intervals = metrics_with_intervals(stored.test, result.target.confidence)
        result = replace(result, test=result.test | intervals)
    if result.as_shipped:
        return result
    splits = (Predictions.load(stored.run.predictions(split)) for split in ("val", "test"))
    if not (count := sum(len(split.rows_to_rescore()) for split in splits)):
        return result
    caution, advice = not_as_shipped(count), "Run `evaluate` again, and then `export`."
    logger.warning("In %s, %s %s", stored.run.evaluation, caution, advice)
    cautions = [*dict.fromkeys([*result.verdict.cautions, caution])]
    verdict = replace(result.verdict, cautions=cautions)
    if verdict.status == "fit":
        headline = f"Not shown fit to ship: long texts were judged by their start. {advice}"
        verdict = replace(verdict, status="unproven", headline=headline)
    return replace(result, verdict=verdict)
