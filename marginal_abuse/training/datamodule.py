"""From a label file to batches of hard targets, soft targets and raters' votes."""

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from marginal_abuse.aggregation import Aggregator
from marginal_abuse.data import (
    Annotations,
    Questions,
    Source,
    assign_splits,
    load_questions,
)
from marginal_abuse.data.source import SIDE_FILES, label_values
from marginal_abuse.data.splits import keeps_own_splits, unit_names
from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.encoding.features import TextFeatures, cached_tokens
from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE
from marginal_abuse.errors import UserError
from marginal_abuse.models import Batch
from marginal_abuse.models.checkpoint import plain_values
from marginal_abuse.models.spec import TrainingSpec
from marginal_abuse.training import own_trainer
from marginal_abuse.training.dataset import Batches, warn_of_lost_text
from marginal_abuse.training.held_out import held_out, texts_to_score
from marginal_abuse.training.provenance import Record, inherit_splits
from marginal_abuse.training.sampler import EvaluationSampler, TrainingSampler
from marginal_abuse.training.selecting import select_training
from marginal_abuse.training.split import Split
from marginal_abuse.training.targets import (
    as_trained,
    require_two_classes,
)
from marginal_abuse.training.teaching import Teacher

logger = logging.getLogger(__name__)

_PATHS = {"path", *SIDE_FILES, "teacher", "unlabelled"}


class RaterDataModule(LightningDataModule):
    """Aggregators and filters see the training split only. Evaluation uses every rater's vote."""

    def __init__(
        self,
        source: Source = Source(),  # noqa: B008 (frozen)
        aggregator: Aggregator | None = None,
        soft: bool = False,
        batch_size: int = 32,
        min_rater_votes: int | None = None,
        top_raters: int | None = None,
        train_fraction: float = 1.0,
        votes_per_item: int | None = None,
        num_workers: int = 0,
        fold: list[int] | None = None,
        exclude_raters: list[str | int] | str | None = None,
        teacher: str | None = None,
        unlabelled: str | None = None,
    ) -> None:
        """Keep the settings. Files are read when they are first needed.

        Args:
            source: Where the labels are, and how to read them.
            aggregator: Makes the targets; majority vote by default. Rater heads use the votes.
            soft: Whether targets are the aggregator's probabilities, not its labels.
            batch_size: Items in a batch, on each device.
            min_rater_votes: Train only on raters with at least this many training votes.
            top_raters: Train only on this many raters, those with the most training votes.
            train_fraction: Train on this share of the training items, drawn by the run's seed.
            votes_per_item: Train on at most this many votes an item, drawn by the run's seed.
            num_workers: Loader processes. Texts are tokenised beforehand, so 0 is usually best.
            fold: `[k, K]` tests on fold k of K, counted from 0, in place of the usual splits.
            exclude_raters: The ids of raters to leave out of training, or `flagged` for those whom
                the audit flags on the training votes.
            teacher: A run whose scores are the targets, in place of the votes. `distil` sets it.
            unlabelled: A file of further texts for the teacher to score.
        """
        super().__init__()
        if batch_size < 1 or num_workers < 0:
            raise UserError("batch_size must be at least 1, and num_workers at least 0.")
        self.source, self.aggregator, self.soft = source, aggregator, soft
        self.batch_size, self.num_workers = batch_size, num_workers
        self.min_rater_votes, self.top_raters = min_rater_votes, top_raters
        self.train_fraction, self.votes_per_item = train_fraction, votes_per_item
        if fold is not None and not (len(fold) == 2 and 0 <= fold[0] < fold[1] > 1):
            raise UserError(
                f"`fold` is {fold}. Give [k, K], with K at least 2 and k from 0 to K-1."
            )
        if unlabelled and not teacher:
            raise UserError(
                "Unlabelled texts need a trained model to score them first. Use `distil --texts`."
            )
        self.fold, self.exclude_raters = fold, label_values(exclude_raters) or None  # type: ignore[arg-type]
        self.teacher, self.unlabelled = teacher, unlabelled
        self.earlier: list[Record] = []  # of the models that this one learns from
        self.seed = own_trainer.seed()  # until `use` brings the run's
        self.truncated: dict[str, NDArray[np.bool_]] = {}  # by split, once it is tokenised
        self._spec: TrainingSpec | None = None
        self._features: dict[tuple[str, ...], NDArray[np.float32]] = {}
        self._training: dict[int, Split] = {}
        self._splits: dict[str, Split] = {}
        self._batches: dict[str, Batches] = {}
        self._resumed_at = 0

    @classmethod
    def from_frame(cls, frame: Any, source: Source = Source(), **settings: Any) -> Any:  # noqa: B008
        """Train on a pandas or polars frame, a Hugging Face data set, or `Annotations`."""
        datamodule = cls(source, **settings)
        given = {name: value for name, value in asdict(source).items() if name != "path"}
        datamodule._loaded = load_questions(frame, **given)
        return datamodule

    @cached_property
    def questions(self) -> Questions:
        """All the labels, with their splits."""
        if "text" not in self._loaded.items.columns:
            raise UserError(
                f"{self.source.path} has no texts. Name their column with --data.source.text, or "
                "their file with --data.source.texts."
            )
        split = assign_splits(self._loaded, self.source, self.fold)
        if not self.earlier:
            return split
        return inherit_splits(split, self.earlier, self.source, self._splits_are_drawn)

    def inherit(self, record: Record | None, name: str = "") -> None:
        """Split the items so that none which shaped an earlier model judges this one."""
        if record is not None:
            self.earlier.append(record)
            self._training, self._splits = {}, {}
            vars(self).pop("questions", None)
        elif self._splits_are_drawn or self.fold:
            raise UserError(
                f"{name} does not record its training items, so some of them could be tested. Give "
                "its run folder, or mark items that it has never seen as `test` in a split column."
            )
        else:
            logger.warning(f"{name} does not record its training items. Check that none is tested.")

    def recall(self, record: Record) -> None:
        """Split the items as a trained model did, if it inherited its splits."""
        if record.get("inherited") and not self.earlier:
            self.inherit(record)

    @property
    def annotations(self) -> Annotations:
        """All the labels of a question that is asked alone, with their splits."""
        return self.questions.only

    def use(self, spec: TrainingSpec, frozen: Encoder | None = None) -> None:
        """Make batches for this spec. Given a frozen encoder, they hold its cached features."""
        self._spec, self.seed, self._batches, self._features = spec, spec.seed, {}, {}
        self.recall(spec.data_record)
        if frozen is not None:
            inputs = Split.of(self.questions).inputs()
            inputs += self.training_set.inputs() if self.unlabelled else []
            features = TextFeatures(frozen, spec.tokenizer, spec.max_length).cached(inputs)
            self._features = dict(zip(inputs, features, strict=True))

    @property
    def spec(self) -> TrainingSpec:
        return self._spec or own_trainer.spec(self._attached)

    @property
    def training_set(self) -> Split:
        return self.training_split(self.seed)

    def training_split(self, seed: int) -> Split:
        """The training items, with the votes and targets that a run of this seed learns from."""
        if seed not in self._training:
            teacher = Teacher(self.teacher) if self.teacher else None
            if teacher:
                self.inherit(teacher.record)
            self._training[seed] = select_training(self, seed, teacher)
        return self._training[seed]

    def split(self, name: str) -> Split:
        """`train`, `val`, `test`, or `predict`: every text, labelled or not."""
        if name == "train":
            return self.training_set
        if name not in self._splits:
            self._splits[name] = self._unlabelled() if name == "predict" else self._held_out(name)
        return self._splits[name]

    def setup(self, stage: str) -> None:
        if self._spec is None:
            own_trainer.join(self.trainer, self, stage)

    def train_dataloader(self) -> DataLoader[Batch]:
        batches, trainer = self.batches("train"), self._attached
        sampler: TrainingSampler = TrainingSampler(
            batches.tokens.lengths,
            self.batch_size,
            lambda: divmod(self._batches_done(), _limited(len(sampler), trainer)),
            self.seed,
            trainer.global_rank,
            trainer.world_size,
            trainer.accumulate_grad_batches,
        )
        return self._loader(batches, sampler)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._evaluation_loader("predict")

    def training_sample(self, most: int) -> Iterator[Batch]:
        """This rank's share of up to `most` training items, to score rather than train on."""
        return iter(self._evaluation_loader("train", most))

    def batches(self, name: str) -> Batches:
        """A split, tokenised and mapped to the raters' heads."""
        if name not in self._batches:
            spec, split = self.spec, self.split(name)
            tokens = cached_tokens(spec.tokenizer, split.inputs(), spec.max_length)
            if name not in self.truncated:
                warn_of_lost_text(tokens, spec, name)
            self.truncated[name] = tokens.truncated
            multiple = CUDA_MULTIPLE if self._on_cuda else 1
            known = self._features
            cached = np.stack([known[parts] for parts in split.inputs()]) if known else None
            self._batches[name] = Batches(split, tokens, spec, self.batch_size, multiple, cached)
        return self._batches[name]

    def teardown(self, stage: str) -> None:
        self._batches, self._resumed_at = {}, 0  # the next model may differ

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, with paths that work from any folder."""
        source = asdict(self.source)
        names = ["aggregator", "soft", "batch_size", "min_rater_votes", "top_raters", "fold"]
        names += ["train_fraction", "votes_per_item", "exclude_raters", "teacher", "unlabelled"]
        own = {name: getattr(self, name) for name in names}
        for settings in (source, own):
            for name in _PATHS & settings.keys():
                if settings[name] and Path(settings[name]).exists():
                    settings[name] = str(Path(settings[name]).resolve())
        return plain_values({"source": source, **own})

    def state_dict(self) -> dict[str, Any]:
        return {"batches_done": self._batches_done()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_at = state_dict["batches_done"]

    @cached_property
    def _loaded(self) -> Questions:
        return load_questions(self._located())

    @property
    def _splits_are_drawn(self) -> bool:
        return not (self.fold or self.source.time or keeps_own_splits(self._loaded, self.source))

    @property
    def _attached(self) -> Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _on_cuda(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _located(self) -> Source:
        if self.source.path is None:
            raise UserError("No data: pass --data.source.path FILE, or a data config.")
        return self.source

    def _batches_done(self) -> int:
        # Lightning may start the loader before it has restored its own counters.
        progress: Any = self._attached.fit_loop.epoch_loop.batch_progress
        return max(self._resumed_at, progress.total.processed)

    def _held_out(self, name: str) -> Split:
        record = self._spec.data_record if self._spec else None
        own_splits = keeps_own_splits(self._loaded, self.source) and not self.fold
        votes = held_out(name, self.questions, own_splits, record)
        if name == "val" or not self.fold:  # folds are dealt blind, and judged together
            require_two_classes(votes, {"val": "validation split", "test": "test split"}[name])
        if self._spec:
            votes = as_trained(votes, self._spec.tasks)
        return Split.of(votes, units=unit_names(votes.items, self.source))

    def _unlabelled(self) -> Split:
        return texts_to_score(
            self._located(), self._spec.data_settings["source"] if self._spec else {}
        )

    def _evaluation_loader(self, name: str, most: int | None = None) -> DataLoader[Batch]:
        batches, trainer = self.batches(name), self._attached
        rows = np.sort(np.random.default_rng(self.seed).permutation(len(batches))[:most])
        sampler = EvaluationSampler(
            batches.tokens.lengths, rows, self.batch_size, trainer.global_rank, trainer.world_size
        )
        return self._loader(batches, sampler)

    def _loader(self, batches: Batches, sampler: Any) -> DataLoader[Batch]:
        return DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            num_workers=self.num_workers,
            pin_memory=self._on_cuda,
            worker_init_fn=_leave_process_group,
            generator=torch.Generator(),  # starting a loader must not move the global generator
        )


def _limited(n_batches: int, trainer: Trainer) -> int:
    limit = trainer.limit_train_batches
    return max(1, min(n_batches, limit) if isinstance(limit, int) else int(n_batches * limit))


def _leave_process_group(worker: int) -> None:
    """A signal to the job's group must not kill a loader before the checkpoint is saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
