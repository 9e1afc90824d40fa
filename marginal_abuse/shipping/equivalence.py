"""Reduce a method to what a bundle holds, and show that nothing was lost."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from marginal_abuse.encoding.tokenizer import Tokens
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.models import Batch, Classifier
from marginal_abuse.plugins import class_path
from marginal_abuse.serving.backends import load_backend
from marginal_abuse.serving.bundle import Bundle
from marginal_abuse.serving.heads import Floats
from marginal_abuse.serving.inputs import as_contexts, as_texts
from marginal_abuse.shipping.predictions import model_inputs
from marginal_abuse.tasks import dotted

_N_TEXTS, _BATCH_SIZE = 64, 8
_LOGIT_TOLERANCE = 1e-3  # far above rounding, far below any real difference
_HALF_PRECISION = 0.02  # the mean change in scores that a validation in bf16 explains


@torch.no_grad()
def linear_head(model: Classifier, width: int) -> tuple[Floats, Floats]:
    """A question's head as a matrix [logits, width] and a bias, if it is no more than that."""
    weight, bias = model.linear_head(width)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise UserError("The checkpoint's head has non-finite weights. Train it again.")
    features = 3 * np.random.default_rng(0).normal(size=(64, width))
    logits = deepcopy(model.whole_head()).double().eval()(torch.from_numpy(features)).numpy()
    if not np.allclose(logits, features @ weight.T + bias, atol=1e-8, rtol=1e-8):
        raise _refusal(model, "its head is not linear in the encoder's features")
    return weight, bias


@dataclass(frozen=True, eq=False)
class Reference:
    """What the checkpoint makes, in float32, of some validation texts of all lengths.

    `logits` and `scores` hold an array for each question.
    """

    model: Classifier
    texts: list[str]
    contexts: list[str] | None
    logits: list[NDArray[np.float32]]
    scores: list[Floats]

    @classmethod
    def of(cls, model: Classifier, validation: Predictions) -> "Reference":
        """Refuse predictions that this model, with its stored settings, does not give."""
        order = model_inputs(validation)[0].fill_null("").str.len_chars().arg_sort().to_numpy()
        table = validation.table[
            order[np.unique(np.linspace(0, len(order) - 1, _N_TEXTS).astype(int))]
        ]
        column, cells = model_inputs(replace(validation, table=table))
        texts, contexts = as_texts(column), as_contexts(cells, model.spec.context, len(table))
        tokens = model.tokenizer.encode(texts, model.max_length, contexts)
        batches = [_answer(model, inputs) for inputs in _batches(tokens, model.tokenizer.pad_id)]
        each = list(zip(*batches, strict=True))
        logits, scores = (
            [np.concatenate([b[part] for b in own]) for own in each] for part in (0, 1)
        )
        gaps = [
            np.abs(values - table[dotted(member.question, name)].to_numpy()).mean()
            for member, own in zip(model.members, scores, strict=True)
            for name, values in member.task.columns(member.task.expand(own)).items()
            if name != "predicted"
        ]
        cut_alike = tokens.truncated.tolist() == table["truncated"].to_list()
        if not (np.max(gaps) <= _HALF_PRECISION and cut_alike):
            raise UserError(
                "The checkpoint does not give the stored validation scores, so their threshold "
                "would not hold. Run `validate` and `test` again, with no --model setting other "
                "than pooling, and with --trainer.precision 32-true."
            )
        return cls(model, texts, contexts, logits, scores)

    def check(self, bundle: Bundle, backend: str) -> dict[str, Any]:
        """Refuse a bundle that answers any question otherwise. Return the measured difference."""
        encoder = load_backend(bundle, backend, "cpu")
        tokens = bundle.tokenizer.encode(self.texts, bundle.max_length, self.contexts)
        features = np.concatenate([*map(encoder, _batches(tokens, bundle.tokenizer.pad_id))])
        differences = []
        for head, own, scores in zip(bundle.heads.values(), self.logits, self.scores, strict=True):
            # On the same logits, because a pooling of votes jumps when rounding moves one across 0.
            if not np.allclose(head.pooling(own), scores, atol=1e-6, rtol=0):
                raise _refusal(
                    self.model, "its score is not a plain `Pooling` of its heads' logits"
                )
            logits = head.logits(features)
            if not np.allclose(logits, own, atol=_LOGIT_TOLERANCE, rtol=_LOGIT_TOLERANCE):
                if backend == "torch":
                    reason = "its logits are not its head's, on its encoder's output"
                    raise _refusal(self.model, reason)
                raise UserError("This encoder gives other scores in ONNX. Export with --no_onnx.")
            differences.append(float(np.abs(head.pooling(logits) - scores).max()))
        return {"n_texts": len(self.texts), "largest_difference": max(differences)}


def _batches(tokens: Tokens, pad_id: int) -> list[list[NDArray[np.int64]]]:
    rows = np.arange(len(tokens.lengths))
    return [tokens.inputs(rows[at : at + _BATCH_SIZE], pad_id) for at in rows[::_BATCH_SIZE]]


@torch.no_grad()
def _answer(model: Classifier, inputs: list[NDArray[np.int64]]) -> list[tuple[Any, Floats]]:
    """Each question's logits and scores for one batch."""
    tensors = [torch.from_numpy(array) for array in inputs]
    batch = _unlabelled(*tensors[:2])
    logits = [own.float().numpy() for own in model.split_logits(model(*tensors))]
    return [
        (own, member.describe(own, batch)["score"].astype(np.float64))
        for member, own in zip(model.members, logits, strict=True)
    ]


def _unlabelled(ids: torch.Tensor, mask: torch.Tensor) -> Batch:
    zeros, none = torch.zeros(len(ids)), torch.zeros(0, dtype=torch.long)
    rows = torch.arange(len(ids))
    return Batch(ids, mask, rows, zeros, zeros, zeros, zeros, none, none, none.float(), 0.0)


def _refusal(model: Classifier, reason: str) -> UserError:
    return UserError(
        f"Cannot export {class_path(type(model))}: {reason}. A bundle holds an encoder, linear "
        "heads and a pooling, and no code. `predict` scores texts with the checkpoint itself."
    )
