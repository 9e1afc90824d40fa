"""Write a run's model as the files of a bundle, and check them against the checkpoint."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.models import Classifier
from marginal_abuse.plugins import class_path
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import load_backend
from marginal_abuse.serving.bundle import CONFIG, ENCODER, GRAPHS, Bundle
from marginal_abuse.serving.checkpoints import (
    LOGIT_TOLERANCE,
    as_bundle,
    load_method,
    why_not_plain,
)
from marginal_abuse.serving.runs import checked_sample
from marginal_abuse.serving.scorer import Scorer, as_contexts, as_texts
from marginal_abuse.stats.calibration import Calibrator

logger = logging.getLogger(__name__)

_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class Reference:
    """A run's best model, and its answers in float32 for some validation texts of all lengths.

    Attributes:
        model: The checkpoint's model.
        scorer: The same model, as a bundle in memory.
        texts: The texts.
        contexts: What the model reads before each, if anything.
        batches: Their tokens, padded.
        logits: The checkpoint's logits for them, for each question.
        checks: How closely each backend that was written gives those answers.
    """

    model: Classifier
    scorer: Scorer
    texts: list[str]
    contexts: list[str] | None
    batches: list[list[NDArray[np.int64]]]
    logits: list[NDArray[np.float32]]
    checks: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunFolder, validation: Predictions) -> "Reference":
        """Return the reference of a run.

        A method that no bundle can hold is refused, and so are predictions that it does not give.
        """
        runner = load_method(run.best)
        model = runner.model
        if reason := why_not_plain(runner):
            raise _refusal(model, reason)
        scorer = Scorer(as_bundle(runner), device="auto")
        sample = checked_sample(validation, scorer.bundle, scorer.predict)
        texts = as_texts(sample["text"])
        contexts = as_contexts(sample if scorer.context else None, scorer.context, len(texts))
        tokens = model.tokenizer.encode(texts, model.max_length, contexts)
        parts = np.split(np.arange(len(texts)), range(_BATCH_SIZE, len(texts), _BATCH_SIZE))
        batches = [tokens.inputs(rows, model.tokenizer.pad_id) for rows in parts]
        logits = [np.concatenate(each) for each in zip(*map(runner.logits, batches), strict=True)]
        return cls(model, scorer, texts, contexts, batches, logits)

    def write(self, folder: Path, onnx: bool = False, int8: bool = False) -> Bundle:
        """Write and check the files. Return the bundle, which still has to be calibrated."""
        bundle = self.scorer.bundle
        for name in (CONFIG, ENCODER):
            (folder / name).write_bytes(bundle.files.content(name))
        if onnx:
            from marginal_abuse.serving.graphs import write_graph, write_int8_graph

            logger.info("Converting to ONNX.")
            graph = folder / GRAPHS["onnx"]
            write_graph(self.model.encoder, graph, bundle.max_length, bool(bundle.context))
            if int8:
                write_int8_graph(graph, folder / GRAPHS["int8"])
        names = self.scorer.decisions
        calibrators, thresholds = dict.fromkeys(names, Calibrator()), dict.fromkeys(names)
        replace(bundle, path=folder, calibrators=calibrators, thresholds=thresholds).write()
        written = Bundle.read(folder)  # so that the checks run on the files that will ship
        for backend in ("torch", "onnx") if onnx else ("torch",):
            self.checks[backend] = self._check(written, backend)
        return written

    def _check(self, bundle: Bundle, backend: str) -> dict[str, Any]:
        """Return how far a backend's scores are from the checkpoint's. Refuse other logits."""
        features = np.concatenate([*map(load_backend(bundle, backend, "cpu"), self.batches)])
        differences = []
        for head, expected in zip(bundle.heads.values(), self.logits, strict=True):
            logits = head.logits(features)
            if not np.allclose(logits, expected, LOGIT_TOLERANCE, LOGIT_TOLERANCE):
                if backend == "torch":
                    raise _refusal(self.model, "its encoder gives other features once it is stored")
                raise UserError("This encoder gives other scores in ONNX. Export with --no_onnx.")
            differences.append(float(np.abs(head.pooling(logits) - head.pooling(expected)).max()))
        return {"n_texts": len(self.texts), "largest_difference": max(differences)}


def _refusal(model: Classifier, reason: str) -> UserError:
    return UserError(
        f"Cannot export {class_path(type(model))}: {reason}. A bundle holds an encoder, linear "
        "heads and a pooling, and no code. `score` and `serve` take the run itself."
    )
