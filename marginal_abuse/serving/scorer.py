"""Score texts with a bundle."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.encoding.tokenizer import Tokens
from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving.backends import choose_backend, load_backend
from marginal_abuse.serving.batching import Batching
from marginal_abuse.serving.bundle import Bundle
from marginal_abuse.serving.heads import Floats, Head
from marginal_abuse.serving.inputs import as_contexts, as_texts
from marginal_abuse.serving.windows import Window, read_windows
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

_BATCHES_SORTED = 128  # windows are sorted by length this many batches at a time
Thresholds = float | Mapping[str, float] | None


class Scorer:
    """A bundle, ready to score: `Scorer.load("bundle").flags(["a text", "another"])`.

    Attributes:
        backend: The runtime in use: `torch`, `onnx` or `int8`.
        tasks: Each question's kind and classes, by its name. A lone question has the empty name.
        context: The columns that the model reads before each text, if any.
        thresholds: The least probability that is flagged, or None, for each yes/no decision.
            One is named as its columns are, such as `threat` or `severity.at_least_high`.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: str,
        device: str,
        batch_size: int,
        long_texts: str,
        threshold: Thresholds,
    ) -> None:
        """Use `load`."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}.")
        if long_texts not in ("windows", "truncate"):
            raise UserError(f"long_texts must be 'windows' or 'truncate', not {long_texts!r}.")
        self.backend = choose_backend(bundle, backend, device)
        bundle = bundle.on(self.backend)
        self.tasks = {name: head.task for name, head in bundle.heads.items()}
        self.context, self.thresholds = list(bundle.context), bundle.thresholds
        if threshold is not None:
            self.threshold = threshold
        self._bundle, self._batch_size, self._truncate = bundle, batch_size, long_texts != "windows"
        self._features = load_backend(bundle, self.backend, device)
        width = next(iter(bundle.heads.values())).weight.shape[1]
        self._batching = Batching.on(device, batch_size, width)

    def __repr__(self) -> str:
        about = "no threshold" if self.threshold is None else f"threshold {self.threshold:.3f}"
        about = about if "" in self.thresholds else f"deciding {listed(self.thresholds)}"
        about += f", after the context {listed(self.context)}" * bool(self.context)
        return f"<Scorer of {self._bundle.folder}: {self.backend} backend, {about}>"

    @property
    def batch_size(self) -> int:
        """The most windows in one pass of the encoder."""
        return self._batch_size

    @property
    def threshold(self) -> float | None:
        """That of a lone yes/no question. Setting it sets all `thresholds`, or those it names."""
        return self.thresholds.get("")

    @threshold.setter
    def threshold(self, given: Thresholds) -> None:
        named = given if isinstance(given, Mapping) else dict.fromkeys(self.thresholds, given)
        for name, value in named.items():
            if name not in self.thresholds:
                known = "Give one number" if "" in self.thresholds else "It has "
                raise UserError(
                    f"The bundle has no threshold named {name!r}. "
                    f"{known}{listed(filter(None, self.thresholds), 30)}."
                )
            if value is not None and not 0 <= value <= 1:
                raise UserError(f"The threshold is a probability, from 0 to 1, not {value:g}.")
        self.thresholds.update(named)

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: Literal["auto", "torch", "onnx", "int8"] = "auto",
        device: str = "cpu",
        batch_size: int = 32,
        long_texts: Literal["windows", "truncate"] = "windows",
        threshold: Thresholds = None,
    ) -> "Scorer":
        """Load a bundle. Nothing is downloaded.

        Args:
            bundle: The folder that `export` wrote.
            backend: `auto` takes the first that the bundle has of int8, onnx and torch.
            device: A torch device, such as `cuda`.
            batch_size: The most windows in one pass of the encoder.
            long_texts: A text past the length limit gets the highest score of its overlapping
                `windows`, or with `truncate` that of its start, as from the checkpoint.
            threshold: The least probability to flag, in place of the bundle's. One number holds
                for every decision, and a mapping for those that it names, as in `thresholds`.
        """
        return cls(Bundle.read(Path(bundle)), backend, device, batch_size, long_texts, threshold)

    def probabilities(self, texts: Iterable[str | None], contexts: Any = None) -> Floats:
        """For each text, the calibrated chance that the raters' majority would say yes.

        Thresholds are on this scale. A model that makes several decisions (it has classes, grades
        or several questions) gives [texts, decisions], in the order of `thresholds`. The arguments
        are those of `table`.
        """
        return self._column("probability", self.thresholds, texts, contexts)

    def flags(self, texts: Iterable[str | None], contexts: Any = None) -> NDArray[np.bool_]:
        """Whether each of `probabilities` reaches its threshold, in an array of the same shape."""
        if lacking := [name for name, value in self.thresholds.items() if value is None]:
            example = {lacking[0]: 0.5} if lacking[0] else 0.5
            raise UserError(
                f"The bundle has no threshold{f' for {listed(lacking)}' * any(lacking)}, and its "
                f"README.md says why. Set one, as in `scorer.threshold = {example}`, or use "
                "`probabilities`."
            )
        return self._column("flagged", self.thresholds, texts, contexts)

    def __call__(self, texts: Iterable[str | None], contexts: Any = None) -> NDArray[np.float64]:
        """Each text's `score`, in order. With named questions, [texts, questions] as in `tasks`.

        These are the model's own scores, before calibration, so do not compare them with
        `threshold`. Use `probabilities` or `flags` for that.
        """
        return self._column("score", self.tasks, texts, contexts)

    def table(self, texts: Iterable[str | None], contexts: Any = None) -> pl.DataFrame:
        """One row a text: `score`, `flagged`, `truncated`, `probability` and `n_windows`.

        `score` is the model's own and `probability` is that score calibrated. `flagged` is
        `probability >= threshold`, and is null if there is no threshold. Classes and grades add
        `predicted` and `p_<class>`, and have a `flagged` and a `probability` for each class, as in
        `is_spam.flagged` or `at_least_high.flagged`. A named question's columns start with
        `<name>.`. With context there is `context_truncated`.

        Args:
            texts: A missing text counts as an empty one.
            contexts: A frame or a dict that has the columns in `context`, with a row for each
                text. If there is one such column, its values alone will do.
        """
        strings = as_texts(texts)
        befores = as_contexts(contexts, self.context, len(strings))
        bundle, size = self._bundle, len(strings)
        answers = {name: _Answers(head, size) for name, head in bundle.heads.items()}
        n_windows, cut = np.zeros(size, dtype=np.int64), np.zeros((size, 2), dtype=bool)
        windows = read_windows(
            bundle.tokenizer, strings, befores, bundle.max_length, self._truncate
        )
        while chunk := list(islice(windows, self._batch_size * _BATCHES_SORTED)):
            owners = np.array([window.owner for window in chunk])
            for own, probabilities in zip(answers.values(), self._answer(chunk), strict=True):
                own.add(owners, probabilities)
            np.add.at(n_windows, owners, 1)
            np.logical_or.at(cut, owners, [(w.truncated, w.context_truncated) for w in chunk])
        columns: dict[str, Any] = {}
        calibrated = {}
        for question, own in answers.items():
            shown = self.tasks[question].columns(own.distribution)
            columns |= {dotted(question, name): values for name, values in shown.items()}
            for view, probabilities in own.calibrated():
                threshold = self.thresholds[name := dotted(question, view)]
                flagged = [None] * size if threshold is None else probabilities >= threshold
                columns[dotted(name, "flagged")] = pl.Series(flagged, dtype=pl.Boolean)
                calibrated[dotted(name, "probability")] = probabilities
        columns["truncated"] = cut[:, 0]
        if self.context:
            columns["context_truncated"] = cut[:, 1]
        return pl.DataFrame({**columns, **calibrated, "n_windows": n_windows})

    def _column(
        self, column: str, names: Collection[str], texts: Iterable[str | None], contexts: Any
    ) -> NDArray[Any]:
        """One column of `table` for each name. A lone one with the empty name is a flat array."""
        table = self.table(texts, contexts)
        if cut := table["truncated"].sum():
            logger.warning("%s of %s texts were truncated.", f"{cut:,}", f"{len(table):,}")
        values = np.column_stack([table[dotted(name, column)].to_numpy() for name in names])
        return values[:, 0] if "" in names else values

    def _answer(self, windows: Sequence[Window]) -> list[Floats]:
        """Each question's probabilities, as [windows, classes]."""
        bundle, (_, ids, starts, truncated, _) = self._bundle, zip(*windows, strict=True)
        tokens = Tokens.from_rows(ids, truncated, starts if self.context else ())
        batches = list(self._batching.split(tokens.lengths))
        padding = bundle.tokenizer.pad_id, self._batching.multiple, bundle.max_length
        features = np.concatenate([self._features(tokens.inputs(b, *padding)) for b in batches])
        features = features[np.argsort(np.concatenate(batches))]
        answers = [head.probabilities(features) for head in bundle.heads.values()]
        if not all(np.isfinite(own).all() for own in answers):  # NaN would pass for "not flagged"
            raise UserError(f"The {self.backend} model in {bundle.folder} gives non-finite scores.")
        return answers


class _Answers:
    """One question's answers for some texts, gathered from their windows.

    A text gets the distribution of its highest-scoring window. Each view takes its own highest,
    so that one class in one part of a text does not hide another class in another part.
    """

    def __init__(self, head: Head, n_texts: int) -> None:
        self.distribution = np.zeros((n_texts, len(head.task.classes)))
        self._head, self._scores = head, np.zeros(n_texts)
        self._views = {view: np.zeros(n_texts) for view in head.task.views}

    def add(self, owners: NDArray[np.int64], probabilities: Floats) -> None:
        scores = self._head.task.score(probabilities)
        np.maximum.at(self._scores, owners, scores)
        best = scores == self._scores[owners]
        self.distribution[owners[best]] = probabilities[best]
        for view, highest in self._views.items():
            np.maximum.at(highest, owners, view.scores(probabilities))

    def calibrated(self) -> Iterator[tuple[str, Floats]]:
        for view, scores in self._views.items():
            yield view.name, self._head.calibrators[view.name](scores)
