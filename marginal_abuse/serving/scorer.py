"""`Scorer`: the one way from texts to scores, probabilities and flags, for a run or a bundle."""

import hashlib
import json
import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import joined_context
from marginal_abuse.data.columns import named_context
from marginal_abuse.data.history import History
from marginal_abuse.data.source import Source
from marginal_abuse.encoding.features import Batching, choose_device
from marginal_abuse.encoding.tokenizer import Tokens, Window, read_windows
from marginal_abuse.errors import UserError, listed
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import choose_backend, load_backend, self_contained
from marginal_abuse.serving.bundle import Bundle, Floats
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Task, dotted
from marginal_abuse.text import mend_surrogates

if TYPE_CHECKING:
    from marginal_abuse.evaluation.predictions import Predictions

logger = logging.getLogger(__name__)

_BATCHES_SORTED = 128  # windows are sorted by length this many batches at a time
Thresholds = float | Mapping[str, float] | None


class ItemScorer(Protocol):
    """What can be evaluated or compared: a `Scorer`, or a file of scores. See `Scorer`."""

    tasks: dict[str, Task]
    context: list[str]

    @property
    def history(self) -> History | None: ...

    def predict(self, items: pl.DataFrame) -> pl.DataFrame:
        """Return a row of raw scores for each item, with NaN where there is none."""


class Scorer:
    """A run or a bundle, ready to score: `Scorer.load("bundle").flags(["a text", "another"])`.

    It can be pickled. The pickle holds the model and the thresholds, and needs no files.

    Attributes:
        bundle: The model.
        backend: The runtime in use: `torch`, `onnx` or `int8`.
        device: Where the encoder runs.
        batch_size: The most windows in one pass of the encoder.
        tasks: Each question's kind and classes, by its name. A lone question has the empty name.
        decisions: The name of each yes/no decision, such as `threat` or `severity.at_least_high`.
            Its columns start with that name. A lone yes/no question's is empty.
        context: The columns that the model reads before each text, if any.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: str = "auto",
        device: str = "cpu",
        batch_size: int = 32,
        long_texts: str = "windows",
        threshold: Thresholds = None,
    ) -> None:
        """Start a bundle's backend. The other arguments are those of `load`."""
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}.")
        if long_texts not in ("windows", "truncate"):
            raise UserError(f"long_texts must be 'windows' or 'truncate', not {long_texts!r}.")
        self.backend = choose_backend(bundle, backend, device)
        self.device = choose_device(device) if self.backend == "torch" else "cpu"
        self.bundle, self.batch_size = bundle.on(self.backend), batch_size
        self.tasks = {name: head.task for name, head in bundle.heads.items()}
        self.decisions = [
            dotted(name, decision.name)
            for name, task in self.tasks.items()
            for decision in task.decisions
        ]
        self.context = list(bundle.context)
        self._truncate = long_texts == "truncate"
        self._start_backend()
        if threshold is not None:
            self.threshold = threshold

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
        """Load a bundle, or make one in memory from a run. Nothing is downloaded or written.

        Args:
            bundle: The folder that `export` or `fit` wrote, or a checkpoint.
            backend: `auto` takes the first that the bundle has of int8, onnx and torch.
            device: A torch device, such as `cuda`. With `auto`, torch takes a GPU if there is one.
            batch_size: The most windows in one pass of the encoder.
            long_texts: A text past the length limit gets the highest score of its overlapping
                `windows`. With `truncate`, it gets that of its start, and is marked as truncated.
            threshold: The least probability to flag, in place of the model's. With several
                thresholds, one number replaces them all, and '{threat: 0.8}' those that it names.
        """
        path = Path(bundle)
        if RunFolder(path).best.is_file():
            path = RunFolder(path).best
        if path.suffix == ".ckpt" or zipfile.is_zipfile(path):
            from marginal_abuse.serving.checkpoints import as_bundle, load_method

            model = as_bundle(load_method(path))
        else:
            model = Bundle.read(path)
        return cls(model, backend, device, batch_size, long_texts, threshold)

    def __repr__(self) -> str:
        about = f"{self.backend} backend"
        if self.decisions != [""]:
            about += f", deciding {listed(self.decisions)}"
        elif self.bundle.calibrators:  # a run's are found only when they are needed
            threshold = self.threshold
            about += ", no threshold" if threshold is None else f", threshold {threshold:.3f}"
        if self.context:
            about += f", after the context {listed(self.context)}"
        return f"<Scorer of {self.bundle.path}: {about}>"

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse the call of earlier releases, whose scores were not on the threshold's scale."""
        raise UserError(
            "A Scorer cannot be called. Use scorer.probabilities(texts), which is on the scale of "
            "the threshold, or scorer.flags(texts). scorer.table(texts) has the raw `score` too."
        )

    def __getstate__(self) -> dict[str, Any]:
        with suppress(UserError):  # a run that cannot be calibrated still gives raw scores
            self._calibrated()
        left_behind = ("_encode", "_batching", "history")
        state = {name: value for name, value in vars(self).items() if name not in left_behind}
        return state | {"bundle": self_contained(self.bundle, self.backend)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_backend()

    @cached_property
    def history(self) -> History | None:
        """The items that the model has seen. A run knows them, and a new bundle does not."""
        return self.bundle.read_history() if self.bundle.read_history else None

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the raw scores, as a key for caches."""
        bundle = self.bundle
        settings = bundle.plugin.model.hparams if bundle.plugin else None
        poolings = [head.pooling.state() for head in bundle.heads.values()]
        key = [bundle.weights, settings, poolings, bundle.max_length, self.backend, self._truncate]
        return hashlib.sha256(json.dumps(key, default=repr).encode()).hexdigest()

    @property
    def calibrators(self) -> dict[str, Calibrator]:
        """What turns each decision's raw score into a probability, named as in `thresholds`."""
        return self._calibrated().calibrators

    @cached_property
    def thresholds(self) -> dict[str, float | None]:
        """The least probability that is flagged, or None, for each of `decisions`."""
        return self._calibrated().thresholds

    @property
    def threshold(self) -> float | None:
        """That of a lone yes/no question. Setting it sets all `thresholds`, or those it names."""
        if self.decisions != [""]:
            raise UserError(f"This model has `thresholds` for {listed(self.decisions)}.")
        return self.thresholds[""]

    @threshold.setter
    def threshold(self, given: Thresholds) -> None:
        named = given if isinstance(given, Mapping) else dict.fromkeys(self.thresholds, given)
        for name, value in named.items():
            if name not in self.thresholds:
                known = f"It has {listed(self.thresholds, 30)}"
                advice = "Give one number" if "" in self.thresholds else known
                raise UserError(f"The model has no threshold named {name!r}. {advice}.")
            if value is not None and not 0 <= value <= 1:
                raise UserError(f"The threshold is a probability, from 0 to 1, not {value:g}.")
        self.thresholds.update(named)

    def probabilities(self, texts: Iterable[str | None], contexts: Any = None) -> Floats:
        """Return, for each text, the calibrated chance that the raters' majority would say yes.

        Thresholds are on this scale. A model that makes several decisions (it has classes, grades
        or several questions) gives [texts, decisions], in the order of `thresholds`. The arguments
        are those of `table`.
        """
        return self._by_decision("probability", texts, contexts)

    def flags(self, texts: Iterable[str | None], contexts: Any = None) -> NDArray[np.bool_]:
        """Return whether each of `probabilities` reaches its threshold, in the same shape."""
        if lack := self.missing_thresholds():
            name = next(name for name, value in self.thresholds.items() if value is None)
            example = {name: 0.5} if name else 0.5
            raise UserError(
                f"{lack}. Set one, as in `scorer.threshold = {example}`, or use `probabilities`."
            )
        return self._by_decision("flagged", texts, contexts)

    def missing_thresholds(self) -> str | None:
        """Return the start of a message that says which decisions cannot be flagged, if any."""
        if not (lacking := [name for name, value in self.thresholds.items() if value is None]):
            return None
        which = f" for {listed(lacking)}" if any(lacking) else ""
        return f"The model has no threshold{which} (`evaluate` and a bundle's README.md say why)"

    def table(self, texts: Iterable[str | None], contexts: Any = None) -> pl.DataFrame:
        """Return one row a text: `score`, `flagged`, `truncated`, `probability` and `n_windows`.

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
        calibrators = self.calibrators
        answers = self._answer(texts, contexts, self._truncate)
        columns, probabilities = {}, {}
        for question, task in self.tasks.items():
            columns |= answers.columns(question)
            for name in (dotted(question, decision.name) for decision in task.decisions):
                values, threshold = calibrators[name](answers.highest[name]), self.thresholds[name]
                flagged = [None] * len(values) if threshold is None else values >= threshold
                columns[dotted(name, "flagged")] = pl.Series(flagged, dtype=pl.Boolean)
                probabilities[dotted(name, "probability")] = values
        columns["truncated"] = answers.truncated
        if self.context:
            columns["context_truncated"] = answers.context_truncated
        return pl.DataFrame({**columns, **probabilities, "n_windows": answers.n_windows})

    def predict(self, items: pl.DataFrame, truncate: bool | None = None) -> pl.DataFrame:
        """Return a row of raw scores for each item, in the columns that `Predictions` holds.

        They are `score`, `truncated` and `n_windows`. Classes and grades add `predicted`,
        `p_<class>` and `<decision>.score`, which is that decision's highest in any window. A named
        question's columns start with `<name>.`. A run needs no evaluation for this.

        Args:
            items: A frame with `text` and the columns in `context`.
            truncate: Whether to read only the start of a long text. By default, as was loaded.
        """
        answers = self._answer_items(items, self._truncate if truncate is None else truncate)
        columns = {}
        for question in self.tasks:
            columns |= answers.columns(question)
        columns |= {dotted(name, "score"): scores for name, scores in answers.highest.items()}
        return pl.DataFrame(
            {**columns, "truncated": answers.truncated, "n_windows": answers.n_windows}
        )

    def distributions(self, items: pl.DataFrame) -> dict[str, Floats]:
        """Return each question's raw probabilities as [items, classes], for `predict`'s items."""
        return self._answer_items(items, self._truncate).distributions

    def rescore(self, predictions: "Predictions", everything: bool = False) -> "Predictions":
        """Return this model's stored predictions with the scores that it ships: of whole texts.

        Only the rows that were truncated or in half precision are scored, unless `everything` is.
        """
        from marginal_abuse.serving.runs import rescored

        return rescored(predictions, self.predict, everything)

    def _start_backend(self) -> None:
        self._encode = load_backend(self.bundle, self.backend, self.device)
        width = next(iter(self.bundle.heads.values())).weight.shape[1]
        self._batching = Batching.on(self.device, self.batch_size, width)

    def _calibrated(self) -> Bundle:
        """Return the bundle with its calibrators and thresholds. A run's are found at first use."""
        if not self.bundle.calibrators:
            from marginal_abuse.serving.runs import calibrated

            self.bundle = calibrated(self.bundle, self.predict)
        return self.bundle

    def _by_decision(self, column: str, texts: Iterable[str | None], contexts: Any) -> NDArray[Any]:
        """Return a column of `table` for each decision: [texts, decisions], or flat for one."""
        table = self.table(texts, contexts)
        if cut := table["truncated"].sum():
            logger.warning("%s of %s texts were truncated.", f"{cut:,}", f"{len(table):,}")
        values = table[[dotted(name, column) for name in self.decisions]].to_numpy(writable=True)
        return values[:, 0] if self.decisions == [""] else values

    def _answer_items(self, items: pl.DataFrame, truncate: bool) -> "_Answers":
        items = items.cast({name: pl.String for name in ("text", *self.context) if name in items})
        return self._answer(items["text"], items if self.context else None, truncate)

    def _answer(self, texts: Iterable[str | None], contexts: Any, truncate: bool) -> "_Answers":
        bundle, strings = self.bundle, as_texts(texts)
        joined = as_contexts(contexts, self.context, len(strings))
        windows = read_windows(bundle.tokenizer, strings, joined, bundle.max_length, truncate)
        answers = _Answers(self.tasks, self.decisions, len(strings))
        while chunk := list(islice(windows, self.batch_size * _BATCHES_SORTED)):
            _, ids, starts, truncated, _ = zip(*chunk, strict=True)
            tokens = Tokens.from_rows(ids, truncated, starts if self.context else ())
            features = self._batching.run(
                self._encode, tokens, bundle.tokenizer.pad_id, bundle.max_length
            )
            found = {name: head.probabilities(features) for name, head in bundle.heads.items()}
            if not all(np.isfinite(p).all() for p in found.values()):  # NaN would go unflagged
                raise UserError(
                    f"The {self.backend} model in {bundle.path} gives non-finite scores."
                )
            answers.add(chunk, found)
        return answers


class _Answers:
    """The raw answers for some texts, gathered from their windows.

    Attributes:
        distributions: Each question's [texts, classes], from each text's highest-scoring window.
        highest: Each decision's highest score in any window, so that one class in one part of a
            text does not hide another class in another part.
    """

    def __init__(self, tasks: dict[str, Task], decisions: list[str], n_texts: int) -> None:
        self._tasks = tasks
        self._best = {name: np.zeros(n_texts) for name in tasks}
        self.distributions = {
            name: np.zeros((n_texts, len(task.classes))) for name, task in tasks.items()
        }
        self.highest = {name: np.zeros(n_texts) for name in decisions}
        self.n_windows = np.zeros(n_texts, dtype=np.int64)
        self.truncated, self.context_truncated = np.zeros((2, n_texts), dtype=bool)

    def add(self, windows: Sequence[Window], probabilities: dict[str, Floats]) -> None:
        """Take in each question's probabilities for some windows, as [windows, classes]."""
        owners, _, _, truncated, context_truncated = zip(*windows, strict=True)
        texts = np.array(owners)
        np.add.at(self.n_windows, texts, 1)
        np.logical_or.at(self.truncated, texts, truncated)
        np.logical_or.at(self.context_truncated, texts, context_truncated)
        for name, task in self._tasks.items():
            found = probabilities[name]
            scores = task.score(found)
            np.maximum.at(self._best[name], texts, scores)
            is_best = scores == self._best[name][texts]
            self.distributions[name][texts[is_best]] = found[is_best]
            for decision in task.decisions:
                highest = self.highest[dotted(name, decision.name)]
                np.maximum.at(highest, texts, decision.scores(found))

    def columns(self, question: str) -> dict[str, Any]:
        """Return a question's `score` and, for classes and grades, `predicted` and `p_<class>`."""
        columns = self._tasks[question].columns(self.distributions[question])
        return {dotted(question, name): values for name, values in columns.items()}


def as_texts(texts: Iterable[str | None], what: str = "text") -> list[str]:
    """Return the texts that a program gave as strings. A missing value becomes an empty one."""
    if isinstance(texts, str | bytes):
        raise UserError(f"Give a list of {what}s, even of one: [{what}].")
    if hasattr(texts, "columns"):  # iterating a frame would score its column names
        raise UserError("Give one column of the table: scorer.table(frame['text']).")
    return [_as_text(text, position, what) for position, text in enumerate(texts)]


def as_contexts(given: Any, columns: Sequence[str], n_texts: int) -> list[str] | None:
    """Return what the model reads before each text, joined as in training, if it reads any."""
    if not (cells := context_cells(given, columns, n_texts)):
        return None
    names = [str(position) for position in range(len(cells))]
    frame = pl.DataFrame(dict(zip(names, cells, strict=True)), dict.fromkeys(names, pl.String))
    joined = joined_context(frame, names)
    assert joined is not None
    return joined.to_list()


def context_cells(given: Any, columns: Sequence[str], n_texts: int) -> list[list[str]]:
    """Return the values of each context column that the model reads, in its order."""
    if not columns:
        if given is not None:
            raise UserError("This model was trained without context, so give it the texts alone.")
        return []
    if not (hasattr(given, "columns") or isinstance(given, Mapping)):
        given = {columns[0]: given} if given is not None and len(columns) == 1 else {}
    names = [name for name in getattr(given, "columns", given) if isinstance(name, str)]
    found = {name: named_context(names, Source(context=[name]), strict=False) for name in columns}
    if missing := [name for name in columns if not found[name]]:
        raise UserError(
            f"This model reads each text after its context, and the input lacks {listed(missing)}. "
            f"In `contexts`, give a value for each text under the names {listed(columns, 30)}."
        )
    cells = []
    for name in columns:
        values = as_texts(given[found[name][0]], "context")
        if len(values) != n_texts:
            raise UserError(
                f"There are {n_texts:,} texts, but the context {name!r} has {len(values):,} values."
            )
        cells.append([*map(mend_surrogates, values)])
    return cells


def _as_text(text: Any, position: int, what: str) -> str:
    if isinstance(text, str):
        return text
    if text is None or repr(text) in ("nan", "np.float64(nan)", "<NA>"):  # pandas' missing values
        return ""
    raise UserError(f"The {what} at position {position:,} is {type(text).__name__}, not str.")
