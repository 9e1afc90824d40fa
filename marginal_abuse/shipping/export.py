"""Turn a run's best checkpoint into a bundle, with the thresholds that hold for that bundle."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.history import History
from marginal_abuse.evaluation.intervals import metrics_with_intervals
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.run import get_evaluation, load_pair
from marginal_abuse.evaluation.shipped import unlike_bundle
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.files import file_names, replacing_files
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import ONNX_EXTRA
from marginal_abuse.serving.bundle import CARD, GRAPHS, HISTORY, STANDARD, Bundle, check_destination
from marginal_abuse.serving.heads import Head
from marginal_abuse.shipping.card import model_card
from marginal_abuse.shipping.int8 import remove_graphs, try_int8
from marginal_abuse.shipping.predictions import complete_predictions, complete_shipped
from marginal_abuse.tasks import dotted

if TYPE_CHECKING:
    from marginal_abuse.shipping.bundling import Draft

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
        return self.thresholds.get("")

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    *,
    onnx: bool | None = False,
    int8: bool = False,
    int8_tolerance: float = 0.005,
    overwrite: bool = False,
    transformers: bool = False,
) -> Exported:
    """Write a run's best model as a bundle. The arguments are those of the `export` command.

    With `onnx=None`, which is the command's default, ONNX is added if the encoder converts.
    """
    run, out, onnx = RunFolder.of(run), Path(out), int8 or onnx
    if not run.best.is_file():
        raise UserError(f"There is no {run.best}. Give the run folder that `fit` wrote.")
    if onnx and not _can_convert():
        raise UserError(f"Exporting to ONNX needs more packages: {ONNX_EXTRA}")
    if not 0 <= int8_tolerance <= 1:
        raise UserError(f"int8_tolerance must be from 0 to 1, not {int8_tolerance:g}.")
    check_destination(out, overwrite)
    previous = file_names(out)

    # These load torch, which is slow, so they come after the checks.
    from marginal_abuse.shipping.bundling import Draft
    from marginal_abuse.shipping.standard import check_standard, write_standard

    complete_predictions(run)
    load_pair(run)  # refuses two splits that different models scored
    draft = Draft.of(run, Predictions.load(run.predictions("val")))
    model = draft.model
    if transformers:
        check_standard(model, run)
    with replacing_files(out, outdated=previous) as folder:
        bundle = _try_onnx(draft, folder) if onnx is None else draft.write(folder, onnx, int8)
        complete_shipped(run, bundle)
        evaluation = _evaluation(run)
        bundle = replace(bundle, heads=_certified(bundle.heads, evaluation))
        trial = None
        if transformers:
            draft.checks[STANDARD] = write_standard(draft.reference, bundle, folder / STANDARD)
        if int8:
            trial, of_int8 = try_int8(bundle, run, evaluation, int8_tolerance)
            if of_int8:  # it becomes the default backend, so the card's figures are its own
                evaluation = of_int8
                bundle = replace(bundle, int8_heads=_certified(bundle.heads, of_int8))
        if history := History.of_run(run, model.spec.data_record):
            history.save(folder / HISTORY)
        record: dict[str, Any] = {
            "weights": evaluation["weights"],
            "method": evaluation["method"],
            "encoder": _public_name(model.hparams["encoder"]),
            "simulated": bool(evaluation["simulated"]),
            "frozen": bool(model.hparams.get("frozen")),
            "training": model.spec.data_record["training"],
            "verdict": evaluation["verdict"]["status"],
            "checks": draft.checks,
            "int8": trial,
        }
        bundle.write(**record)
        card = model_card(evaluation, record, model.max_length, bundle.context)
        (folder / CARD).write_text(card, encoding="utf-8")
    _announce(evaluation)
    return Exported(out, record["verdict"], bundle.on("int8").thresholds)


def _can_convert() -> bool:
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def _try_onnx(draft: "Draft", folder: Path) -> Bundle:
    """Add ONNX where it is worth the time. Nobody asked for it, so it may not stop the export."""
    if draft.model.encoder.width < _LEAST_WIDTH:
        return draft.write(folder)
    if not _can_convert():
        logger.info("Bundles score several times as fast with more packages: %s", ONNX_EXTRA)
        return draft.write(folder)
    try:
        bundle = draft.write(folder, True)
        logger.info("With --int8, the bundle would also hold a faster, 8-bit model.")
        return bundle
    except Exception:  # if ONNX is not the cause, the second try fails in the same way
        remove_graphs(folder, *GRAPHS)
    bundle = draft.write(folder)
    logger.warning("This encoder does not convert to ONNX, so it runs on torch. --onnx says why.")
    return bundle


def _evaluation(run: RunFolder) -> dict[str, Any]:
    """The run's evaluation. A stored one keeps its thresholds, but claims no more than it can."""
    evaluation = get_evaluation(run)
    stored = [Predictions.of_run(run, split) for split in ("val", "test")]
    if any("n_units" not in view["test"] for view in view_evaluations(evaluation).values()):
        # The intervals of version 0.1 ignore groups and scarce positives.
        evaluation["test"] |= metrics_with_intervals(stored[1], evaluation["target"]["confidence"])
    if not evaluation.get("as_shipped") and (caution := unlike_bundle(*stored)):
        verdict, advice = evaluation["verdict"], "Run `evaluate` again, and then `export`."
        logger.warning("In %s, %s %s", run.evaluation, caution, advice)
        verdict["cautions"] = [*dict.fromkeys([*verdict["cautions"], caution])]
        if verdict["status"] == "fit":
            headline = f"Not shown fit to ship: long texts were judged by their start. {advice}"
            verdict |= {"status": "unproven", "headline": headline}
    return evaluation


def _certified(heads: Mapping[str, Head], evaluation: dict[str, Any]) -> dict[str, Head]:
    """The heads with an evaluation's calibrators and thresholds."""
    views, found = view_evaluations(evaluation), {}
    for question, head in heads.items():
        own = {view.name: views[question, view.name] for view in head.task.views}
        found[question] = replace(
            head,
            calibrators={n: Calibrator.from_state(view["calibrator"]) for n, view in own.items()},
            thresholds={n: view["threshold"]["value"] for n, view in own.items()},
        )
    return found


def _public_name(encoder: str) -> str:
    """A folder's path belongs to this machine, and may name its user."""
    path = Path(encoder)
    return path.name if path.is_absolute() else encoder


def _announce(evaluation: dict[str, Any]) -> None:
    verdict = evaluation["verdict"]
    doubtful = verdict["status"] in ("unfit", "unproven")
    logger.log(logging.WARNING if doubtful else logging.INFO, "%s", verdict["headline"])
    for names, view in view_evaluations(evaluation).items():
        name, threshold = dotted(*names), view["threshold"]
        if threshold["value"] is None:
            logger.warning(
                "The bundle has no threshold%s. %s",
                f" for {listed([name])}, so it flags no text as that"
                if name
                else ", so it flags no text",
                threshold["reason"],
            )
        else:
            logger.info("%s%s", f"{name}: " * bool(name), view["verdict"]["grounds"][0])
    if evaluation["simulated"]:
        logger.warning("The model comes from simulated data, and is of no use on real texts.")
