"""Train the model that a `RunConfig` describes, or resume it.

Most models are trained in optimiser steps. Two kinds take none. A frozen model leaves its encoder
as it is, and its head is solved directly. A model with a `first_step` takes that checkpoint's
weights, and fits only its pooling. A rank is one of the processes that train together.
"""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path

import torch
from lightning import Trainer

from marginal_abuse.data.history import History
from marginal_abuse.errors import UserError
from marginal_abuse.files import naming_errors
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.models.second_step import SecondStep
from marginal_abuse.runs import LAST, RunFolder
from marginal_abuse.training.checkpoints import (
    Checkpoints,
    RunLock,
    batch_plan,
    count_ranks,
    on_first_rank,
)
from marginal_abuse.training.config import USUAL_EPOCHS, RunConfig, diff, enough_epochs
from marginal_abuse.training.frozen import solve
from marginal_abuse.training.parsing import RunCLI
from marginal_abuse.training.scoring import score_split
from marginal_abuse.training.trainer import fitting_trainer, plain_messages

logger = logging.getLogger(__name__)

# A resumed run may change these. They change neither the batches nor the weights, or the data's
# fingerprint covers them.
_FREE = ("model.rater_scores", "model.compile", "data.source.", "data.unseen")


@plain_messages()
def train(config: RunConfig, score: Sequence[str] = (), long_texts: str = "windows") -> RunFolder:
    """Train, score the splits named in `score`, and return the run's folder.

    `long_texts` says how a text past the length limit is read: whole, in `windows`, or with
    `truncate` by its start. Every rank calls this.
    """
    first_step = config.get("model.first_step")
    has_steps = not (first_step or config["model.frozen"])
    lock = _locate(config, has_steps)
    cli = RunCLI(config.items())
    model = cli.model
    data = cli.datamodule
    data.truncate = long_texts == "truncate"
    # A run keeps the encoders that it began with, and their commits or its lack of them.
    path = (RunFolder(lock.resumed.parent) if lock.resumed else lock.run).config
    record = RunConfig.of(path if path.is_file() else {})
    config = config.with_encoders(data.choose_encoder, record if lock.may_continue else {})
    if record or not lock.resumed:
        names = map(str, record.values())
        config = config.with_commits({name.rpartition("@")[0] or name: name for name in names})
    model.hparams.encoder = config["model.encoder"]
    if name := config.get("data.aggregator.encoder"):
        vars(data.settings.aggregator)["encoder"] = name
    arguments = cli.trainer_arguments
    data.seed = int(config["seed_everything"])
    if config["model.frozen"]:  # solving a head needs neither several devices nor half precision
        if any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
            raise UserError(
                "A frozen model trains in one process, and several were started. Run the command "
                "without torchrun, or with an srun of one task."
            )
        arguments |= {"devices": 1, "num_nodes": 1, "strategy": "auto", "precision": "32-true"}
    elif data.settings.cross_fit:  # the fold that will judge the model may not choose its epoch
        arguments["limit_val_batches"] = 0

    run = lock.run
    checkpoints = Checkpoints(run, config["checkpoint_minutes"], data.seed)
    trainer = fitting_trainer(arguments, lock, checkpoints)
    epochs_before = _restore(cli, trainer, lock.resumed) if lock.resumed else 0
    if first_step and isinstance(model, SecondStep):
        model.load_first_step(data.questions.fingerprint)
    if model.hparams.frozen:
        logger.info(
            "This is a preview: the encoder is frozen, so only the last layer learns. Without "
            "--frozen, the model is usually better."
        )
    data.attach(model, training=True, device=trainer.strategy.root_device)

    if config["trainer.max_epochs"] is None and config["trainer.max_steps"] == -1:
        # A student gets one pass more, since a teacher's scores hold less noise to overfit.
        least = USUAL_EPOCHS + 1 if data.settings.teacher else USUAL_EPOCHS
        size = data.settings.batch_size * count_ranks(trainer) * trainer.accumulate_grad_batches
        usual = enough_epochs(len(data.prepared.train.items), size, least)
        trainer.fit_loop.max_epochs = epochs_before if epochs_before > 0 else usual
        config |= {"trainer.max_epochs": trainer.max_epochs}
    lock.config = f"# The labels' fingerprint is {data.questions.fingerprint}.\n{config.to_yaml()}"

    # Lightning draws its progress on standard output, and its loggers write in the run's folder.
    with closing(lock), redirect_stdout(sys.stderr), naming_errors(run.path):
        if has_steps:
            precision = torch.get_float32_matmul_precision()
            if trainer.strategy.root_device.type == "cuda":  # use its tensor cores, in TF32
                torch.set_float32_matmul_precision("high")
            try:
                trainer.fit(model, datamodule=data, ckpt_path=lock.resumed, weights_only=True)
            finally:
                torch.set_float32_matmul_precision(precision)
        else:
            _fit_without_steps(cli, trainer)
        if arguments["fast_dev_run"]:  # which writes no checkpoint
            return run
        history = History.of_record(model.spec.data_record)

        def finish() -> list[str]:
            """Record the run as finished, and return the splits that are still to be scored."""
            history.save(run.history)
            run.unfinished.unlink(missing_ok=True)
            return [split for split in score if not run.predictions(split).exists()]

        score = on_first_rank(trainer, finish)
        if config["trainer.limit_val_batches"] == 0:  # the user has turned validation off
            score = [split for split in score if split != "val"]
        if score and has_steps:  # only the first rank need see the run's folder
            best = read_checkpoint(run.best) if trainer.is_global_zero else {}
            model.restore(trainer.strategy.broadcast(best))
        # As `validate` would score, with none of what was meant for training.
        kept = ("accelerator", "devices", "num_nodes", "enable_progress_bar")
        arguments = {name: arguments[name] for name in kept}
        if trainer.world_size > 1:
            arguments["plugins"] = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        for split in score:
            score_split(data, arguments, split, run.path / split)
    return run


def _locate(config: RunConfig, has_steps: bool) -> RunLock:
    """Return the lock on the run's folder, not yet taken. It also names any checkpoint to resume.

    Only a model that `has_steps` of an optimiser has a last.ckpt to resume from.
    """
    folder = config["trainer.default_root_dir"]
    resume = config["resume"]
    if config["ckpt_path"]:
        path = Path(config["ckpt_path"])
        run = RunFolder(Path(folder or path.parent))
        return RunLock(run, path.parent.resolve() == run.path.resolve(), path)
    if resume and not folder:
        raise UserError("--resume needs the run's folder: --out RUN.")
    run = RunFolder(Path(folder)) if folder else RunFolder.new()
    return RunLock(run, resume, run.last if resume and has_steps and run.last.exists() else None)


def _restore(cli: RunCLI, trainer: Trainer, path: Path) -> int:
    """Give `cli.model` a checkpoint's weights, and return its run's `max_epochs`, or 0 if unset.

    Refuse if the batches or the optimiser's state would no longer be the same.
    """
    checkpoint = read_checkpoint(path)
    stored = checkpoint[KEY]
    if "plan" not in stored:
        raise UserError(f"{path} holds weights only. Resume from {LAST}.")
    changes = diff(stored["plan"], batch_plan(trainer)) | cli.changes_since(checkpoint)
    for name, (before, now) in changes.items():
        if not name.startswith(_FREE):
            raise UserError(
                f"Cannot resume: {name} was {before!r} and is now {now!r}. Start a new run in "
                "another folder."
            )
    data = cli.datamodule
    if draws := changes.get("data.source.draw"):  # the default may have changed since it began
        data.settings = replace(data.settings, source=replace(data.settings.source, draw=draws[0]))
    crowds = cli.model.restore(checkpoint).spec.crowds
    data.attach(cli.model, training=False, device=trainer.strategy.root_device)
    prepared = data.prepared
    if stored["data"]["fingerprint"] != prepared.questions.fingerprint:
        raise UserError("Cannot resume: the data (texts, raters, votes or splits) has changed.")
    if any(crowd.raters != prepared.crowds[name].raters for name, crowd in crowds.items()):
        raise UserError("Cannot resume: the training raters are not those of the checkpoint.")
    return stored["schedule"]["max_epochs"] or 0


def _fit_without_steps(cli: RunCLI, trainer: Trainer) -> None:
    """Solve a frozen model's head, or fit a pooling on a first step, and write best.ckpt."""
    model = cli.model
    data = cli.datamodule
    if model.hparams.frozen:
        model.to(trainer.strategy.root_device)
        data.cache_features()
    if not model.hparams.get("first_step"):
        solve(model, data.batches("train"), data.batches("val"), data.is_out_of_fold)
    # A second step fits its pooling as this starts, and the checkpoint is written as it ends.
    if not trainer.validate(model, data, verbose=False):
        raise UserError(
            "This model needs the validation split to be fitted, but validation is turned off. "
            "Check --trainer.limit_val_batches."
        )
