"""`fit`, `validate`, `test` and `predict`, on LightningCLI."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from marginal_abuse.errors import UserError
from marginal_abuse.models import Baseline, Classifier
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.models.second_step import SecondStep
from marginal_abuse.plugins import class_path
from marginal_abuse.training.checkpoints import BEST, LAST
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.default_method import HELP, with_default_method
from marginal_abuse.training.messages import plain_messages
from marginal_abuse.training.options import (
    as_typed,
    check_same_meaning,
    check_same_model,
    joins_other_labels,
    stored_options,
)
from marginal_abuse.training.ranks import on_first_rank
from marginal_abuse.training.results import write_results
from marginal_abuse.training.run_folder import RunFolder, new_run_folder
from marginal_abuse.training.trainer import (
    DEFAULTS,
    EPOCHS,
    TypedTrainer,
    evaluation_trainer,
    fitting_trainer,
)

_SPLITS = {"validate": "val", "test": "test", "predict": "predict"}


@dataclass(frozen=True)
class Outcome:
    """The folder that a command wrote, and its figures."""

    folder: Path
    metrics: dict[str, Any]


def run(args: Sequence[str]) -> Outcome | None:
    """Run a command, such as `["fit", "--config", ...]`. Ranks other than 0 get None."""
    command, *options = args
    with plain_messages():
        cli = _Cli(command, options)
        with redirect_stdout(sys.stderr):  # Lightning draws its progress on standard output
            outcome = cli.fit() if command == "fit" else cli.evaluate()
    return outcome if cli.trainer.is_global_zero else None


def resolve(fit_args: Sequence[str]) -> dict[str, Any]:
    """The settings that `fit` would use, as plain values. Nothing is read or trained."""
    with plain_messages():
        settings = yaml.safe_load(_Cli("fit", fit_args, build_trainer=False).dump())
    return {key: settings[key] for key in ("seed_everything", "trainer", "model", "data")}


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.") from ex


class _Cli(LightningCLI):
    """With a checkpoint, its settings go in front of the user's, so that the user's win."""

    model: Classifier
    datamodule: RaterDataModule

    def __init__(self, command: str, options: Sequence[str], build_trainer: bool = True) -> None:
        self.command, self.build_trainer = command, build_trainer
        self.checkpoint: dict[str, Any] | None = None
        self.checkpoint_path: Path | None = None
        options = as_typed(options)
        super().__init__(
            Classifier,
            RaterDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_class=TypedTrainer,
            trainer_defaults=dict(DEFAULTS),
            seed_everything_default=0,
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"marginal-abuse {command}",
                "description": HELP if command == "fit" else None,
                "allow_abbrev": False,  # a later option could make an abbreviation ambiguous
            },
            args=with_default_method(options) if command == "fit" else options,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": class_path(Baseline)}})
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint file.")
        parser.add_argument(
            "--checkpoint_minutes",
            type=float,
            default=10.0,
            help="How often `fit` writes last.ckpt within an epoch.",
        )
        if self.command == "fit":
            parser.add_argument(
                "--resume",
                type=bool,
                nargs="?",
                const=True,
                default=False,
                help="Go on from the run folder's last.ckpt, if it has one.",
            )
        else:
            parser.add_argument("--out", type=str | None, help="The folder for the results.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        scanner = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        scanner.add_argument("--ckpt_path", nargs="?")
        path = scanner.parse_known_args(args)[0].ckpt_path
        if path in (None, "null"):
            self.config = parser.parse_args(args)
            path = self.config.ckpt_path
        if path is not None:
            self.checkpoint_path, self.checkpoint = Path(path), read_checkpoint(path)
            stored = stored_options(self.checkpoint, training=self.command == "fit")
            self.config = parser.parse_args([*stored, *args])
            if joins_other_labels(self.checkpoint, self.config.data.source):
                self.config = parser.parse_args([*stored, "--data.source.texts=null", *args])
        elif self.command != "fit":
            raise UserError(f"`{self.command}` needs a checkpoint: --ckpt_path RUN/best.ckpt.")
        if self.config.trainer.max_epochs is None and self.config.trainer.max_steps == -1:
            self.config.trainer.max_epochs = EPOCHS

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        if not self.build_trainer:
            return None
        self.folder = self._choose_folder()
        settings = dict(self.config_init.trainer.items())
        if self.command != "fit":
            return evaluation_trainer(settings, self.folder)
        self.run_folder = self._claim_folder()
        return fitting_trainer(
            settings, self.folder, self.run_folder, self.config.checkpoint_minutes
        )

    def dump(self) -> str:
        """The settings as YAML, without those that belong to one call."""
        settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        kept = {key: value for key, value in settings.items() if key not in ("ckpt_path", "resume")}
        return yaml.safe_dump(kept, sort_keys=False)

    def fit(self) -> Outcome:
        model, data, trainer = self.model, self.datamodule, self.trainer
        try:
            if isinstance(model, SecondStep) and model.hparams["first_step"]:
                model.load_frozen(data.annotations.fingerprint)
                if not trainer.validate(model, data, verbose=False):
                    raise UserError("The pooling is fitted at validation, which is turned off.")
            else:
                if self.checkpoint:
                    model.restore(self.checkpoint)
                    self.checkpoint = None
                trainer.fit(
                    model, datamodule=data, ckpt_path=self.checkpoint_path, weights_only=True
                )
        finally:
            self.run_folder.release()
        written = not trainer.fast_dev_run  # type: ignore[attr-defined]
        return Outcome(self.folder, {"checkpoint": str(self.folder / BEST) if written else ""})

    def evaluate(self) -> Outcome:
        assert self.checkpoint is not None
        model, data, name = self.model, self.datamodule, _SPLITS[self.command]
        stored = self.checkpoint[KEY]
        check_same_model(model, self.checkpoint)
        check_same_meaning(model, data, self.checkpoint)
        model.restore(self.checkpoint)
        source = self.checkpoint["datamodule_hyper_parameters"]["source"]
        data.memory = {**stored["data"], "source": source}
        if data.split(name).items.is_empty():  # bad input should fail before other ranks start
            raise UserError(f"{data.source.path} has no texts to score.")
        if name == "predict":
            self.trainer.predict(model, datamodule=data, return_predictions=False)
        else:
            getattr(self.trainer, self.command)(model, datamodule=data, verbose=False)
        outcome = Outcome(Path(self.config.out or self.folder / name), {})
        on_first_rank(
            self.trainer,
            lambda: outcome.metrics.update(write_results(model, data, name, outcome.folder)),
        )
        return outcome

    def _choose_folder(self) -> Path:
        given = self.config.trainer.default_root_dir
        if given:
            return Path(given)
        if self.checkpoint_path:
            return self.checkpoint_path.parent
        if self.config.resume:
            raise UserError("--resume needs the run's folder: --trainer.default_root_dir RUN.")
        return new_run_folder()

    def _claim_folder(self) -> RunFolder:
        path = self.checkpoint_path
        may_continue = (
            path.parent.resolve() == self.folder.resolve() if path else self.config.resume
        )
        trains = not self.model.hparams.get("first_step")
        if path is None and trains and self.config.resume and (self.folder / LAST).exists():
            self.checkpoint_path = self.folder / LAST
            self.checkpoint = read_checkpoint(self.checkpoint_path)
        if self.checkpoint:
            check_same_model(self.model, self.checkpoint)
            if "plan" not in self.checkpoint[KEY]:
                raise UserError(f"{self.checkpoint_path} holds weights only. Resume from {LAST}.")
        return RunFolder(self.dump(), self.checkpoint, may_continue)
