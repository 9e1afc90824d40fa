"""The Lightning data module: it prepares the labels, builds a new model for them, and feeds it.

A rank is one of the processes that train or score together. A model's spec is its `TrainingSpec`:
the questions, raters, tokenizer and data that it was built for.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from marginal_abuse import normalise
from marginal_abuse.data import Questions, Source, load_questions, load_texts
from marginal_abuse.data.annotations import Input, Ints
from marginal_abuse.data.columns import context_columns
from marginal_abuse.data.history import History
from marginal_abuse.data.splits import keeps_own_splits, out_of_fold_items
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.encoding import SCRATCH
from marginal_abuse.encoding.composite import NGRAMS, NGrams
from marginal_abuse.encoding.encoder import length_limit, load_pretrained, make_scratch
from marginal_abuse.encoding.features import TextFeatures, cached_tokens
from marginal_abuse.encoding.languages import choose_encoder
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE, Features, warn_of_unreadable_texts
from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import Stored
from marginal_abuse.models import Batch, Classifier, MultiRater
from marginal_abuse.models.checkpoint import TrainingSpec
from marginal_abuse.tasks.windows import MANY_SENTENCES
from marginal_abuse.training.batches import (
    Batches,
    RankSampler,
    Split,
    scoring_batches,
    training_batches,
)
from marginal_abuse.training.preparation import (
    DataSettings,
    TrainingData,
    as_trained,
    held_out,
    prepare,
    require_two_classes,
    split_labels,
)
from marginal_abuse.training.warm_start import WarmStart

logger = logging.getLogger(__name__)

Loader = DataLoader[Batch]


class RaterDataModule(LightningDataModule):
    """Batches of texts with hard targets, soft targets and raters' votes, for one model at a time.

    Attributes:
        settings: The constructor's arguments.
        seed: That of the latest `seed_everything`, when the module was made.
        model: The model that `attach` was last given.
        truncate: Whether to read only the start of a long text.
    """

    model: Classifier
    truncate = False
    _features: dict[Input, Features]  # a frozen encoder's, for each text's windows
    _device = "cpu"
    _resumed: Mapping[str, Any] = {}  # the `state_dict` of a checkpoint that training goes on from

    def __init__(self, source: Source = Source(), **settings: Any) -> None:  # noqa: B008 (frozen)
        """Keep the settings, which are the fields of `DataSettings`. Files are read when needed."""
        super().__init__()
        self.settings = DataSettings(source=source, **settings)
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # Lightning keeps it only there
        self._start_afresh()

    @classmethod
    def from_frame(cls, frame: Any, source: Source = Source(), **settings: Any) -> Self:  # noqa: B008
        """Return a module for a pandas or polars frame, a Hugging Face set or `Annotations`."""
        datamodule = cls(source, **settings)
        datamodule.labels = load_questions(frame, **asdict(source) | {"path": None})
        return datamodule

    # The data

    @cached_property
    def labels(self) -> Questions:
        """The votes, as they were read."""
        return load_questions(self.settings.source)

    @cached_property
    def questions(self) -> Questions:
        """All the labels, with their splits."""
        settings = self.settings
        return split_labels(
            self.labels, settings.source, settings.fold, self._earlier, settings.cross_fit
        )

    @cached_property
    def prepared(self) -> TrainingData:
        """The training items with their targets, and each question's training raters."""
        return prepare(self.settings, self.labels, self.seed, self._earlier, self._device)

    @property
    def is_out_of_fold(self) -> bool:
        """Whether the validation items are training items, each to be scored without its fold."""
        spec = self._spec
        is_same = not spec or spec.data_record["fingerprint"] == self.questions.fingerprint
        return self.settings.cross_fit > 0 and is_same

    def split(self, name: str) -> Split:
        """Return the items of the split `train`, `val`, `test` or `predict`.

        `train` has votes and targets, and `val` and `test` have votes. `predict` has every text of
        the source, and no votes.
        """
        spec = self._spec
        source = self.settings.source
        fold = self.settings.fold
        if name == "train":
            return self.prepared.train
        if name == "predict":
            trained = Source.of(**spec.data_settings["source"]) if spec else None
            items = load_texts(source, like=trained)
            return Split(items, tuple(context_columns(items, source)))
        if name == "val" and self.is_out_of_fold:
            return Split.of(out_of_fold_items(self.questions, fold))
        if spec:
            has_splits = keeps_own_splits(self.labels, source) and not fold
            votes = held_out(name, self.questions, has_splits, spec.data_record)
        else:
            votes = self.questions.select_split(name)
        if name == "val" or not fold:  # folds are dealt blind, and judged together
            require_two_classes(votes, "validation split" if name == "val" else "test split")
        return Split.of(as_trained(votes, spec.tasks) if spec else votes)

    def choose_encoder(self, name: str) -> str:
        """Return the encoder that a name such as `auto-base` stands for on the labelled texts."""
        return choose_encoder(name, self.labels.items.get_column("text", default=()))

    def cache_features(self) -> None:
        """Put the frozen encoder's features in the batches, so that it reads each text once.

        They are in float32 on any device, since thresholds are set on the scores that they give.
        """
        read = self.questions.select_split("train") if self.settings.cross_fit else self.questions
        inputs = Split.of(read).inputs()
        model = self.model
        if isinstance(model.encoder, NGrams):
            tokens = cached_tokens(model.tokenizer, inputs, model.max_length, self.truncate)
            features = np.split(model.encoder.fit(tokens, read), tokens.bounds[1:-1])
            self._features = dict(zip(inputs, features, strict=True))
            return
        reader = TextFeatures(model.encoder, model.tokenizer, model.max_length, True, self.truncate)
        self._features = reader.by_input(inputs + self.prepared.train.inputs())

    def batches(self, name: str) -> Batches:
        """Return the `split` of this name, tokenised. Index it with rows to get a `Batch`."""
        spec = self.model.spec
        length = self.model.max_length
        earlier = self._batches.get(name)
        if earlier and earlier.spec is spec:  # a checkpoint may bring another
            return earlier
        split = self.split(name)
        if not (inputs := split.inputs()):
            raise UserError(f"{self.settings.source.path} has no texts to score.")
        truncate = (self._resumed if name == "train" else {}).get("truncate", self.truncate)
        tokens = cached_tokens(spec.tokenizer, inputs, length, truncate)
        if not earlier:
            warn_of_unreadable_texts(spec.tokenizer, tokens, name)
            if cut := tokens.truncated[tokens.bounds[:-1]].sum():
                logger.warning(
                    f"{cut:,} of {len(inputs):,} {name} texts are longer than max_length "
                    f"({length} tokens). Only their start is read."
                )
            if cut := tokens.context_cut[tokens.bounds[:-1]].sum():
                logger.warning(
                    f"{cut:,} {name} items are too long for max_length, so the start of their "
                    "context is cut."
                )
        multiple = CUDA_MULTIPLE if "cuda" in self._device else 1
        features = np.vstack([self._features[text] for text in inputs]) if self._features else None
        batches = Batches(split, tokens, spec, self.settings.batch_size, multiple, features, length)
        self._batches[name] = batches
        return batches

    # The model

    def setup(self, stage: str) -> None:
        if trainer := self.trainer:  # or it was called by hand
            self.attach(trainer.lightning_module, stage == "fit", trainer.strategy.root_device)

    def attach(self, model: Any, training: bool, device: torch.device | str = "cpu") -> None:
        """Feed this model from now on. For `training`, prepare the data and build the model.

        A Trainer does this through `setup`. A model that is built keeps its weights, tokenizer and
        raters, so doing it twice does no more than once.
        """
        if model is not getattr(self, "model", None):
            self._start_afresh()
        self.model = model
        self._device = str(device)
        if training:
            self._build(model)

    def _build(self, model: Classifier) -> None:
        """Give the model a network for the training data, or check that its own fits them."""
        settings = self.settings
        spec = self._spec
        start = None
        if settings.teacher and isinstance(model, MultiRater):
            raise UserError(
                f"{type(model).__name__} learns from raters' votes, and would ignore the teacher. "
                "Use `distil`, or a method with one head, such as majority_soft."
            )
        is_solved = model.hparams.frozen or settings.fold
        if settings.cross_fit and (model.hparams.warm_start or not is_solved):
            raise UserError(
                "`cross_fit` needs `frozen` or a `fold`, and no warm start. Use `build`."
            )
        if not spec and model.hparams.warm_start:
            start = WarmStart(model.hparams.warm_start, model, settings.unseen)
            self._start_afresh(start.history)
        self.questions, train, crowds, record = self.prepared
        tasks = {name: crowd.task for name, crowd in crowds.items()}
        model.check_questions(tasks)
        if spec:
            if (spec.tasks, bool(spec.context)) != (tasks, bool(train.context)):
                raise UserError(
                    "This model was built for other questions, classes, `harmless` or context."
                )
            for name, crowd in crowds.items():
                new = sorted(set(crowd.raters) - set(spec.crowds[name].raters))
                if new and isinstance(model, MultiRater):
                    raise UserError(
                        f"This model has no head for the training raters {listed(new)}."
                    )
            record["subject"] = record["subject"] or spec.data_record.get("subject")
            model.spec = replace(spec, data_settings=settings.plain(), data_record=record)
            return

        self.split("val")  # bad input fails before an encoder is fetched
        if start:
            encoder = start.encoder
            tokenizer = start.tokenizer
        elif model.hparams.encoder == SCRATCH:
            encoder, tokenizer = make_scratch(list(map(" ".join, train.inputs())), model.readout)
        else:
            model.hparams.encoder = self.choose_encoder(model.hparams.encoder)
            encoder, tokenizer = load_pretrained(model.hparams.encoder, model.readout)
        if model.readout == "ngrams":
            if not (settings.cross_fit and model.hparams.frozen):
                raise UserError("Only `build` can train with the readout 'ngrams'.")
            # A blend's members must read the same windows.
            model.hparams.max_length = length_limit(encoder, model.hparams.max_length)
            encoder = NGrams.spelt_by(tokenizer, sum(task.n_logits for task in tasks.values()))
            model.hparams.encoder = NGRAMS
        sentences = model.readout != "native" if settings.sentences is None else settings.sentences
        tokenizer = replace(
            tokenizer,
            normalising=normalise.VERSION if settings.normalise else 0,
            sentences=sentences and not all(task.presumed for task in tasks.values()),
            many=MANY_SENTENCES,
        )
        spec = TrainingSpec(crowds, tokenizer, settings.plain(), record, train.context)
        if start:
            start.build(model, spec)
        else:
            model.build(spec, encoder)

    def _start_afresh(self, warm_history: History | None = None) -> None:
        """Drop the splits, batches and features that were made for one model.

        If the next model goes on from an earlier one, `warm_history` has the items that that one
        saw.
        """
        self._warm_history = warm_history
        self._batches: dict[str, Batches] = {}
        self._features = {}
        for name in ("questions", "prepared"):
            vars(self).pop(name, None)

    @property
    def _spec(self) -> TrainingSpec | None:
        """The attached model's spec, or None if there is no model or it is not built yet."""
        return getattr(self.model, "spec", None) if hasattr(self, "model") else None

    @property
    def _earlier(self) -> History | None:
        """The items seen by a model that this one learns from, which the splits must respect.

        It is None if there is no such model, and the splits follow from the settings alone.
        """
        record = self._spec.data_record if self._spec else {}
        if record.get("inherited"):  # an older record does not tell its own items from those
            return History.of_record(record.get("earlier", record))
        return self._warm_history

    # The loaders

    def train_dataloader(self) -> Loader:
        """Return a loader of this rank's batches. It goes on from the last batch trained on."""
        trainer: Any = self.trainer
        batches = self.batches("train")
        rows = np.arange(len(batches.split.items))
        if self.settings.cross_fit and (fold := self.settings.fold):
            rows = rows[batches.split.items[FOLD].ne_missing(fold[0])]
        in_epoch = partial(
            training_batches,
            batches.lengths[rows],
            self.settings.batch_size,
            self.seed,
            trainer.global_rank,
            trainer.world_size,
            trainer.accumulate_grad_batches,
        )
        n_batches = len(in_epoch(0))
        limit = trainer.limit_train_batches
        n_used = min(n_batches, limit) if isinstance(limit, int) else int(n_batches * limit)

        def remaining() -> list[Ints]:
            """Return the rows of each batch that this rank has yet to train on in this epoch."""
            epoch, done = divmod(self.state_dict()["batches_done"], max(n_used, 1))
            return [rows[batch] for batch in in_epoch(epoch)[done:]]

        return self._loader(batches, RankSampler(n_batches, remaining))

    def scoring_loader(self, name: str, most: int | None = None) -> Loader:
        """Return a loader of this rank's share of the split called `name`.

        With `most`, the ranks share a random sample of no more than that many items.
        """
        trainer: Any = self.trainer
        batches = self.batches(name)
        lengths = batches.lengths
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(lengths))[:most])
        share = scoring_batches(
            lengths, rows, self.settings.batch_size, trainer.global_rank, trainer.world_size
        )
        return self._loader(batches, RankSampler(len(share), lambda: share))

    def val_dataloader(self) -> Loader:
        return self.scoring_loader("val")

    def test_dataloader(self) -> Loader:
        return self.scoring_loader("test")

    def predict_dataloader(self) -> Loader:
        return self.scoring_loader("predict")

    def _loader(self, batches: Batches, sampler: RankSampler) -> Loader:
        """Return a loader that yields a `Batch` for each array of rows from the sampler."""
        return DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            num_workers=self.settings.num_workers,
            pin_memory="cuda" in self._device,
            worker_init_fn=_leave_process_group,
            generator=torch.Generator(),  # starting a loader must not move the global generator
        )

    def state_dict(self) -> Stored:
        """Return this rank's `batches_done` over all epochs, and `truncate` as training began."""
        trainer: Any = self.trainer
        counted = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        # Lightning may start the loader before it has restored its own counters.
        done = max(self._resumed.get("batches_done", 0), counted)
        return {"truncate": self.truncate, **self._resumed, "batches_done": done}

    def load_state_dict(self, state_dict: Stored) -> None:
        self._resumed = {"truncate": True} | state_dict  # earlier releases learnt only from starts

    def teardown(self, stage: str) -> None:
        self._resumed = {}


def _leave_process_group(worker: int) -> None:
    """Keep a signal to the job's group from killing a loader before the checkpoint is saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
