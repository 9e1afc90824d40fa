"""What fits in a build's time: which encoders to screen, on how many folds, and how to fine-tune.

Every estimate rests on an encoder's *pace*, which is timed on a few of the user's own texts. A
text's *size* is its number of characters, with those of its context.
"""

import hashlib
import math
from collections.abc import Sequence
from itertools import product, starmap
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import Input, Ints, text_inputs
from marginal_abuse.encoding import SCRATCH
from marginal_abuse.encoding.features import TextFeatures
from marginal_abuse.encoding.tokenizer import warn_of_unreadable_texts
from marginal_abuse.tasks import Task
from marginal_abuse.text import SENTENCE
from marginal_abuse.training.config import enough_epochs

FOLDS = 4  # which two or four workers share evenly
_MOST_FOR_FOLDS = 10_000  # items; with more, one fold has enough to set thresholds on
_LEAST_RARE = 250  # items outside its commonest class that each question needs in such a fold
_WINDOW = 1_000  # about the size of the longest text that is read at once
_PROBED = 400_000  # the most size of the disguised texts, in float32 and then at int8's pace
_HATECHECK = 60_000  # and that of its sample
_STEP_SIZE = 16
_LEAST_STEPS = 100
_SHARES = (1, 1 / 2, 1 / 3)  # of an encoder's layers that may learn
_RUN_SECONDS = 6  # to start a run, and to read and write its files
_MARGIN = 1.2  # over the estimate, at which a fine-tuning is stopped


class Pace(NamedTuple):
    """What an encoder costs on these texts and this machine.

    Attributes:
        encoder: Its name or folder.
        seconds: To read a character, without learning.
        n_layers: The number of its layers.
        width: That of each layer.
        longest: The most tokens that it reads of a text.
        tokens: A hash of the tokens that it reads. Encoders that share it can be blended.
    """

    encoder: str
    seconds: float
    n_layers: int
    width: int
    longest: int
    tokens: str

    @classmethod
    def of(cls, encoder: str, inputs: list[Input], on_gpu: bool) -> "Pace":
        """Return an encoder's pace, by timing it on texts of all sizes. It may be downloaded."""
        inputs = _spread(sorted(inputs, key=lambda parts: sum(map(len, parts))), 2_000)
        texts, *contexts = zip(*inputs, strict=True)
        reader = TextFeatures.load(encoder, texts=texts, float32=True)
        tokens = reader.tokenizer.encode(texts, reader.max_length, next(iter(contexts), None))
        warn_of_unreadable_texts(reader.tokenizer, tokens, "sampled")
        # Texts of like size go together, since a pass holds several of those.
        starts = _spread(range(len(inputs)), 8)
        timed = inputs if on_gpu else [each for i in starts for each in inputs[i : i + 6]]
        reader.computed(timed if on_gpu else timed[:6])  # the first passes are slower
        times: list[float] = []
        while sum(times) < 2 and len(times) < 3:  # a short timing is easily disturbed
            times.append(timeit(lambda: reader.computed(timed), number=1))
        seconds = min(times) / _sizes(timed).clip(max=_WINDOW).sum()
        config = reader.encoder.model.config
        digest = hashlib.sha256(np.append(tokens.ids, reader.max_length).data).hexdigest()
        shape = config.num_hidden_layers, config.hidden_size, int(tokens.lengths.max())
        return cls(encoder, seconds, *shape, digest)


def _spread(values: Any, most: int) -> Any:
    """Return evenly spaced values of a sequence, and no more than `most`."""
    step = math.ceil(len(values) / most)
    return values[step // 2 :: step]


def _sizes(inputs: list[Input]) -> Ints:
    """Return each input's size. A few characters stand for its special tokens."""
    return np.array([8 + sum(map(len, parts)) for parts in inputs], dtype=np.int64)


def _size_as_scored(text: str, *context: str) -> int:
    """Return an input's size with those of its sentences, which are read alone too."""
    sentences = SENTENCE.findall(text)
    parts = [text, *sentences] if len(sentences) > 1 else [text]
    return sum(8 + len(part) + len("".join(context)[:_WINDOW]) for part in parts)


class FineTuning(NamedTuple):
    """A planned fine-tuning, of every fold.

    Attributes:
        settings: Those of `fit`, by their dotted names.
        seconds: The most that it takes.
        n_unlabelled: For a student, how many unlabelled texts it learns from.
    """

    settings: dict[str, Any]
    seconds: float
    n_unlabelled: int


class Planner:
    """Estimates the seconds that each step of a build takes, and picks the steps that fit.

    Args:
        questions: The labels, with their `train` and `test` items.
        n_workers: How many runs train at a time.

    Attributes:
        n_items: The number of training items.
        n_folds: How many folds they are dealt into.
        n_held_out: How many of those are held out in turn: all, or for large data only the first.
    """

    def __init__(self, questions: Questions, n_workers: int) -> None:
        inputs = text_inputs(questions.items, questions.first.context)
        sizes = np.array([*starmap(_size_as_scored, inputs)])
        is_test = (questions.items["split"] == "test").to_numpy()
        self.n_items = int(np.sum(~is_test))
        self._n_workers = n_workers
        self._size = sizes[~is_test].mean()
        # All of a text's windows are read, but one is learnt from.
        self._size_learnt = _sizes(inputs)[~is_test].clip(max=_WINDOW).mean()
        # Test texts are scored, and a sample of the others, twice each. Then come the probes.
        probed = min(900 * sizes.mean(), _PROBED) + _HATECHECK
        self._shipped = 2 * (sizes[is_test].sum() + 400 * sizes.mean()) + probed
        votes = questions.select_split("train").votes.values()
        self._n_decisions = sum(len(Task.of(question).decisions) for question in votes)
        n_rare = min(
            each.n_items - np.bincount(each.majority(), minlength=1).max() for each in votes
        )
        self.n_folds = self.n_held_out = FOLDS
        if self.n_items > _MOST_FOR_FOLDS and n_rare >= FOLDS * _LEAST_RARE:
            self.n_folds = int(
                np.clip(self.n_items // _MOST_FOR_FOLDS, FOLDS, n_rare // _LEAST_RARE)
            )
            self.n_held_out = 1

    def reading(self, pace: Pace, n_texts: float) -> float:
        """Return the time to compute the features of so many texts."""
        return pace.seconds * self._size * n_texts

    def solving(self) -> float:
        """Return the time to solve a frozen model, once its features are cached."""
        return _RUN_SECONDS + self.n_items * self.n_held_out * self._n_decisions**0.5 / 1_000

    def screening(self, pace: Pace) -> float:
        """Return the time to try an encoder frozen."""
        return self.reading(pace, self.n_items) + self.solving()

    def shipping(self, *paces: Pace) -> float:
        """Return the time to evaluate, export and check a model that has these encoders."""
        evaluating = 10 + self._n_decisions * (1 + self.n_items / 2_000)
        return evaluating + sum(
            pace.n_layers * (1 + pace.width / 400) + pace.seconds * self._shipped for pace in paces
        )

    def screened(self, paces: list[Pace], seconds: float) -> dict[Pace, float]:
        """Return, for each encoder, the seconds that are lacking to screen it too, or 0.

        Earlier ones come first. If none fits, the quickest lacks the least. This also settles the
        folds: two take a third of the training that four do, which may leave room to fine-tune.
        """
        lacking = {}
        spare = seconds - 4 * self.solving()  # for the baselines
        for pace in paces:
            lacking[pace] = max(self.screening(pace) + self.shipping(pace) - spare, 0)
            if not lacking[pace]:
                spare -= self.screening(pace)
        kept = [pace for pace in paces if not lacking[pace]]
        if self.n_held_out > 1 and not self.fine_tunings(kept, spare, 0, _SHARES[:1]):
            self.n_folds = self.n_held_out = 2
            if not self.fine_tunings(kept, spare):
                self.n_folds = self.n_held_out = FOLDS
        return lacking

    def fine_tunings(
        self,
        paces: list[Pace],
        seconds: float,
        n_unlabelled: int = 0,
        shares: Sequence[float] = _SHARES,
    ) -> list[FineTuning]:
        """Return the fine-tunings that fit in `seconds`, and leave time to ship a blend.

        `paces` go from the most promising encoder down. A whole encoder comes before a part of any,
        since a small model that learns well adds more to a blend than a large one that learns
        little. With unlabelled texts, the quickest is first a student of the most promising.
        """
        if not paces:
            return []
        quickest = min(paces, key=lambda pace: pace.seconds)
        plan: list[FineTuning] = []
        while n_unlabelled and not plan:
            teaching = self.reading(paces[0], self.n_items + n_unlabelled) + 2 * self.solving()
            spare = seconds - teaching - self.shipping(paces[0], quickest)
            if student := self.fine_tuning(quickest, spare, 1, n_unlabelled):
                plan.append(student._replace(seconds=student.seconds + teaching))
            n_unlabelled //= 2
        tuned = set()
        for share, pace in product(shares, paces):
            spare = seconds - sum(each.seconds for each in plan) - self.shipping(paces[0], pace)
            if pace not in tuned and (fitting := self.fine_tuning(pace, spare, share)):
                tuned.add(pace)
                plan.append(fitting)
        return plan

    def fine_tuning(
        self, pace: Pace, seconds: float, share: float = 1, n_unlabelled: int = 0
    ) -> FineTuning | None:
        """Return the longest useful fine-tuning of a `share` of the layers that fits, if any."""
        n_judged = self.n_items / self.n_folds
        n_trained = int(self.n_items - n_judged + n_unlabelled)
        n_learning = math.ceil(share * pace.n_layers)
        # Activations take about 220 bytes for each token and unit, and may take 2 GB.
        batch_size = _STEP_SIZE
        while batch_size > 1 and 220 * batch_size * pace.longest * n_learning * pace.width > 2e9:
            batch_size //= 2
        for epochs in range(enough_epochs(n_trained, _STEP_SIZE), 0, -1):
            n_steps = epochs * n_trained / _STEP_SIZE
            size = self._size + self._size_learnt * (1 + 2.6 * share)  # with gradients
            passes = pace.seconds * size * epochs * n_trained
            limit = _MARGIN * (passes + n_steps / 25)
            each = limit + self.reading(pace, n_judged) + _RUN_SECONDS
            total = each * math.ceil(self.n_held_out / self._n_workers)
            if total <= seconds and n_steps >= _LEAST_STEPS:
                n_frozen = None if pace.encoder == SCRATCH else pace.n_layers - n_learning
                settings = {
                    "model.encoder": pace.encoder,
                    "model.frozen_layers": n_frozen,
                    "data.batch_size": batch_size,
                    "trainer.accumulate_grad_batches": _STEP_SIZE // batch_size,
                    "trainer.max_epochs": epochs,
                    "trainer.max_time": {"seconds": math.ceil(limit) + _RUN_SECONDS},
                }
                return FineTuning(settings, total, n_unlabelled)
        return None
