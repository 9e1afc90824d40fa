"""What all methods share: the encoder, optimiser, schedule, evaluation and checkpoint."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from marginal_abuse import __version__
from marginal_abuse.encoding.encoder import Encoder, Readout
from marginal_abuse.errors import UserError, listed
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.checkpoint import (
    FORMAT_VERSION,
    KEY,
    plain_values,
    read_checkpoint,
    revive,
)
from marginal_abuse.models.network import Network
from marginal_abuse.models.optimising import Groups, adamw, rate_for_width
from marginal_abuse.models.outputs import Collector, Outputs, check_scores, ranking_metrics
from marginal_abuse.models.spec import Crowd, TrainingSpec
from marginal_abuse.plugins import class_path, import_stored_class
from marginal_abuse.tasks import Binary, Task, dotted
from marginal_abuse.tasks.pooling import Pooling

DEFAULT_ENCODER = "FacebookAI/roberta-base"
_CUT_RATE = 1e-2  # cut-points are few, and have far to move


class Classifier(Network, ABC):
    """A text encoder with a head. A method supplies `make_head`, `loss` and perhaps `pool`.

    A method sees one question. For each further question the model holds another instance of the
    method, which shares the encoder. Set `any_question` if the method takes classes and grades.
    """

    any_question: ClassVar[bool] = False

    def __init__(
        self,
        encoder: str | None = None,
        learning_rate: float | None = None,
        head_learning_rate: float = 1e-3,
        weight_decay: float = 0.01,
        warmup: float = 0.1,
        max_length: int = 256,
        readout: Readout = "mean",
        rater_scores: bool | None = None,
        compile: bool = False,
        frozen: bool = False,
        frozen_layers: int | None = None,
        warm_start: str | None = None,
    ) -> None:
        """Keep the settings. The network is made by `build`, or comes from a checkpoint.

        Args:
            encoder: A Hugging Face name or folder, or `scratch` for a tiny untrained BERT. By
                default FacebookAI/roberta-base, or that of the `warm_start`.
            learning_rate: The encoder's peak rate. By default it follows the encoder's width:
                1e-4 at 384, 3.5e-5 at 768, 2.3e-5 at 1024.
            head_learning_rate: The head's peak rate.
            weight_decay: AdamW's, on matrices only.
            warmup: The share of steps over which the rates rise. Then they fall to zero.
            max_length: The most tokens of a text. Longer texts are cut, counted and marked.
            readout: A text's vector is the mean of its tokens' vectors, or the first token's.
                `native` trains the architecture's own classification head, which `export
                --transformers` needs.
            rater_scores: Whether predictions hold every rater head's score. By default they do
                for up to 1,000 raters.
            compile: Whether to train the encoder through `torch.compile`.
            frozen: Whether to leave the encoder as it is, and solve the head on cached features.
                This is a quick preview, which misses some of what fine-tuning gains.
            frozen_layers: Fine-tune all but the embeddings and this many of the lowest layers.
            warm_start: A run or a bundle to go on from, with new items and raters. Its encoder is
                kept, and the items that it was trained on are never tested.
        """
        super().__init__()
        self.save_hyperparameters(logger=False)  # a subclass's arguments too
        self.encoder_was_given = encoder is not None
        self.hparams["encoder"] = DEFAULT_ENCODER if encoder is None else encoder
        rates = (1.0 if learning_rate is None else learning_rate, head_learning_rate)
        if not all(rate > 0 for rate in rates) or not weight_decay >= 0:
            raise UserError("Learning rates must be above 0, and weight_decay at least 0.")
        if not 0 <= warmup <= 1:
            raise UserError(f"warmup is a share of the steps, from 0 to 1, not {warmup}.")
        if max_length < 4:
            raise UserError(f"max_length must be at least 4 tokens, not {max_length}.")
        if frozen and frozen_layers is not None:
            raise UserError("`frozen` freezes the whole encoder, so leave `frozen_layers` out.")
        if frozen and readout == "native":
            raise UserError(
                "The readout 'native' has layers that are trained with the encoder, so it cannot "
                "go with `frozen`. Train the frozen model without it, and then `distil` that run."
            )
        self.outputs: Outputs = {}
        self.others = nn.ModuleList()
        self._collector = Collector()
        self.trainer_is_fitting = False

    def check_questions(self, tasks: dict[str, Task]) -> None:
        """Refuse questions that this method cannot learn."""
        if not self.any_question and (other := [t for t in tasks.values() if t != Binary()]):
            raise UserError(
                f"{type(self).__name__} learns yes/no questions only, and one here has the "
                f"{other[0].kind} {listed(other[0].classes)}. Say which are `positive`, or choose "
                "a method such as shared_rater or majority_soft."
            )

    def check_raters(self, crowd: Crowd) -> None:
        """Refuse to go on training a built model with raters whom it cannot learn from."""

    @abstractmethod
    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The batch's loss, from `batch.mean_over_items` or `batch.mean_over_votes`."""

    def pool(self) -> Pooling:
        """The rule that makes one score from the heads' logits."""
        return Pooling(task=self.task)

    def describe(self, logits: NDArray[np.float32], batch: Batch) -> Outputs:
        """A batch's columns in the predictions."""
        return {"score": self.pool()(logits)}

    @torch.inference_mode()
    def scores_from(self, features: NDArray[np.float32]) -> list[NDArray[np.float64]]:
        """Each question's scores for texts that the encoder has read already."""
        logits = self.head_logits(torch.from_numpy(features).to(self.device)).cpu()
        each = zip(self.members, self.split_logits(logits), strict=True)
        return [member.pool()(own.numpy()) for member, own in each]

    def head_groups(self) -> Groups:
        """This question's own parameters, with their learning rates."""
        elsewhere = ("encoder.", "others.", "cuts.")
        own = [p for name, p in self.named_parameters() if not name.startswith(elsewhere)]
        return [(own, self.hparams["head_learning_rate"])]

    def setup(self, stage: str) -> None:
        self._note_stage(stage)
        if not self.trainer_is_fitting:
            return
        if self.hparams["frozen"]:
            raise UserError(
                "A Trainer cannot train a frozen model. `training.fit` solves its head."
            )
        self.encoder.freeze_unused()
        if self.hparams["frozen_layers"] is not None:
            self.encoder.freeze_lower(self.hparams["frozen_layers"])
        if self.hparams["compile"]:
            self.encoder.compile(dynamic=True)

    def teardown(self, stage: str) -> None:
        self._note_stage(None)

    def _note_stage(self, stage: str | None) -> None:
        for member in self.members:
            member.trainer_is_fitting = stage == "fit"

    def configure_optimizers(self) -> Any:
        rate = self.hparams["learning_rate"] or rate_for_width(self.encoder.width)
        groups = [(list(self.encoder.parameters()), rate)]
        for member in self.members:
            groups += [*member.head_groups(), (list(member.cuts.parameters()), _CUT_RATE)]
        return adamw(groups, self.hparams["weight_decay"], self.hparams["warmup"], self.trainer)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning refuses to clip for a fused optimiser, even when nothing scales the gradients.
        plugin = self.trainer.precision_plugin
        by_value = gradient_clip_algorithm == "value"
        if gradient_clip_val:
            clip = plugin.clip_grad_by_value if by_value else plugin.clip_grad_by_norm
            clip(optimizer, gradient_clip_val)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        each = zip(self.members, self.all_logits(batch), batch.questions, strict=True)
        return torch.stack([member.loss(logits, own) for member, logits, own in each]).mean()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.predict_step(batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.predict_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Outputs:
        """Batches are sorted by length; `outputs` will hold the whole split in its own order."""
        found: Outputs = {"row": batch.row.cpu().numpy()}
        each = zip(self.members, self.all_logits(batch), batch.questions, strict=True)
        for member, logits, own in each:
            described = member.describe(logits.float().cpu().numpy(), own)
            member._collector.add(own, described)
            found |= {dotted(member.question, name): value for name, value in described.items()}
        return found

    def on_validation_epoch_end(self) -> None:
        self._finish_split("val")

    def on_test_epoch_end(self) -> None:
        self._finish_split("test")

    def on_predict_epoch_end(self) -> None:
        self._finish_split(None)

    def _finish_split(self, split: str | None) -> None:
        for member in self.members:
            member.outputs = member._collector.gather()
            check_scores(member.outputs)
        if split:
            for name, value in ranking_metrics([(m.task, m.outputs) for m in self.members]).items():
                self.log(f"{split}_{name}", value, prog_bar=name == "pr_auc")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["hyper_parameters"] = plain_values(self.hparams)
        score = self.trainer.callback_metrics.get("val_pr_auc")
        checkpoint[KEY] = {
            **checkpoint.get(KEY, {}),
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            "class_path": class_path(type(self)),
            "encoder_config": self.encoder.config_json,
            "val_pr_auc": None if score is None else float(score),
            "precision": str(self.trainer.precision),
        }
        self.spec.write(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer_is_fitting:  # it is set up already, and only its weights are replaced
            stored = TrainingSpec.read(checkpoint, self.max_length)
            self.follow(replace(self.spec, crowds=stored.crowds, tokenizer=stored.tokenizer))
            return
        encoder = Encoder.from_config(checkpoint[KEY]["encoder_config"], self.readout)
        self.build(TrainingSpec.read(checkpoint, self.length_for(encoder)), encoder)

    def restore(self, checkpoint: dict[str, Any]) -> Self:
        """Take the architecture, raters and weights of a checkpoint. Keep the present settings."""
        self.on_load_checkpoint(checkpoint)
        try:
            self.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            raise UserError(f"The checkpoint's weights do not fit the settings. {error}") from error
        return self

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **settings: Any) -> Self:  # type: ignore[override]
        """The model in a checkpoint file. `settings` override the stored ones."""
        device = settings.pop("map_location", None) or "cpu"
        for name in ("strict", "weights_only"):  # Lightning's arguments; both always hold here
            settings.pop(name, None)
        return cls.from_checkpoint(read_checkpoint(checkpoint_path), **settings).to(device)

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any], **settings: Any) -> Self:
        """Return the model in what `read_checkpoint` gave. `settings` override the stored ones."""
        method = import_stored_class(checkpoint[KEY]["class_path"], cls)
        model = method(**{**revive(checkpoint["hyper_parameters"]), **settings})
        return model.restore(checkpoint)
