"""Write a run's model as the files of a bundle, and check them against the checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import load_backend
from marginal_abuse.serving.bundle import GRAPHS, Bundle
from marginal_abuse.serving.checkpoints import (
    LOGIT_TOLERANCE,
    as_bundle,
    load_method,
    why_not_plain,
)
from marginal_abuse.serving.runs import checked_sample

logger = logging.getLogger(__name__)

_BATCH_SIZE = 8


class Reference:
    """A run's best model, and its answers in float32 for some validation texts of all lengths.

    A method that no bundle can hold is refused, and so are predictions that it does not give.

    Args:
        run: The run whose best checkpoint is loaded.
        validation: Its validation predictions, from which the texts are taken.

    Attributes:
        model: The checkpoint's model.
        bundle: The same model, as a bundle: in memory, until it is written.
        inputs: Each text, with what the model reads before it. Both are normalised.
        tokens: Their first windows.
        logits: The checkpoint's logits for them, for each question.
        checks: For each backend that was written, the `n_texts` that were compared, and the
            `largest_difference` between its scores and the checkpoint's.
    """

    def __init__(self, run: RunFolder, validation: Predictions) -> None:
        runner = load_method(run.best)
        self.model = model = runner.model
        if reason := why_not_plain(runner):
            raise self._refusal(reason)
        self.bundle = as_bundle(runner)
        self.checks = dict[str, Any]()
        sample = checked_sample(validation, self.bundle, Scorer(self.bundle, device="auto").predict)
        inputs = text_inputs(sample, self.bundle.context)
        self.inputs = [tuple(map(model.tokenizer.normalised, parts)) for parts in inputs]
        texts, *contexts = zip(*inputs, strict=True)
        whole = replace(model.tokenizer, sentences=False)
        self.tokens = whole.encode(texts, model.max_length, contexts[0] if contexts else None)
        parts = np.array_split(range(len(texts)), len(texts) // _BATCH_SIZE or 1)
        self._batches = [self.tokens.inputs(rows, model.tokenizer.pad_id) for rows in parts]
        self.logits = [*map(np.vstack, zip(*map(runner.logits, self._batches), strict=True))]

    def write(self, bundle: Bundle, folder: Path) -> Bundle:
        """Write a calibrated bundle into `folder`, and check its torch backend.

        Return the bundle as it reads from that folder.
        """
        for name in bundle.files.entries:
            (folder / name).write_bytes(bundle.files.content(name))
        self.bundle = self._checked(replace(bundle, path=folder), "torch")  # which frees the files
        return self.bundle

    def add_onnx(self, bundle: Bundle, int8: bool) -> Bundle:
        """Add the ONNX backend to a bundle that was written, and with `int8` an 8-bit copy.

        Return the bundle as it then reads from its folder. The 8-bit copy is not checked here.
        """
        from marginal_abuse.serving.graphs import write_graph, write_int8_graph

        logger.info("Converting to ONNX.")
        graph = bundle.path / GRAPHS["onnx"]
        write_graph(self.model.encoder, graph, bundle.max_length, bool(bundle.context))
        if int8:
            write_int8_graph(graph, bundle.path / GRAPHS["int8"])
        return self._checked(bundle, "onnx")

    def _checked(self, bundle: Bundle, backend: str) -> Bundle:
        """Write the bundle's manifest, and return the bundle as it reads from its files.

        If `backend` (`torch` or `onnx`) gives other logits than the checkpoint, raise `UserError`.
        Otherwise record in `checks` how close it comes.
        """
        bundle.write()
        bundle = Bundle.read(bundle.path)
        differences = []
        features = np.vstack([*map(load_backend(bundle, backend, "cpu"), self._batches)])
        for head, expected in zip(bundle.heads.values(), self.logits, strict=True):
            logits = head.logits(features)
            if not np.allclose(logits, expected, LOGIT_TOLERANCE, LOGIT_TOLERANCE):
                if backend == "torch":
                    raise self._refusal("its encoder gives other features once it is stored")
                raise UserError("This encoder gives other scores in ONNX. Export with --no_onnx.")
            differences.append(np.abs(head.pooling(logits) - head.pooling(expected)).max().item())
        self.checks[backend] = {"n_texts": len(features), "largest_difference": max(differences)}
        return bundle

    def _refusal(self, reason: str) -> UserError:
        """Return the error for a method that no bundle can hold."""
        return UserError(
            f"Cannot export {type(self.model).__name__}: {reason}. A bundle holds an encoder, "
            "linear heads and a pooling, and no code. `score` and `serve` take the run itself."
        )
