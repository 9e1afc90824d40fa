"""Score a split with a checkpoint, and write its predictions and metrics."""

import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data import Source, load_texts, storable
from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.datasets import is_simulated
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import replacing_files, write_json
from marginal_abuse.models import Classifier
from marginal_abuse.models.checkpoint import weights_hash
from marginal_abuse.runs import METRICS, PREDICTIONS, RunFolder
from marginal_abuse.tables import write_table
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.messages import plain_messages
from marginal_abuse.training.overrides import check_same_meaning, check_same_model
from marginal_abuse.training.ranks import on_first_rank
from marginal_abuse.training.settings import Settings
from marginal_abuse.training.trainer import evaluation_trainer

logger = logging.getLogger(__name__)

# Lightning starts further devices by running the caller's whole script again.
ONE_DEVICE = {"trainer.devices": 1}
Place = str | os.PathLike[str]


@dataclass(frozen=True)
class SplitResults:
    """The folder that `validate`, `test` or `predict` wrote, and its figures."""

    folder: Path
    metrics: dict[str, Any]

    @property
    def predictions(self) -> Predictions:
        return Predictions.load(self.folder / PREDICTIONS)


def validate(run: Place, data: Any = None, **options: Any) -> SplitResults:
    """Score the validation split. The arguments are those of `test`."""
    return _call("validate", run, data, **options)


def test(run: Place, data: Any = None, **options: Any) -> SplitResults:  # noqa: PT028
    """Score the test split.

    Args:
        run: A run folder, whose best.ckpt is used, or a checkpoint file.
        data: Other labels than those of training: a path, a `Source` or a frame.
        **options: `out`, the folder for the results; `settings`, which override the checkpoint's,
            as in `{"model.pooling": "vote"}`; and fields of `Source`.
    """
    return _call("test", run, data, **options)


def predict(run: Place, data: Any = None, **options: Any) -> SplitResults:
    """Score every text of `data`, which needs no labels. The arguments are those of `test`."""
    return _call("predict", run, data, **options)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest runs it wherever it is imported


def _call(
    command: str,
    run: Place,
    data: Any,
    out: Place | None = None,
    settings: Mapping[str, Any] | None = None,
    **source: Any,
) -> SplitResults:
    checkpoint = RunFolder(Path(run)).best if Path(run).is_dir() else Path(run)
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(data, str | os.PathLike) and not Source.is_config(data):
            source["path"] = os.fspath(data)  # the checkpoint knows how to read it
        elif command == "predict" and not isinstance(data, Source | str | os.PathLike | None):
            write_table(load_texts(data, **source), path := Path(folder, "texts.parquet"))
            saved = asdict(
                Source(str(path), item="item", text="text", context=source.get("context"))
            )
            source = {k: v for k, v in saved.items() if v or k != "context"}  # or the checkpoint's
        elif data is not None:
            source = asdict(storable(data, Path(folder), **source))
        own = {"ckpt_path": checkpoint} | ({"out": Path(out)} if out else {})
        own |= {f"data.source.{name}": value for name, value in source.items()}
        return score_checkpoint(Settings(command, [ONE_DEVICE, settings or {}, own]))


@plain_messages()
def score_checkpoint(settings: Settings) -> SplitResults:
    """Do the work of `validate`, `test` or `predict`. Every rank calls this."""
    model, data, config = settings.model, settings.datamodule, settings.config
    assert settings.checkpoint is not None
    check_same_model(model, settings.checkpoint)
    check_same_meaning(model, data, settings.checkpoint)
    data.use(model.restore(settings.checkpoint).spec)
    name = "val" if settings.command == "validate" else settings.command
    run = RunFolder(Path(config.trainer.default_root_dir or Path(config.ckpt_path).parent))
    return score_split(settings, name, Path(config.out or run.predictions(name).parent))


def score_split(settings: Settings, name: str, out: Path) -> SplitResults:
    model, data = settings.model, settings.datamodule
    arguments = settings.trainer_arguments
    if settings.command == "fit":  # as `validate` would, with none of what was meant for training
        kept = ("accelerator", "devices", "num_nodes", "enable_progress_bar")
        arguments = {name: arguments[name] for name in kept}
    trainer = evaluation_trainer(arguments, out.parent)
    if data.split(name).items.is_empty():  # bad input should fail before other ranks start
        raise UserError(f"{data.source.path} has no texts to score.")
    model.outputs = {}
    with redirect_stdout(sys.stderr):  # Lightning draws its progress on standard output
        if name == "predict":
            trainer.predict(model, datamodule=data, return_predictions=False)
        else:
            (trainer.test if name == "test" else trainer.validate)(model, data, verbose=False)
    results = SplitResults(out, {})
    on_first_rank(trainer, lambda: results.metrics.update(_write(model, data, name, out)))
    return results


def _write(model: Classifier, data: RaterDataModule, name: str, out: Path) -> dict[str, Any]:
    """Write the predictions and, with labels, the metrics. Return the metrics."""
    split = data.split(name)
    if not model.outputs:
        raise UserError(f"Nothing was scored: the trainer's limit on {name} batches is 0.")
    rows = model.outputs["row"]
    if len(rows) < len(split.items):
        counts = f"{len(rows):,}", f"{len(split.items):,}"
        logger.warning("The limit on batches leaves %s of the %s items in the results.", *counts)
    outputs = {member.question: member.outputs for member in model.members}
    table = split.predictions(model.spec.tasks, outputs, data.truncated[name])
    raters = {m.question: m.crowd.raters for m in model.members if "rater_scores" in m.outputs}
    metadata = {
        "split": name,
        "method": _method_name(model, data),
        "encoder": model.hparams["encoder"],
        "weights": weights_hash(model),
        "pooling": model.hparams.get("pooling"),
        "frozen": model.hparams["frozen"],
        "precision": str(model.trainer.precision),
        "data_fingerprint": split.questions and data.questions.fingerprint,
        "simulated": is_simulated(data.source.path),
        "raters": raters.get("", raters or None),
        "questions": {name: task.state() for name, task in model.spec.tasks.items()},
        "context": list(split.context),
        "backgrounds": backgrounds_among_items(data.questions) if split.questions else [],
    }
    predictions = Predictions(table, metadata)
    with replacing_files(out, outdated=[METRICS]) as scratch:
        predictions.save(scratch / PREDICTIONS)
        if split.questions is None:
            return {"n_items": len(predictions)}
        metrics = {**compute_metrics(predictions), "n_truncated": table["truncated"].sum()}
        for question in predictions.tasks:
            own = metrics["questions"][question] if question else metrics
            own |= _against_gold(predictions.question(question))
        write_json(scratch / METRICS, {**metrics, "simulated": metadata["simulated"]})
    return metrics


def _against_gold(predictions: Predictions) -> dict[str, Any]:
    """The model's figures on the experts' items, and how often the raters' vote is right there."""
    if not predictions.has("gold") or (known := predictions.table.drop_nulls("gold")).is_empty():
        return {}
    task, gold = predictions.tasks[""], pl.col("gold")
    sure = {f"share_{name}": gold == k for k, name in enumerate(task.classes)}
    table = known.with_columns(**sure, label=gold, soft_label=gold)
    figures = compute_metrics(Predictions(table, predictions.metadata))
    figures.pop("views", None)
    figures["vote_accuracy"] = (known["label"] == known["gold"]).mean()
    return {f"gold_{name}": value for name, value in figures.items()}


def _method_name(model: Classifier, data: RaterDataModule) -> str:
    """A short description, such as `Baseline on soft MajorityVote targets`."""
    if "pooling" in model.hparams:
        return f"{type(model).__name__}, {model.hparams['pooling']} pooling"
    if data.teacher:
        return f"{type(model).__name__} distilled from another model"
    aggregator = type(data.aggregator).__name__ if data.aggregator else "MajorityVote"
    return f"{type(model).__name__} on {'soft' if data.soft else 'hard'} {aggregator} targets"
