"""The batches that are made from a split."""

import logging
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from marginal_abuse.encoding.tokenizer import Tokens, warn_of_unreadable_texts
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.spec import Crowd, TrainingSpec
from marginal_abuse.training.sampler import Rows
from marginal_abuse.training.split import Split

logger = logging.getLogger(__name__)


class Batches(torch.utils.data.Dataset[Batch]):
    """Indexed by a batch's rows. No rows give one filler item of no weight."""

    def __init__(
        self,
        split: Split,
        tokens: Tokens,
        spec: TrainingSpec,
        batch_size: int,
        multiple: int = 1,
        features: NDArray[np.float32] | None = None,
    ) -> None:
        """Lengths are padded to a `multiple`. With `features`, no encoder needs the tokens."""
        self.tokens, self.spec, self.multiple, self.features = tokens, spec, multiple, features
        self.batch_size: float = batch_size
        self._n_items = len(split.items)
        self._answers = [_Answers(split, name, crowd) for name, crowd in spec.crowds.items()]

    def __len__(self) -> int:
        return self._n_items

    def whole(self, n_parts: int, device: torch.device) -> list[Batch]:
        """All the items, in a few batches whose losses average to the whole split's."""
        large = copy(self)
        large.batch_size = len(self) / n_parts
        return [large[rows].on(device) for rows in np.array_split(np.arange(len(self)), n_parts)]

    def __getitem__(self, rows: Rows) -> Batch:
        shown = rows if len(rows) else np.zeros(1, dtype=np.int64)
        ids = mask = np.zeros((len(shown), 0), dtype=np.int64)
        segments = features = None
        if self.features is None:
            pad_id, most = self.spec.tokenizer.pad_id, self.spec.max_length
            ids, mask = self.tokens.pad(shown, pad_id, self.multiple, most)
            segments = self.tokens.segments(shown, ids.shape[1])
        else:
            features = torch.from_numpy(self.features[shown])
        row = torch.from_numpy(rows if len(rows) else shown - 1)
        unread = torch.zeros((len(shown), 0), dtype=torch.long)
        first, *others = (
            Batch(unread, unread, row, **answers.of(rows, shown, self.batch_size))
            for answers in self._answers
        )
        return first._replace(
            input_ids=torch.from_numpy(ids),
            attention_mask=torch.from_numpy(mask),
            token_type_ids=None if segments is None else torch.from_numpy(segments),
            features=features,
            others=tuple(others),
        )


class _Answers:
    """One question's votes and targets, laid out over all the split's items."""

    def __init__(self, split: Split, name: str, crowd: Crowd) -> None:
        task, n_items = crowd.task, len(split.items)
        self.counts, self.majority = np.zeros((2, n_items), dtype=np.int64)
        self.heads = self.labels = np.zeros(0, dtype=np.int64)
        shares = np.zeros((n_items, len(task.classes)))
        if split.questions is not None:
            votes, places = split.questions.votes[name], split.questions.rows[name]
            self.counts[places], self.majority[places] = votes.votes_per_item(), votes.majority()
            shares[places] = votes.class_shares()
            self.heads = votes.rater_positions(crowd.raters)[votes.rater_index]
            self.labels = votes.label_index.astype(np.int64)
        self.share = task.compact(shares)
        self.targets = task.compact(np.eye(len(task.classes))[self.majority])
        if split.learnt is not None:
            self.targets[places] = split.learnt[name]
        self.answered = self.counts > 0
        if split.taught is not None:
            self.targets, self.answered = split.taught[name], np.ones(n_items, dtype=bool)
        self.starts = np.cumsum(self.counts) - self.counts
        self.mean_votes = max(self.counts.sum() / max(np.count_nonzero(self.counts), 1), 1)

    def of(self, rows: Rows, shown: Rows, batch_size: float) -> dict[str, Any]:
        counts = self.counts[rows]
        vote_item = np.repeat(np.arange(len(rows)), counts)
        shifts = self.starts[rows] - (np.cumsum(counts) - counts)
        votes = np.arange(len(vote_item)) + shifts[vote_item]
        answered = self.answered[shown] & (len(rows) > 0)
        return {
            "target": _floats(self.targets[shown]),
            "majority": _floats(self.majority[shown]),
            "share": _floats(self.share[shown]),
            "item_weight": _floats(answered / batch_size),
            "vote_item": torch.from_numpy(vote_item),
            "vote_rater": torch.from_numpy(self.heads[votes]),
            "vote_label": _floats(self.labels[votes]),
            "vote_weight": float(1 / (batch_size * self.mean_votes)),
        }


def warn_of_lost_text(tokens: Tokens, spec: TrainingSpec, split: str) -> None:
    warn_of_unreadable_texts(spec.tokenizer, tokens, split)
    if cut := int(tokens.truncated.sum()):
        logger.warning(
            f"{cut:,} of {len(tokens.lengths):,} {split} texts are longer than max_length "
            f"({spec.max_length} tokens) and are cut."
        )
    if cut := int(tokens.context_cut.sum()):
        logger.warning(
            f"{cut:,} {split} items are too long for max_length, so the start of their context is "
            "cut."
        )


def _floats(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32))
