"""Score a split with a checkpoint, and write its predictions and metrics.

A Trainer scores every text's windows as a bundle would, on as many devices as it has.

A rank is one of the processes that score together.
"""

import logging
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import polars as pl

from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.datasets import is_simulated
from marginal_abuse.data.splits import unit_names
from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import compute_metrics
from marginal_abuse.evaluation.breakdowns import holds_hatecheck
from marginal_abuse.evaluation.predictions import Predictions, prediction_table
from marginal_abuse.files import replacing_files, write_json
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.runs import METRICS, PREDICTIONS, RunFolder
from marginal_abuse.serving.runs import scored_pooling
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.tasks import dotted
from marginal_abuse.training.checkpoints import on_first_rank
from marginal_abuse.training.config import Place, RunConfig
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.parsing import RunCLI
from marginal_abuse.training.trainer import Arguments, plain_messages, scoring_trainer

logger = logging.getLogger(__name__)

# Overriding one of these would misread the weights, or misname the method.
_FIXED = r"model$|(model|data)\.(encoder|readout|frozen|aggregator|soft|normalise|sentences)\b"
# With another value of one of these, the results are not the run's own. Pooling is judged apart.
_OTHER_RESULTS = r"model\.(?!pooling$|rater_scores|compile)|data\.source\.(gold|group)"


@plain_messages()
def score_checkpoint(
    config: RunConfig, command: str, out: Place | None, long_texts: str
) -> tuple[Path, Figures]:
    """Run the `command` `validate`, `test` or `predict` on the checkpoint that `config` names.

    Return (the folder that was written, the metrics of `score_split`). That folder is `out`, or by
    default the split's own in the run, if the results are the run's own, or else one beside it.
    `long_texts` is as in `train`. Every rank calls this.
    """
    cli = RunCLI(config.items(), command)
    path = Path(config["ckpt_path"])
    checkpoint = read_checkpoint(path)
    changes = cli.changes_since(checkpoint)
    for name, (before, now) in changes.items():
        if re.match(_FIXED, name):
            raise UserError(f"The checkpoint's {name} is {before}, and cannot become {now}.")
    if bool(context := checkpoint[KEY]["context"]) != bool(config["data.source.context"]):
        needs = f"the context columns {listed(context)}" if context else "no context"
        raise UserError(f"The model was trained to read {needs}. Set --context to match.")
    cli.model.restore(checkpoint)
    name = "val" if command == "validate" else command
    run = RunFolder(Path(config["trainer.default_root_dir"] or path.parent))

    # `evaluate` and `export` read the run's own folders, so only the run's own results go there.
    folder = run.path / name
    data = cli.datamodule
    data.truncate = long_texts == "truncate"
    data.attach(cli.model, training=False)
    if name == "val" and data.is_out_of_fold:
        raise UserError(
            f"This model learnt from all of these items, so they cannot validate it. "
            f"{run.predictions('val')} has each one's score from a model that did not."
        )
    pooling = config.get("model.pooling")
    if out or name == "predict" or not run.best.is_file():
        folder = Path(out or folder)
    elif (
        data.questions.fingerprint != checkpoint[KEY]["data"]["fingerprint"]
        or not path.samefile(run.best)
        or any(re.match(_OTHER_RESULTS, setting) for setting in changes)
        or config[f"trainer.limit_{name}_batches"]
        or config["trainer.fast_dev_run"]
    ):
        folder = run.path / f"{name}-other-{RunFolder.new().name}"
        logger.info(
            f"These are not the run's own labels, weights or settings, so the results go to "
            f"{folder}. To have `evaluate` and `export` use them, give --out {run.path / name}."
        )
    elif scored_pooling(run) not in (None, pooling):
        validated = run.path / f"val-with-{pooling}"
        if name == "test" and validated.is_dir():  # the two together are the way to ship a pooling
            shutil.copytree(validated, run.path / "val", dirs_exist_ok=True)
            logger.warning(f"After `validate` and `test` with it, {run} ships {pooling} pooling.")
        else:
            folder = run.path / f"{name}-with-{pooling}"
            logger.info(
                f"{run} keeps its pooling, so the results go to {folder}. To ship this one, run "
                f"`validate` and then `test` with --model.pooling {pooling}."
            )
    if folder == run.path / "predict" and holds_hatecheck(folder / PREDICTIONS):
        Predictions.load(folder / PREDICTIONS).save(run.hatecheck)  # for `evaluate` and `export`
    return folder, score_split(data, cli.trainer_arguments, name, folder)


def score_split(data: RaterDataModule, arguments: Arguments, name: str, out: Path) -> Figures:
    """Score a split with the data module's model, and write its predictions and metrics.

    Args:
        data: The data module, which has the model attached.
        arguments: Those of a Trainer.
        name: The split: `val`, `test` or `predict`.
        out: The folder to write.

    Returns:
        The figures of `compute_metrics` by name, such as `n_items` and `pr_auc`. `n_truncated`
        counts the texts past the length limit, and the `gold_` figures are against experts' labels,
        if there are any. For `predict`, there is only `n_items`.
    """
    model = data.model
    trainer = scoring_trainer(arguments, out.parent)
    data.attach(model, training=False, device=trainer.strategy.root_device)
    data.batches(name)  # bad input should fail before other ranks start
    model.outputs = {}
    with redirect_stdout(sys.stderr):  # Lightning draws its progress on standard output
        if name == "predict":
            trainer.predict(model, datamodule=data, return_predictions=False)
        else:
            (trainer.test if name == "test" else trainer.validate)(model, data, verbose=False)

    def write() -> Figures:
        """Write the predictions and, for labelled items, the metrics. Return the metrics."""
        predictions = _predictions(data, name)
        n_long = int(data.batches(name).tokens.is_long[model.outputs["row"]].sum())
        with replacing_files(out, outdated=[METRICS]) as scratch:
            predictions.save(scratch / PREDICTIONS)
            if name == "predict":
                return {"n_items": len(predictions)}
            metrics: Figures = compute_metrics(predictions) | {"n_truncated": n_long}
            for question in predictions.tasks:
                figures = metrics["questions"][question] if question else metrics
                figures |= _against_gold(predictions.question(question))
            write_json(
                scratch / METRICS, metrics | {"simulated": predictions.metadata["simulated"]}
            )
        return metrics

    return on_first_rank(trainer, write)


def _predictions(data: RaterDataModule, name: str) -> Predictions:
    """Return the model's latest scores, beside the items and votes of the split called `name`."""
    model = data.model
    batches = data.batches(name)
    settings = data.settings
    split = batches.split
    if not model.outputs:
        raise UserError(f"Nothing was scored: the trainer's limit on {name} batches is 0.")
    if (n_scored := len(model.outputs["row"])) < len(split.items):
        logger.warning(
            f"The limit on batches leaves {n_scored:,} of the {len(split.items):,} items in the "
            "results."
        )
    is_long = batches.tokens.is_long
    table = prediction_table(
        split.items,
        split.questions,
        model.spec.tasks,
        {member.question: member.outputs for member in model.members},
        truncated=is_long & data.truncate,
        long_text=is_long if is_long.any() and not data.truncate else None,
        unit=split.questions and unit_names(split.items, settings.source),
    )
    if is_out_of_fold := name == "val" and data.is_out_of_fold:
        table = table.with_columns(
            pl.Series(dotted(member.question, "windows"), member.outputs["windows"].tolist())
            for member in model.members
        )
    method = type(model).__name__
    if "pooling" in model.hparams:
        method += f", {model.hparams['pooling']} pooling"
    elif settings.teacher:
        method += " distilled from another model"
    else:
        aggregator = type(settings.aggregator).__name__ if settings.aggregator else "MajorityVote"
        method += f" on {'soft' if settings.soft else 'hard'} {aggregator} targets"
    raters = {m.question: m.crowd.raters for m in model.members if "rater_scores" in m.outputs}
    metadata = {
        "split": name,
        "method": method,
        "encoder": model.hparams.encoder,
        "weights": weights_hash(model),
        "pooling": model.hparams.get("pooling"),
        # A frozen model is a preview, unless `build` has compared it with the others.
        "frozen": model.hparams.frozen and not settings.cross_fit,
        "out_of_fold": is_out_of_fold,
        "shipped": True,
        "precision": model.trainer.precision,
        "data_fingerprint": split.questions and data.questions.fingerprint,
        "simulated": is_simulated(settings.source.path),
        "raters": raters.get("", raters or None),
        "questions": {question: task.state() for question, task in model.spec.tasks.items()},
        "context": list(split.context),
        "gold_sample": settings.source.gold_sample,
        "backgrounds": backgrounds_among_items(data.questions) if split.questions else [],
    }
    return Predictions(table, metadata)


def _against_gold(predictions: Predictions) -> Figures:
    """Return one question's figures against the experts' labels, or an empty dict if it has none.

    The keys are those of `compute_metrics` with the prefix `gold_`, less `views`.
    `gold_vote_accuracy` is the share of the experts' items on which the raters' majority is right.
    """
    if not (experts := predictions.by_experts()):
        return {}
    figures = compute_metrics(experts)
    figures.pop("views", None)
    figures["vote_accuracy"] = (
        predictions.positions[predictions.has_gold] == experts.positions
    ).mean()
    return {f"gold_{name}": value for name, value in figures.items()}
