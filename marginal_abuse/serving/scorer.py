"""`Scorer`: the one way from texts to probabilities, flags and actions, for a run or a bundle.

The encoder reads a limited number of tokens at once, so a longer text is read in overlapping parts,
its windows. Most models also read each sentence alone. A raw score is the model's own, and a
probability is that score calibrated. A context is the columns, such as a parent comment, that some
models read before each text.
"""

import hashlib
import json
import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.columns import named_context, without
from marginal_abuse.data.history import History
from marginal_abuse.data.source import Source
from marginal_abuse.encoding.features import Batching, choose_device
from marginal_abuse.encoding.tokenizer import Tokens, read_windows
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import StrPath
from marginal_abuse.runs import RunFolder, checkpoint_of
from marginal_abuse.serving.backends import (
    BackendName,
    choose_backend,
    load_backend,
    self_contained,
)
from marginal_abuse.serving.bundle import Bundle, Floats
from marginal_abuse.serving.explanations import Row, explained
from marginal_abuse.tasks import decisions_of, dotted
from marginal_abuse.tasks.actions import Action, first_action, never_applying
from marginal_abuse.tasks.windows import PART, WindowScores

logger = logging.getLogger(__name__)

_WINDOWS_SORTED = 4096  # windows are sorted by length this many at a time
_MISSING = ("None", "nan", "np.float64(nan)", "<NA>")  # as printed, so that pandas need not load
Texts = Iterable[str | None]
Thresholds = float | Mapping[str, float] | None
_Reading = tuple[dict[str, WindowScores], dict[str, Any]]


class Scorer:
    """A run or a bundle, ready to score: `Scorer.load("bundle").flags(["a text", "another"])`.

    It can be pickled. The pickle holds the model and the thresholds, and needs no files.

    Attributes:
        bundle: The model.
        backend: The runtime in use: `torch`, `onnx` or `int8`.
        device: Where the encoder runs.
        batch_size: The most windows in one pass of the encoder.
        long_texts: `windows` or `truncate`.
        tasks: Each question's kind and classes, by its name. A lone question has the empty name.
        decisions: The name of each yes/no decision, such as `threat` or `severity.at_least_high`.
            Its columns start with that name. A lone yes/no question's is empty.
        context: The columns that the model reads before each text, if any.
        subject: What a lone question is about, such as `spam`. None if its labels had only general
            names, such as `label` or `toxic`, or if the model does not record it.
    """

    def __init__(
        self,
        bundle: Bundle,
        backend: str = "auto",
        device: str = "cpu",
        batch_size: int | None = None,
        long_texts: str = "windows",
        float32: bool = False,
    ) -> None:
        """Start a bundle's backend. The other arguments are those of `load`."""
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}.")
        if long_texts not in ("windows", "truncate"):
            raise UserError(f"long_texts must be 'windows' or 'truncate', not {long_texts!r}.")
        self.backend = choose_backend(bundle, backend, device)
        self.device = choose_device(device) if self.backend == "torch" else "cpu"
        self.bundle = bundle.int8 if bundle.int8 and self.backend == "int8" else bundle
        self.long_texts = long_texts
        self.tasks = {name: head.task for name, head in bundle.heads.items()}
        self.decisions = list(decisions_of(self.tasks))
        self.context = list(bundle.context)
        self.subject: str | None = bundle.record.get("subject")
        self._encode = load_backend(bundle, self.backend, self.device)
        width = next(iter(bundle.heads.values())).weight.shape[1]
        self._batching = Batching.on(self.device, batch_size, width, float32)
        self.batch_size = self._batching.rows

    @classmethod
    def load(
        cls,
        bundle: StrPath,
        *,
        backend: BackendName = "auto",
        device: str = "cpu",
        batch_size: int | None = None,
        long_texts: Literal["windows", "truncate"] = "windows",
        threshold: Thresholds = None,
        float32: bool = False,
    ) -> "Scorer":
        """Return the scorer of a bundle, or of a run. Nothing is downloaded or written.

        Args:
            bundle: The folder that `build`, `export` or `fit` wrote, or a checkpoint.
            backend: `auto` takes the first of int8, onnx and torch that the bundle has and that is
                installed. onnx and torch give the checkpoint's scores. int8 is the fastest, and has
                thresholds of its own. onnx and int8 need the `onnx` extra, and run on the CPU.
            device: Where the torch backend runs, such as `cuda`. `auto` is a GPU if there is one.
            batch_size: The most texts, or windows of texts, in one pass of the encoder. By default
                32 on a CPU, and on a GPU as many as make 16,384 tokens.
            long_texts: A text past the length limit gets the highest score of its overlapping
                `windows`. With `truncate`, it gets that of its start, and is marked as truncated.
                The thresholds' promises hold only for `windows`.
            threshold: The least probability to flag, from 0 to 1, in place of the model's. With
                several thresholds, one number replaces them all, and '{threat: 0.8}' those that it
                names. A decision's first action moves with it.
            float32: On a GPU, compute in float32, as when the thresholds were set. By default one
                that has bf16 uses that, so a text that is very near a threshold may change sides.
        """
        path = Path(bundle)
        if (built := RunFolder(path)).is_build:
            if not built.build.is_file():
                raise UserError(f"The build in {path} has not finished. Run it again to go on.")
            path = built.bundle
        checkpoint = checkpoint_of(path)
        is_run = path.is_dir() and checkpoint.is_file()
        if is_run or path.suffix == ".ckpt" or zipfile.is_zipfile(path):
            from marginal_abuse.serving.checkpoints import MethodRunner

            model = MethodRunner(checkpoint).as_bundle()
        else:
            model = Bundle.read(path)
        scorer = cls(model, backend, device, batch_size, long_texts, float32)
        if threshold is not None:
            scorer.threshold = threshold
        return scorer

    def __repr__(self) -> str:
        return f"<Scorer of {self.bundle.path}: {self.backend} backend>"

    def __reduce__(self) -> tuple[Any, ...]:
        bundle = self.bundle
        with suppress(UserError):  # a run that cannot be calibrated still gives raw scores
            bundle = replace(self.calibrated(), thresholds=self.thresholds)
        settings = self.backend, self.device, self.batch_size, self.long_texts
        return Scorer, (self_contained(bundle, self.backend), *settings, not self._batching.bf16)

    @cached_property
    def history(self) -> History | None:
        """The items that the model has seen. A run knows them, and a new bundle does not."""
        return self.bundle.history()

    @property
    def fingerprint(self) -> str:
        """All that decides the raw scores, as a key for caches."""
        bundle = self.bundle
        key = [
            bundle.record.get("weights"),
            bundle.plugin and bundle.plugin.model.hparams,
            [head.pooling.state() for head in bundle.heads.values()],
            bundle.tokenizer.fingerprint,
            bundle.max_length,
            self.backend,
            self.long_texts,
        ]
        return repr(key)

    @property
    def model_id(self) -> str:
        """A short hash of the weights, calibrators, thresholds and actions that are in use."""
        bundle = self.calibrated()
        key = [
            bundle.record.get("weights"),
            self.backend == "int8",
            [head.pooling.state() for head in bundle.heads.values()],
            bundle.calibrators,
            self.thresholds,
            [
                (each["name"], each["decision"], each["threshold"])
                for each in self.action_thresholds
            ],
        ]
        return hashlib.sha256(json.dumps(key, default=vars).encode()).hexdigest()[:12]

    @property
    def unfit(self) -> list[str]:
        """The decisions that were found unfit to ship, unless their threshold was set by hand."""
        return self.calibrated().unfit

    def mute_unfit(self) -> None:
        """Make the thresholds of `unfit` decisions and of unfit actions infinite.

        They then flag nothing. A later action on the same decision still applies.
        """
        self.thresholds.update(dict.fromkeys(self.unfit, np.inf))
        actions = [
            action | {"threshold": np.inf} if action["verdict"]["status"] == "unfit" else action
            for action in self.bundle.actions
        ]
        self.bundle = replace(self.bundle, actions=actions)

    @cached_property
    def thresholds(self) -> dict[str, float | None]:
        """The least probability that is flagged, or None, for each of `decisions`."""
        return dict(self.calibrated().thresholds)

    @property
    def threshold(self) -> float | None:
        """That of a lone yes/no question. Setting it sets all `thresholds`, or those it names."""
        if self.decisions != [""]:
            raise UserError(f"This model has `thresholds` for {listed(self.decisions)}.")
        return self.thresholds[""]

    @threshold.setter
    def threshold(self, given: Thresholds) -> None:
        # A decision that the actions leave out stays unflagged, since its texts would be allowed.
        covered = [action["decision"] for action in self.action_thresholds] or self.decisions
        names = [n for n, value in self.thresholds.items() if n in covered or value is not None]
        named = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
        for name, value in named.items():
            if name not in names:
                advice = "Give one number" if "" in names else f"It has {listed(names, 30)}"
                raise UserError(f"The model has no threshold named {name!r}. {advice}.")
            if value is not None and not 0 <= value <= 1:
                raise UserError(f"The threshold is a probability, from 0 to 1, not {value:g}.")
        self.thresholds.update(named)
        self.bundle = replace(self.bundle, unfit=without(self.unfit, named))

    @property
    def action_thresholds(self) -> list[Action]:
        """The actions in order, each a dict with its `name`, `decision` and `threshold`.

        The first on each decision has that decision's threshold, also if it was set by hand.
        """
        unused = dict(self.thresholds)
        return [
            action | {"threshold": unused.pop(action["decision"], action["threshold"])}
            for action in self.calibrated().actions
        ]

    def probabilities(self, texts: Texts, contexts: Any = None) -> Floats:
        """Return, for each text, the calibrated chance that the raters' majority would say yes.

        Thresholds are on this scale. A lone yes/no question gives [texts]. A model that makes
        several decisions (it has classes, grades or several questions) gives [texts, decisions], in
        the order of `thresholds`. The arguments are those of `table`.
        """
        return self._by_decision("probability", texts, contexts)

    def flags(self, texts: Texts, contexts: Any = None) -> NDArray[np.bool_]:
        """Return whether each of `probabilities` reaches its threshold, in the same shape."""
        if lack := self.missing_thresholds():
            raise UserError(
                f"{lack}. Set one, as in `scorer.threshold = 0.5` or, for one decision of several, "
                "`scorer.threshold = {'NAME': 0.5}`. Or use `probabilities` or `actions`, as "
                "you must if a file of actions left a decision out."
            )
        return self._by_decision("flagged", texts, contexts)

    def actions(self, texts: Texts, contexts: Any = None) -> list[str]:
        """Return, for each text, the name of the first action that applies to it, or `allow`.

        The arguments are those of `table`.
        """
        if not self.action_thresholds:
            raise UserError("The model has no actions. Give `evaluate` a target or --actions.")
        self.warn_of_actions()
        return self.table(texts, contexts)["action"].to_list()

    def explain(
        self, texts: Texts, contexts: Any = None, decision: str | None = None
    ) -> pl.DataFrame:
        """Return `table`, with the words whose removal lowers each flagged text's probability most.

        `reason` has up to three words, and `reason_spans` the `start` and `end` of each of their
        occurrences, as in `text[start:end]`. With several decisions, `reason_decision` is the one
        explained: that of the action, or else the first flag. They are null for a text with no
        flag and no action, unless the model has no threshold.

        Args:
            texts: As in `table`.
            contexts: As in `table`. No word of a context is named.
            decision: Explain this one of `decisions` for every text, flagged or not.
        """
        return explained(self, as_rows(texts, contexts, self.context), decision)

    def warn_of_actions(self) -> None:
        """Log which actions never apply, for lack of a threshold."""
        for warning in never_applying(self.action_thresholds):
            logger.warning(warning)

    def missing_thresholds(self) -> str | None:
        """Return a sentence that names the decisions with no threshold, or None if all have one."""
        if not (lacking := [name for name, value in self.thresholds.items() if value is None]):
            return None
        which = f" for {listed(lacking)}" if any(lacking) else ""
        return f"The model has no threshold{which} (`evaluate` and a bundle's README.md say why)"

    def table(self, texts: Texts, contexts: Any = None) -> pl.DataFrame:
        """Return one row a text: `score`, `flagged`, `truncated`, `probability` and `n_windows`.

        `score` is the model's own and `probability` is that score calibrated. `flagged` is
        `probability >= threshold`, and is null if there is no threshold. Classes and grades add
        `predicted` and `p_<class>`, and have a `flagged` and a `probability` for each class, as in
        `is_spam.flagged` or `at_least_high.flagged`, but for a harmless one. Classes of which none
        was named `harmless` have no `score`. A named question's columns start with `<name>.`. With
        context there is `context_truncated`. A model with actions ends with `action`, as in
        `actions`.

        Args:
            texts: A missing text counts as an empty one.
            contexts: A frame or a dict that has the columns in `context`, with a row for each
                text. If there is one such column, its values alone will do.
        """
        return self.table_of(as_rows(texts, contexts, self.context))

    def table_of(self, rows: Sequence[Row]) -> pl.DataFrame:
        """Return the `table` of rows such as `as_rows` gives."""
        calibrators = self.calibrated().calibrators
        scores, marks = self._read(rows)
        columns: dict[str, Any] = {}
        probabilities = {}
        for question, windows in scores.items():
            columns |= _prefixed(question, windows.task.columns(windows.distribution))
            highest = windows.decision_scores()
            for decision in windows.task.decisions:
                name = dotted(question, decision.name)
                values = calibrators[name](highest[dotted(decision.name, "score")])
                threshold = self.thresholds[name]
                flagged = [None] * len(values) if threshold is None else values >= threshold
                columns[dotted(name, "flagged")] = pl.Series(flagged, dtype=pl.Boolean)
                probabilities[name] = values
        n_windows = marks.pop("n_windows")
        columns |= marks
        columns |= {dotted(name, "probability"): values for name, values in probabilities.items()}
        columns["n_windows"] = n_windows
        if actions := self.action_thresholds:
            columns["action"] = first_action(actions, probabilities)
        return pl.DataFrame(columns)

    def predict(self, items: pl.DataFrame, truncate: bool | None = None) -> pl.DataFrame:
        """Return a row of raw scores for each item, in the columns that `Predictions` holds.

        They are `score`, `truncated` and `n_windows`. Classes and grades add `predicted`,
        `p_<class>` and `<decision>.score`, which is that decision's highest in any window. A named
        question's columns start with `<name>.`. A run needs no evaluation for this. Models are
        judged and checked by these scores, so they are computed in float32 on any device.

        Args:
            items: A frame with `text` and the columns in `context`.
            truncate: Whether to read only the start of a long text. By default, as was loaded.
        """
        scores, marks = self._read_items(items, truncate)
        columns: dict[str, Any] = {}
        for question, windows in scores.items():
            columns |= _prefixed(
                question, windows.decision_scores() | windows.task.columns(windows.distribution)
            )
        return pl.DataFrame(columns | marks).drop("context_truncated", strict=False)

    def distributions(self, items: pl.DataFrame) -> dict[str, Floats]:
        """Return each question's uncalibrated probabilities [items, classes], by its name.

        `items` is as in `predict`. A long text gets those of its highest-scoring window.
        """
        scores, _ = self._read_items(items)
        return {question: windows.distribution for question, windows in scores.items()}

    def calibrated(self) -> Bundle:
        """Return the bundle with its calibrators and thresholds. A run's are found at first use."""
        if not self.bundle.calibrators:
            from marginal_abuse.serving import runs

            self.bundle = runs.calibrated(self.bundle, self.predict)
        return self.bundle

    def _by_decision(self, column: str, texts: Texts, contexts: Any) -> NDArray[Any]:
        """Return a column of `table` for each decision: [texts, decisions], or flat for one.

        `column` is `probability` or `flagged`.
        """
        table = self.table(texts, contexts)
        if cut := table["truncated"].sum():
            logger.warning(f"{cut:,} of {len(table):,} texts were truncated.")
        values = table[[dotted(name, column) for name in self.decisions]].to_numpy(writable=True)
        return values[:, 0] if self.decisions == [""] else values

    def _read_items(self, items: pl.DataFrame, truncate: bool | None = None) -> _Reading:
        """Return what `_read` does for a frame's `text` and context, in float32."""
        items = items.cast({name: pl.String for name in ("text", *self.context) if name in items})
        rows = as_rows(items["text"], items if self.context else None, self.context)
        return self._read(rows, truncate, float32=True)

    def _read(
        self, rows: Sequence[Row], truncate: bool | None = None, float32: bool = False
    ) -> _Reading:
        """Return each question's raw scores for the rows' windows, and the rows' marks.

        All scoring comes here. `truncate` is as in `predict`. With `float32`, no GPU uses bf16.

        The marks are columns: `truncated` says that part of a text went unread, `context_truncated`
        that one of its windows lacked part of the context, if the model reads any, and `n_windows`
        how many windows it was read in, without its sentences.
        """
        bundle = self.bundle
        batching = replace(self._batching, bf16=False) if float32 else self._batching
        texts = [row[0] for row in rows]
        # As `joined_context` does in training.
        joined = ["\n".join(filter(None, row[1:])) for row in rows] if self.context else None
        if truncate is None:
            truncate = self.long_texts == "truncate"
        windows = read_windows(bundle.tokenizer, texts, joined, bundle.max_length, truncate)
        n_classes = sum(len(task.classes) for task in self.tasks.values())
        parts: list[NDArray[np.floating]] = [np.empty((0, n_classes))]
        facts = []
        while chunk := list(islice(windows, _WINDOWS_SORTED)):
            tokens = Tokens.of(chunk, bool(joined))
            output = batching.run(self._encode, tokens, bundle.tokenizer.pad_id, bundle.max_length)
            if not bundle.plugin:  # whose own code has given the probabilities
                output = np.hstack([head.probabilities(output) for head in bundle.heads.values()])
            if not np.isfinite(output).all():  # NaN would go unflagged
                raise UserError(
                    f"The {self.backend} model in {bundle.path} gives non-finite scores."
                )
            parts.append(output)
            facts += [(w.owner, w.kind, w.truncated, w.context_truncated) for w in chunk]
        owners, kinds, cut, context_cut = np.array(facts, int).reshape(-1, 4).T
        marks = {"truncated": np.bincount(owners, cut) > 0}
        if self.context:
            marks["context_truncated"] = np.bincount(owners, context_cut) > 0
        scores = {}
        rest = np.vstack(parts)  # every question's classes, side by side
        for question, task in self.tasks.items():
            probabilities, rest = np.hsplit(rest, [len(task.classes)])
            scores[question] = WindowScores(task, probabilities, owners, kinds)
        return scores, marks | {"n_windows": np.bincount(owners[kinds != PART])}


def _prefixed(question: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Return a question's columns, with its name before each of theirs."""
    return {dotted(question, name): cells for name, cells in columns.items()}


def _strings(texts: Texts, what: str) -> list[str]:
    """Return the texts that a program gave as strings. A missing value becomes an empty one.

    `what` is the word for one of them in error messages.
    """
    if isinstance(texts, str | bytes):
        raise UserError(f"Give a list of {what}s, even of one: [{what}].")
    if hasattr(texts, "columns"):  # iterating a frame would score its column names
        raise UserError("Give one column of the table: scorer.table(frame['text']).")
    strings = []
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            if repr(text) not in _MISSING:
                kind = type(text).__name__
                raise UserError(f"The {what} at position {position:,} is {kind}, not str.")
            text = ""
        strings.append(text)
    return strings


def as_rows(texts: Texts, contexts: Any, columns: Sequence[str]) -> list[Row]:
    """Return each text with its cells in the context `columns` that a model reads, as strings.

    `texts` and `contexts` are a caller's, as in `Scorer.table`.
    """
    strings = _strings(texts, "text")
    if contexts is not None and not columns:
        raise UserError("This model was trained without context, so give it the texts alone.")
    if not (hasattr(contexts, "columns") or isinstance(contexts, Mapping)):
        contexts = {columns[0]: contexts} if contexts is not None and len(columns) == 1 else {}
    names = [name for name in getattr(contexts, "columns", contexts) if isinstance(name, str)]
    matches = {name: named_context(names, Source(context=[name]), strict=False) for name in columns}
    if missing := [name for name in columns if not matches[name]]:
        raise UserError(
            f"This model reads each text after its context, and the input lacks {listed(missing)}. "
            f"In `contexts`, give a value for each text under the names {listed(columns, 30)}."
        )
    cells = [strings]
    for name, (column,) in matches.items():
        values = _strings(contexts[column], "context")
        if len(values) != len(strings):
            raise UserError(
                f"There are {len(strings):,} texts, but the context {name!r} has {len(values):,} "
                "values."
            )
        cells.append(values)
    return list(zip(*cells, strict=True))
