"""Write a run's model as the files of a bundle, and check them against the checkpoint."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch

from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.models import Classifier
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import CONFIG, ENCODER, GRAPHS, Bundle
from marginal_abuse.serving.heads import Head
from marginal_abuse.shipping.equivalence import Reference, linear_head

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Draft:
    """A run's best model on its way to a bundle, which has no calibrators or thresholds yet.

    Attributes:
        reference: The model, with its answers for some texts.
        checks: How closely each backend that was written gives those answers.
    """

    reference: Reference
    checks: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunFolder, predictions: Predictions) -> "Draft":
        """The model that made these predictions, with their pooling."""
        pooling = predictions.metadata.get("pooling")
        model = Classifier.load_from_checkpoint(
            run.best, **({"pooling": pooling} if pooling else {})
        )
        if weights_hash(model) != predictions.metadata.get("weights"):
            raise UserError(
                f"The predictions in {run} come from other weights than the checkpoint's. Run "
                f"`validate` and `test` again, with --ckpt_path {run.best}."
            )
        return cls(Reference.of(model.eval(), predictions))

    @property
    def model(self) -> Classifier:
        return self.reference.model

    def write(self, folder: Path, onnx: bool = False, int8: bool = False) -> Bundle:
        model, encoder = self.model, self.model.encoder
        heads = {member.question: _head(member, encoder.width) for member in model.members}
        (folder / CONFIG).write_text(encoder.config_json + "\n", encoding="utf-8")
        # Copies, because safetensors refuses tied weights.
        tensors = {k: v.contiguous().clone() for k, v in encoder.model.state_dict().items()}
        (folder / ENCODER).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        if onnx:
            from marginal_abuse.serving.graphs import write_graph, write_int8_graph

            logger.info("Converting to ONNX.")
            write_graph(
                encoder, folder / GRAPHS["onnx"], model.max_length, bool(model.spec.context)
            )
            if int8:
                write_int8_graph(folder / GRAPHS["onnx"], folder / GRAPHS["int8"])
        context = model.spec.context
        Bundle(
            folder, model.tokenizer, model.max_length, encoder.readout, context, heads, {}
        ).write()
        bundle = Bundle.read(folder)  # so that the checks run on the files that will ship
        for backend in ("torch", "onnx") if onnx else ("torch",):
            self.checks[backend] = self.reference.check(bundle, backend)
        return bundle


def _head(member: Classifier, width: int) -> Head:
    views = [view.name for view in member.task.views]
    uncalibrated = dict.fromkeys(views, Calibrator())
    return Head(*linear_head(member, width), member.pool(), uncalibrated, dict.fromkeys(views))
