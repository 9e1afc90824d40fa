"""Turn a checkpoint into a `Bundle` in memory. This alone in `serving` imports Lightning.

A plug-in is a user's own method. If it is more than an encoder, linear heads and a pooling, a
bundle's files cannot hold it, and a `MethodRunner` scores for it.
"""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.errors import UserError
from marginal_abuse.migrations import Stored
from marginal_abuse.models import Batch, Classifier
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.runs import BEST, RunFolder
from marginal_abuse.serving.bundle import CONFIG, ENCODER, Bundle, Files, Floats, Head
from marginal_abuse.serving.runs import scored_pooling
from marginal_abuse.tasks.pooling import Pooling

LOGIT_TOLERANCE = 1e-3  # far above rounding, far below any real difference


class MethodRunner(torch.nn.Module):
    """A checkpoint's model, run by its own code. It scores for a plug-in that no bundle holds."""

    def __init__(self, path: Path, checkpoint: Stored | None = None) -> None:
        """Build the model at `path`, as it ships. A pickle brings the file's content along."""
        super().__init__()
        self.path = path
        checkpoint = checkpoint or read_as_shipped(path)
        with torch.random.fork_rng([]):  # initial weights must not move the caller's generator
            self.model = Classifier.from_checkpoint(checkpoint).eval()
        self._checkpoint: Stored = checkpoint | {"state_dict": self.model.state_dict()}  # no copy

    def __reduce__(self) -> tuple[Any, ...]:
        # It is built again, because transformers adds hooks that cannot be pickled. The record of
        # the data stays behind: its hashes would let anyone confirm that a text was in it.
        checkpoint = self._checkpoint | {KEY: self._checkpoint[KEY] | {"data": {}}}
        return MethodRunner, (self.path, checkpoint)

    @torch.inference_mode()
    def logits(self, inputs: Sequence[NDArray[np.int64]]) -> list[NDArray[np.float32]]:
        """Return an array [rows, the logits of all its heads] for each question.

        `inputs` are token ids, the attention mask and perhaps token types, each [rows, tokens].
        """
        logits = self.model(*(torch.from_numpy(array).to(self.model.device) for array in inputs))
        return [part.numpy() for part in self.model.split_logits(logits.float().cpu())]

    def features(self, inputs: Sequence[NDArray[np.int64]]) -> Floats:
        """Return probabilities [rows, classes], with every question's classes side by side.

        This takes the place of a bundle's encoder and heads. `inputs` are as in `logits`.
        """
        batch = Batch.unlabelled(*map(torch.from_numpy, inputs[:2]))
        probabilities = [
            member.task.expand(member.describe(logits, batch)["score"].astype(np.float64))
            for member, logits in zip(self.model.members, self.logits(inputs), strict=True)
        ]
        return np.hstack(probabilities)

    def as_bundle(self) -> Bundle:
        """Return the model as `export` would write it, but with no calibrators or thresholds."""
        model = self.model
        plugin = self if self.why_not_plain() else None
        heads = {}
        for member in model.members:
            weight, bias = member.linear_head()
            # The weights are differences from the bias, so that is checked too.
            if not np.isfinite(weight).all():
                raise UserError("The checkpoint's head has non-finite weights. Train it again.")
            pooling = Pooling(task=member.task) if plugin else member.pool()
            heads[member.question] = Head(weight, bias, pooling)
        files = {}
        if not plugin:
            # Copies, because safetensors refuses tied weights.
            tensors = {
                k: v.contiguous().clone() for k, v in model.encoder.model.state_dict().items()
            }
            files[CONFIG] = f"{model.encoder.config_json}\n".encode()
            files[ENCODER] = safetensors.torch.save(tensors, {"format": "pt"})
        return Bundle(
            self.path,
            model.tokenizer,
            model.max_length,
            model.readout,
            model.spec.context,
            Files(self.path, files),
            {"weights": weights_hash(model), "subject": model.spec.data_record.get("subject")},
            heads,
            data_record=model.spec.data_record,
            plugin=plugin,
        )

    @torch.no_grad()
    def why_not_plain(self) -> str | None:
        """Return None if the method is an encoder, linear heads and a `Pooling`, or else why not.

        The reason is a clause for a message. A plug-in may override any step, so each is tried on
        made-up inputs.
        """
        model = self.model
        n_rows = 64
        features = 3 * np.random.default_rng(0).normal(size=(n_rows, model.width))
        contexts = ["some context"] if model.spec.context else None
        tokens = model.tokenizer.encode(["a short text"], model.max_length, contexts)
        inputs = tokens.inputs(np.arange(1), model.tokenizer.pad_id)
        batch = Batch.unlabelled(
            *(torch.from_numpy(array).repeat(n_rows, 1) for array in inputs[:2])
        )
        encoded = model.encoder.features(inputs)
        for member, text_logits in zip(model.members, self.logits(inputs), strict=True):
            head = Head(*member.linear_head(), member.pool())
            logits = deepcopy(member.whole_head()).double()(torch.from_numpy(features)).numpy()
            if not np.allclose(logits, head.logits(features), atol=1e-8, rtol=1e-8):
                return "its head is not linear in the encoder's features"
            logits = logits.astype(np.float32)
            if not isinstance(head.pooling, Pooling) or not np.allclose(
                member.describe(logits, batch)["score"],
                Pooling.from_state(head.pooling.state())(logits),
                atol=1e-6,
            ):
                return "its score is not a plain `Pooling` of its heads' logits"
            if not np.allclose(text_logits, head.logits(encoded), LOGIT_TOLERANCE, LOGIT_TOLERANCE):
                return "its logits are not its head's, on its encoder's output"
        return None


def read_as_shipped(checkpoint: Path) -> Stored:
    """Return what `read_checkpoint` does. A run's best model gets the pooling that it ships."""
    stored = read_checkpoint(checkpoint)
    settings = stored["hyper_parameters"]
    if checkpoint.name == BEST and "pooling" in settings:
        settings["pooling"] = scored_pooling(RunFolder(checkpoint.parent)) or settings["pooling"]
    return stored
