"""Resolve layers of settings into a `RunConfig`, and make its objects, with LightningCLI.

A layer is a config file or a mapping of settings, and a later layer overrides an earlier. An option
is one setting, as (dotted name, value). A warm start is a run or a bundle that training goes on
from.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from marginal_abuse.aggregation import MajorityVote, get_aggregator
from marginal_abuse.data import Source
from marginal_abuse.data.source import SIDE_FILES, as_list
from marginal_abuse.errors import UserError
from marginal_abuse.migrations import Stored, with_earlier_draw
from marginal_abuse.models import Baseline, Classifier
from marginal_abuse.models.checkpoint import (
    DATA_SETTINGS,
    KEY,
    plain_values,
    revive,
)
from marginal_abuse.plugins import class_path
from marginal_abuse.presets import preset
from marginal_abuse.runs import BEST
from marginal_abuse.serving.checkpoints import read_as_shipped
from marginal_abuse.training.checkpoints import SCHEDULE
from marginal_abuse.training.config import SOURCE, Layer, Option, RunConfig, diff, options_in
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.trainer import TypedTrainer, plain_messages
from marginal_abuse.training.warm_start import kept_settings

DEFAULT_METHOD = "shared_rater"  # docs/results.md says why
ONE_HEAD_METHOD = "majority_soft"  # a standard classifier has no place for raters' heads

_PARSERS: dict[str, LightningArgumentParser] = {}


@plain_messages()
def resolve(layers: Iterable[Layer], command: str = "fit") -> RunConfig:
    """Return every setting that a command would use. No labels are read, and nothing is trained.

    Under the layers lie the settings of the checkpoint that they name. If they name none, those of
    a warm start and the default method lie there.
    """
    options = list(_options(layers))
    chosen = RunConfig(dict(options))
    below: list[Layer]
    if path := chosen.get("ckpt_path"):
        below = [_stored_layer(read_as_shipped(Path(path)), command, chosen.get(f"{SOURCE}path"))]
    elif command == "fit" or "help" in chosen:
        below = _starting_layers(chosen)
    else:
        raise UserError(f"`{command}` needs a model: give RUN, or --ckpt_path RUN/{BEST}.")
    cli = RunCLI([*_options(below), *options], command)
    config = RunConfig.of(yaml.safe_load(cli.parser.dump(cli.config, "yaml", skip_none=False)))
    config |= {"model.encoder": cli.model.hparams.encoder}  # the default, if none was given
    if "print_config" in chosen:
        print(config.to_yaml(), end="")
        raise SystemExit
    return config


def _options(layers: Iterable[Layer]) -> Iterator[Option]:
    """Yield the layers' options in order. An aggregator becomes its class path and arguments."""
    for layer in layers:
        for name, value in options_in(layer):
            is_word = isinstance(value, str) and re.fullmatch("[a-z_]+", value)
            if name == "data.aggregator" and is_word and not Path(value).is_file():
                value = get_aggregator(value)
            yield from options_in({name: plain_values(value)})


def _starting_layers(chosen: RunConfig) -> list[Layer]:
    """Return the layers to put under `chosen`, the user's settings for a new run.

    The last holds what a warm start hands on, and is empty without one. A method's settings come
    before it, but only if the user chose no model, aggregator or kind of target. So a named method
    never inherits part of the default, and chosen targets are never ignored.
    """
    start = chosen.get("model.warm_start")
    method, kept = kept_settings(start, chosen) if start else (None, {})
    names_aggregator = any(name.startswith("data.aggregator") for name in chosen)  # even as null
    if names_aggregator or "model" in chosen or chosen.get("data.soft") is not None:
        return [kept]
    readout = (RunConfig.of(kept) | chosen).get("model.readout")
    one_head = readout == "native" or chosen.get("data.teacher")
    return [method or preset("method", ONE_HEAD_METHOD if one_head else DEFAULT_METHOD), kept]


def _stored_layer(checkpoint: Stored, command: str, labels: str | None) -> Stored:
    """Return a checkpoint's settings as a layer: `model`, `data` and `seed_everything`.

    For the `command` `fit`, it has `trainer` too. `labels` is the path of the data that the user
    gave, if any. If that is not the file of training, the settings that belong to that file are
    dropped.
    """
    stored = checkpoint[KEY]
    source = with_earlier_draw(checkpoint[DATA_SETTINGS]["source"])
    data = checkpoint[DATA_SETTINGS] | {"source": source}
    if labels and source["path"] and Path(labels).resolve() != Path(source["path"]).resolve():
        if command == "predict":  # a file of texts need share nothing else with the labels
            source = {"context": source.get("context")}
        else:
            source = source | dict.fromkeys(("encoding", "harmless", "doubts", *SIDE_FILES))
        data = data | {"source": source, "fold": None, "cross_fit": 0}
    layer = {
        "model": {"class_path": stored["class_path"], **revive(checkpoint["hyper_parameters"])},
        "data": revive(data),
        "seed_everything": stored.get("plan", {}).get("seed_everything", 0),
    }
    if command == "fit":  # scoring leaves the precision behind, since bundles use float32
        # No other option of the trainer's may come from a file: some of them name classes.
        schedule = {k: v for k, v in stored.get("schedule", {}).items() if k in SCHEDULE}
        layer["trainer"] = {"precision": stored["precision"], **schedule}
    return layer


class RunCLI(LightningCLI):
    """Checks options, seeds the random generators, and makes the objects that they describe.

    Attributes:
        model: The model, which has no network yet.
        datamodule: The data module, which has read nothing yet.
        trainer_arguments: Those of a Trainer. Building one claims devices, so it is left for later.
    """

    model: Classifier
    datamodule: RaterDataModule

    def __init__(self, options: Iterable[Option], command: str = "fit") -> None:
        super().__init__(
            Classifier,
            RaterDataModule,
            subclass_mode_model=True,
            trainer_class=TypedTrainer,
            trainer_defaults={
                "gradient_clip_val": 1.0,
                "num_sanity_val_steps": 0,
                "log_every_n_steps": 20,
                "enable_model_summary": False,
            },
            seed_everything_default=0,
            parser_class=_Parser,
            # A later option could make an abbreviation ambiguous.
            parser_kwargs={"prog": f"marginal-abuse {command}", "allow_abbrev": False},
            args=_as_arguments(options),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, *args: Any) -> None:
        """Make each command's parser once. Reading the signatures takes as long as parsing."""
        command = str(self.parser_kwargs["prog"])
        if command not in _PARSERS:
            super().setup_parser(*args)
            _PARSERS[command] = self.parser
        self.parser = _PARSERS[command]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": class_path(Baseline)}})
        add = parser.add_argument
        add("--ckpt_path", type=str | None, help="A checkpoint to resume from, or to score with.")
        add("--checkpoint_minutes", type=float, default=10.0, help="How often `fit` saves.")
        add("--resume", type=bool, default=False, help="Go on from the run folder's last.ckpt.")

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """Keep the trainer's arguments as `trainer_arguments`, and return no trainer."""
        self.trainer_arguments = dict(self.config_init.trainer.items())

    def changes_since(self, checkpoint: Stored) -> dict[str, tuple[Any, Any]]:
        """Return (the checkpoint's value, the present one) of each changed setting, by its name."""

        def comparable(layer: Stored) -> Stored:
            """Return a layer's settings by dotted name, with the default aggregator spelt out."""
            aggregator = layer["data"]["aggregator"] or MajorityVote()  # which None stands for
            return dict(_options([layer, {"data.aggregator": aggregator}]))

        present = {
            "model": {"class_path": class_path(type(self.model)), **self.model.hparams},
            "data": self.datamodule.settings.plain(),
            "seed_everything": self.datamodule.seed,
        }
        return diff(comparable(_stored_layer(checkpoint, "fit", None)), comparable(present))


class _Parser(LightningArgumentParser):
    """A parser that raises `UserError`, where Lightning's would exit."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.") from ex


def _as_arguments(options: Iterable[Option]) -> list[str]:
    """Return the options as command-line arguments, such as `--data.batch_size=16`.

    Labels and raters' ids are read here and then quoted, since YAML would read `[010]` as `[8]`.
    """
    arguments = []
    source = {}
    for name, value in options:
        if name.startswith(SOURCE):
            source[name.removeprefix(SOURCE)] = value
        elif name == "help":
            arguments.append("--help")
        elif name != "print_config":
            # Only the data can tell whether a bare `a,b` is one rater or two.
            if name == "data.exclude_raters" and not re.match(r"[^[].*,", str(value)):
                value = as_list(value) or None
            arguments.append(f"--{name}={value if isinstance(value, str) else _json(value)}")
    return [f"--data.source={_json(asdict(Source.of(**source).with_defaults()))}", *arguments]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
