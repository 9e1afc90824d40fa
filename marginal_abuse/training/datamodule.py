"""The Lightning data module: it prepares the labels, builds a new model for them, and feeds it."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from marginal_abuse.data import Questions, Source, load_questions, load_texts
from marginal_abuse.data.columns import context_columns
from marginal_abuse.data.history import History
from marginal_abuse.data.splits import keeps_own_splits
from marginal_abuse.encoding.encoder import SCRATCH, load_pretrained, make_scratch
from marginal_abuse.encoding.features import TextFeatures, cached_tokens
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE, warn_of_unreadable_texts
from marginal_abuse.errors import UserError
from marginal_abuse.models import Batch, Classifier, MultiRater
from marginal_abuse.models.checkpoint import TrainingSpec
from marginal_abuse.models.second_step import SecondStep
from marginal_abuse.training.batches import Batches, EvaluationSampler, TrainingSampler
from marginal_abuse.training.preparation import DataSettings, TrainingData, prepare
from marginal_abuse.training.splits import (
    Split,
    as_trained,
    held_out,
    require_two_classes,
    split_labels,
)
from marginal_abuse.training.warm_start import WarmStart

logger = logging.getLogger(__name__)


class RaterDataModule(LightningDataModule):
    """Batches of texts with hard targets, soft targets and raters' votes, for one model at a time.

    Attributes:
        settings: The constructor's arguments.
        seed: That of the latest `seed_everything`, when the module was made.
        model: The model that `attach` was last given.
    """

    model: Classifier

    def __init__(self, source: Source = Source(), **settings: Any) -> None:  # noqa: B008 (frozen)
        """Keep the settings, which are the fields of `DataSettings`. Files are read when needed."""
        super().__init__()
        self.settings = DataSettings(source=source, **settings)
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # Lightning keeps it only there
        self._forget()
        self._resumed_at = 0

    @classmethod
    def from_frame(cls, frame: Any, source: Source = Source(), **settings: Any) -> Self:  # noqa: B008
        """Return a module for a pandas or polars frame, a Hugging Face set or `Annotations`."""
        datamodule = cls(source, **settings)
        datamodule.labels = load_questions(frame, **asdict(source) | {"path": None})
        return datamodule

    @cached_property
    def labels(self) -> Questions:
        """The votes, as they were read."""
        return load_questions(self.settings.source)

    def setup(self, stage: str) -> None:
        if (trainer := self.trainer) is not None:  # or it was called by hand
            self.attach(trainer.lightning_module, stage == "fit", trainer.strategy.root_device)
            others = [own for own in trainer.callbacks if not isinstance(own, _FitPooling)]
            trainer.callbacks = [_FitPooling(self._evaluation_loader), *others]

    def attach(self, model: Any, training: bool, device: torch.device | str = "cpu") -> None:
        """Feed this model from now on. For `training`, prepare the data and build the model.

        A Trainer does this through `setup`. Doing it twice does no more than once.
        """
        if model is not getattr(self, "model", None):
            self._forget()
        self.model, self._device = model, torch.device(device)
        if training and not self._is_ready:
            self._build()
            self._is_ready = True

    def prepared(self, earlier: History | None = None) -> TrainingData:
        """Return what the model learns from. The first call may bring a warm start's history."""
        if self._prepared is None:
            earlier = earlier or self._inherited()
            self._prepared = prepare(
                self.settings, self.labels, self.seed, earlier, str(self._device)
            )
            self._questions = self._prepared.questions
        return self._prepared

    @property
    def questions(self) -> Questions:
        """All the labels, with their splits."""
        if self._questions is None:
            source, fold = self.settings.source, self.settings.fold
            self._questions = split_labels(self.labels, source, fold, self._inherited())
        return self._questions

    def split(self, name: str) -> Split:
        """Return `train`, `val`, `test`, or `predict`: every text, labelled or not."""
        if name == "train":
            return self.prepared().train
        if name not in self._splits:
            self._splits[name] = self._texts() if name == "predict" else self._held_out(name)
        return self._splits[name]

    def cache_features(self) -> None:
        """Put the frozen encoder's features in the batches, so that it reads each text once."""
        spec = self.model.spec
        inputs = Split.of(self.questions).inputs() + self.split("train").inputs()
        reader = TextFeatures(self.model.encoder, spec.tokenizer, spec.max_length)
        self._features = dict(zip(inputs, reader.cached(inputs), strict=True))

    def batches(self, name: str) -> Batches:
        """Return a split, tokenised and mapped to the raters' heads."""
        if name not in self._batches:
            spec, split = self.model.spec, self.split(name)
            inputs, features = split.inputs(), None
            tokens = cached_tokens(spec.tokenizer, inputs, spec.max_length)
            if name not in self.truncated:
                warn_of_unreadable_texts(spec.tokenizer, tokens, name)
                if cut := tokens.truncated.sum():
                    logger.warning(
                        f"{cut:,} of {len(inputs):,} {name} texts are longer than max_length "
                        f"({spec.max_length} tokens). Training reads only their start."
                    )
                if cut := tokens.context_cut.sum():
                    logger.warning(
                        f"{cut:,} {name} items are too long for max_length, so the start of their "
                        "context is cut."
                    )
            self.truncated[name] = tokens.truncated
            if self._features:
                features = np.stack([self._features[parts] for parts in inputs])
            multiple = CUDA_MULTIPLE if self._device.type == "cuda" else 1
            size = self.settings.batch_size
            self._batches[name] = Batches(split, tokens, spec, size, multiple, features)
        return self._batches[name]

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer: Any = self.trainer

        def position() -> tuple[int, int]:
            limit, whole = trainer.limit_train_batches, len(sampler)
            epoch = min(whole, limit) if isinstance(limit, int) else int(whole * limit)
            return divmod(self._batches_done(), max(epoch, 1))

        sampler: TrainingSampler = TrainingSampler(
            self.batches("train").tokens.lengths,
            self.settings.batch_size,
            position,
            self.seed,
            trainer.global_rank,
            trainer.world_size,
            trainer.accumulate_grad_batches,
        )
        return self._loader("train", sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("predict")

    def teardown(self, stage: str) -> None:
        self._batches, self._resumed_at = {}, 0  # the next call may load another checkpoint

    def state_dict(self) -> dict[str, Any]:
        return {"batches_done": self._batches_done()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_at = state_dict["batches_done"]

    def _forget(self) -> None:
        """Drop all that was made for one model."""
        self.truncated: dict[str, NDArray[np.bool_]] = {}  # by split, once it is tokenised
        self._device, self._is_ready = torch.device("cpu"), False
        self._prepared: TrainingData | None = None
        self._questions: Questions | None = None
        self._splits: dict[str, Split] = {}
        self._batches: dict[str, Batches] = {}
        self._features: dict[tuple[str, ...], NDArray[np.float32]] = {}

    @property
    def _spec(self) -> TrainingSpec | None:
        """That of the model, once it is built."""
        return self.model.spec if hasattr(self, "model") and self.model.is_built else None

    def _inherited(self) -> History | None:
        """Return a trained model's history, if its splits cannot be drawn from its settings."""
        record = self._spec.data_record if self._spec else {}
        return History.of_record(record) if record.get("inherited") else None

    def _build(self) -> None:
        """Give the model its network. One that has it keeps its weights, tokenizer and raters."""
        model, settings, start = self.model, self.settings, None
        if settings.teacher and isinstance(model, MultiRater):
            raise UserError(
                f"{type(model).__name__} learns from raters' votes, and would ignore the teacher. "
                "Use `distil`, or a method with one head, such as majority_soft."
            )
        if not model.is_built and model.hparams["warm_start"]:
            start = WarmStart(model.hparams["warm_start"], model, settings.unseen)
            self._prepared = None
        data = self.prepared(start.history if start else None)
        tasks = {name: crowd.task for name, crowd in data.crowds.items()}
        model.check_questions(tasks)
        if spec := self._spec:
            if (spec.tasks, bool(spec.context)) != (tasks, bool(data.train.context)):
                raise UserError("This model was built for other questions, classes or context.")
            for member in model.members:
                member.check_raters(data.crowds[member.question])
            model.follow(
                replace(
                    spec, seed=self.seed, data_settings=settings.plain(), data_record=data.record
                )
            )
            return

        self._splits = {
            "val": self._held_out("val")
        }  # bad input fails before an encoder is fetched
        name = model.hparams["encoder"]
        if start:
            encoder, tokenizer = start.encoder, start.tokenizer
        elif name == SCRATCH:
            texts = [" ".join(parts) for parts in data.train.inputs()]
            encoder, tokenizer = make_scratch(texts, model.readout)
        else:
            encoder, tokenizer = load_pretrained(name, model.readout)
        spec = TrainingSpec(
            data.crowds,
            tokenizer,
            model.length_for(encoder),
            self.seed,
            settings.plain(),
            data.record,
            data.train.context,
        )
        if start:
            start.build(model, spec)
        else:
            model.build(spec, encoder)

    def _held_out(self, name: str) -> Split:
        spec, fold = self._spec, self.settings.fold
        if spec:
            own_splits = keeps_own_splits(self.labels, self.settings.source) and not fold
            votes = held_out(name, self.questions, own_splits, spec.data_record)
        else:
            votes = self.questions.select_split(name)
        if name == "val" or not fold:  # folds are dealt blind, and judged together
            require_two_classes(votes, "validation split" if name == "val" else "test split")
        return Split.of(as_trained(votes, spec.tasks) if spec else votes)

    def _texts(self) -> Split:
        source = self.settings.source
        trained = Source.of(**self._spec.data_settings["source"]) if self._spec else None
        items = load_texts(source, like=trained)
        return Split(items, tuple(context_columns(items, source)))

    def _batches_done(self) -> int:
        # Lightning may start the loader before it has restored its own counters.
        trainer: Any = self.trainer
        return max(self._resumed_at, trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def _evaluation_loader(self, name: str, most: int | None = None) -> DataLoader[Batch]:
        """Return this rank's share of a split's items, or of a sample of at `most` so many."""
        trainer: Any = self.trainer
        lengths = self.batches(name).tokens.lengths
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(lengths))[:most])
        sampler = EvaluationSampler(
            lengths, rows, self.settings.batch_size, trainer.global_rank, trainer.world_size
        )
        return self._loader(name, sampler)

    def _loader(self, name: str, sampler: Any) -> DataLoader[Batch]:
        return DataLoader(
            self.batches(name),
            batch_size=None,
            sampler=sampler,
            num_workers=self.settings.num_workers,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=_leave_process_group,
            generator=torch.Generator(),  # starting a loader must not move the global generator
        )


class _FitPooling(Callback):
    """Fits a second step's pooling before each validation in training, or when it asks."""

    def __init__(self, loader: Callable[[str, int], Iterable[Batch]]) -> None:
        self._loader = loader

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting = trainer.state.fn == "fit"
        if isinstance(pl_module, SecondStep) and (fitting or pl_module.wants_pooling):
            pl_module.learn_pooling(self._loader("train", pl_module.hparams["pooling_items"]))


def _leave_process_group(worker: int) -> None:
    """Keep a signal to the job's group from killing a loader before the checkpoint is saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
