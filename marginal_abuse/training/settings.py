"""Every setting of `fit`, `validate`, `test` and `predict`, read by LightningCLI."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace, get_loader, set_dumper, set_loader
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from marginal_abuse.data import Source
from marginal_abuse.errors import UserError
from marginal_abuse.models import Baseline, Classifier
from marginal_abuse.models.checkpoint import plain_values, read_checkpoint
from marginal_abuse.plugins import class_path
from marginal_abuse.presets import locate
from marginal_abuse.runs import BEST
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.default_method import Layer as Layer
from marginal_abuse.training.default_method import starting_layers
from marginal_abuse.training.messages import plain_messages
from marginal_abuse.training.overrides import as_typed, of_other_labels, stored_settings
from marginal_abuse.training.trainer import DEFAULTS, TypedTrainer


def resolve(*layers: Layer) -> dict[str, Any]:
    """The settings that `fit` would use, as plain values. Nothing is read or trained."""
    settings = yaml.safe_load(Settings("fit", layers).as_yaml())
    return {key: settings[key] for key in ("seed_everything", "trainer", "model", "data")}


class Settings(LightningCLI):
    """Weakest first: the defaults, a checkpoint's settings, `layers`, and the command's `args`.

    It holds the model and the data module that they describe. Neither has read anything yet.
    """

    model: Classifier
    datamodule: RaterDataModule

    def __init__(self, command: str, layers: Sequence[Layer], args: Sequence[str] = ()) -> None:
        self.command, self.layers, args = command, list(layers), as_typed(args)
        self.checkpoint: dict[str, Any] | None = None
        if command == "fit":
            self.layers[:0] = starting_layers(layers, args)
        with plain_messages():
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
                    "parser_mode": __name__,
                    "allow_abbrev": False,  # a later option could make an abbreviation ambiguous
                },
                args=args,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": class_path(Baseline)}})
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="A checkpoint file.")
        add("--checkpoint_minutes", type=float, default=10.0, help="How often `fit` saves.")
        if self.command == "fit":
            summary = "Go on from the run folder's last.ckpt, if it has one."
            add("--resume", type=bool, nargs="?", const=True, default=False, help=summary)
        else:
            add("--out", type=str | None, help="The folder for the results.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # A checkpoint's class may have arguments that the default one would refuse.
        scanner = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        scanner.add_argument("--ckpt_path", nargs="?")
        named = [layer.get("ckpt_path") for layer in self.layers if isinstance(layer, Mapping)]
        path = scanner.parse_known_args(args)[0].ckpt_path or next(filter(None, named[::-1]), None)
        if path in (None, "null"):
            self.config = self._parse(self.layers, args)
            path = self.config.ckpt_path
        if path is not None:
            self.checkpoint = read_checkpoint(path)
            stored = stored_settings(self.checkpoint, training=self.command == "fit")
            self.config = self._parse([stored, *self.layers], args)
            if reset := of_other_labels(self.checkpoint, self.config.data.source.path):
                self.config = self._parse([stored, reset, *self.layers], args)
        elif self.command != "fit":
            raise UserError(f"`{self.command}` needs a checkpoint: --ckpt_path RUN/{BEST}.")

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """Only keep its arguments: building one claims devices, and its callbacks need the run."""
        self.trainer_arguments = dict(self.config_init.trainer.items())

    def as_yaml(self) -> str:
        """The settings, without those that belong to one call."""
        with plain_messages():
            settings = yaml.safe_load(self.parser.dump(self.config, "yaml", skip_none=False))
        kept = {key: value for key, value in settings.items() if key not in ("ckpt_path", "resume")}
        return yaml.safe_dump(kept, sort_keys=False)

    def _parse(self, layers: Sequence[Layer], args: list[str]) -> Namespace:
        config = None
        for layer in layers:
            settings = {"config": locate(layer)} if isinstance(layer, Path) else layer
            # By depth, so that a class is known before its own arguments are.
            for depth in sorted({name.count(".") for name in settings}):
                part = {k: plain_values(v) for k, v in settings.items() if k.count(".") == depth}
                config = self.parser.parse_object(part, config)
        return self.parser.parse_args(args, config)


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.") from ex


def _load(text: str) -> Any:
    """YAML, except that `Source` reads the part of a config that describes the data."""
    config = get_loader("yaml")(text)
    if isinstance(config, dict) and (source := Source.fields_in(text)):
        data = config.setdefault("data", {})
        for level in (config, data := data.get("init_args", data)):
            level.pop("questions", None)
        data["source"] = source
    return config


set_loader(__name__, _load, (yaml.YAMLError,))
set_dumper(__name__, lambda config: yaml.safe_dump(config, sort_keys=False))
