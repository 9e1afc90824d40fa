"""Train a model."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning import Trainer

from marginal_abuse.data import Source, storable
from marginal_abuse.epochs import USUAL_EPOCHS, enough_epochs
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.exposure import save_used
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.models.second_step import SecondStep
from marginal_abuse.presets import locate, preset
from marginal_abuse.runs import LAST, RunFolder
from marginal_abuse.training.callbacks import FitPooling, Pace, SeedEachBatch
from marginal_abuse.training.claim import Claim, check_same_run
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.frozen import solve
from marginal_abuse.training.messages import plain_messages
from marginal_abuse.training.overrides import check_same_model
from marginal_abuse.training.preparing import prepare
from marginal_abuse.training.provenance import history_of
from marginal_abuse.training.ranks import count_ranks, on_first_rank
from marginal_abuse.training.settings import Layer, Settings
from marginal_abuse.training.testing import ONE_DEVICE, score_split
from marginal_abuse.training.trainer import fitting_trainer

logger = logging.getLogger(__name__)


def fit(
    data: Any = None,
    method: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    encoder: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    configs: Iterable[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
    score: Sequence[str] = (),
    **source: Any,
) -> RunFolder:
    """Train a model on one device, and return its run folder.

    Args:
        data: Whatever `load` takes, or a data config. A frame's votes are saved in the run folder.
        method: The name of a config in configs/method; `shared_rater` by default.
        out: The run folder; by default a new one under runs/.
        encoder: A Hugging Face name or folder, or `scratch` for a tiny untrained BERT.
        seed: The run's seed; 0 by default.
        resume: Whether to go on from the folder's last.ckpt, if it has one.
        configs: Config files, as `--config` takes them.
        settings: Any other setting of the command, such as `{"trainer.max_epochs": 3}`.
        score: The splits, of `val` and `test`, to score with the best weights afterwards.
        **source: Fields of `Source`, such as `positive="toxic"`.
    """
    if unknown := set(score) - {"val", "test"}:
        raise UserError(f"`score` takes a list of val and test, not {sorted(unknown)}.")
    paths = [locate(config) for config in configs]
    if data is not None:
        if not isinstance(data, Source | str | os.PathLike):  # a frame is read before the configs
            for config in filter(Path.is_file, paths[::-1]):
                source = (Source.fields_in(config.read_bytes()) or {}) | {"path": None} | source
        out = out or (settings or {}).get("trainer.default_root_dir") or RunFolder.new()
        given, source = {"path", *source}, asdict(storable(data, Path(out), **source))
        if isinstance(data, str | os.PathLike) and not Source.is_config(data):
            source = {k: v for k, v in source.items() if k in given}  # `configs` may say the rest
    named = {
        "model.encoder": encoder,
        "seed_everything": seed,
        "resume": resume or None,
        "trainer.default_root_dir": out and os.fspath(out),
    }
    layers: list[Layer] = [ONE_DEVICE, *([preset("method", method)] if method else [])]
    layers += [*paths, {f"data.source.{name}": v for name, v in source.items()}]
    layers += [settings or {}, {name: value for name, value in named.items() if value is not None}]
    return train(Settings("fit", layers), score)


@plain_messages()
def train(settings: Settings, score: Sequence[str] = ()) -> RunFolder:
    """Train the model that the settings describe. Every rank calls this."""
    model, data, config = settings.model, settings.datamodule, settings.config
    first_step = model.hparams.get("first_step")
    has_steps = not (first_step or model.hparams["frozen"])
    if model.hparams["frozen"]:  # solving a head needs neither several devices nor half precision
        if any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
            raise UserError(
                "A frozen model trains in one process, and several were started. Run the command "
                "without torchrun, or with an srun of one task."
            )
        alone = {"devices": 1, "num_nodes": 1, "strategy": "auto", "precision": "32-true"}
        settings.trainer_arguments |= alone
    path, checkpoint = config.ckpt_path and Path(config.ckpt_path), settings.checkpoint
    folder = config.trainer.default_root_dir or (path and path.parent)
    if config.resume and not folder:
        raise UserError("--resume needs the run's folder: --trainer.default_root_dir RUN.")
    run = RunFolder(Path(folder)) if folder else RunFolder.new()
    may_continue = path.parent.resolve() == run.path.resolve() if path else config.resume
    if config.resume and not path and has_steps and run.last.exists():
        path, checkpoint = run.last, read_checkpoint(run.last)
    seed = int(config.seed_everything)
    claim = Claim(run, settings.as_yaml, may_continue, resumed=checkpoint is not None)
    pooling = FitPooling(data.training_sample)
    callbacks = [SeedEachBatch(seed), pooling, Pace(data.batch_size, bool(data.teacher)), claim]
    trainer = fitting_trainer(settings.trainer_arguments, run, callbacks, config.checkpoint_minutes)
    epochs_before = 0
    if checkpoint:
        check_same_model(model, checkpoint)
        if "plan" not in checkpoint[KEY]:
            raise UserError(f"{path} holds weights only. Resume from {LAST}.")
        data.recall(checkpoint[KEY]["data"])
        check_same_run(checkpoint[KEY], trainer, model, data, seed)
        model.restore(checkpoint)
        epochs_before = checkpoint[KEY]["schedule"]["max_epochs"] or 0
        checkpoint = settings.checkpoint = None  # Lightning reads it again, and it is large
    if first_step and isinstance(model, SecondStep):
        model.load_first_step(data.questions.fingerprint)
    if model.hparams["frozen"]:
        logger.info(
            "This is a preview: the encoder is frozen, so only the last layer learns. Without "
            "--model.frozen, the model is usually better."
        )
    spec = prepare(model, data, seed)
    if config.trainer.max_epochs is None and config.trainer.max_steps == -1:
        epochs = epochs_before if epochs_before > 0 else _epochs(trainer, data, seed)
        trainer.fit_loop.max_epochs = config.trainer.max_epochs = epochs
    data.use(
        spec, model.to(trainer.strategy.root_device).encoder if model.hparams["frozen"] else None
    )
    with closing(claim), redirect_stdout(sys.stderr):  # where Lightning draws its progress
        if has_steps:
            trainer.fit(model, datamodule=data, ckpt_path=path, weights_only=True)
            if score:
                model.restore(read_checkpoint(run.best))
        else:
            if not first_step:
                solve(model, data.batches("train"), data.batches("val"))
            if isinstance(model, SecondStep):
                model.wants_pooling = True
            if not trainer.validate(model, data, verbose=False):  # which writes best.ckpt
                raise UserError(
                    "This model needs the validation split to be fitted, but validation is "
                    "turned off. Check --trainer.limit_val_batches."
                )
        used = history_of(spec.data_record).used()
        on_first_rank(trainer, lambda: save_used(run, data.questions.items, spec.context, used))
        for split in score:
            score_split(settings, split, run.predictions(split).parent)
    return run


def _epochs(trainer: Trainer, data: RaterDataModule, seed: int) -> int:
    """A student gets one pass more, since a teacher's scores hold less noise to overfit."""
    step_size = data.batch_size * count_ranks(trainer) * trainer.accumulate_grad_batches
    n_items = len(data.training_split(seed).items)
    return enough_epochs(n_items, step_size, USUAL_EPOCHS + bool(data.teacher))
