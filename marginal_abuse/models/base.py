"""`Classifier`, the LightningModule that every method subclasses.

It builds the layers, runs them, optimises them, scores a split, and saves and loads itself.

Features are the encoder's vector for a text, and `width` is their number. A question has one head,
or one for each rater. With K classes or grades a head gives K − 1 logits, so for yes/no it gives
one. A question's logits are [items, heads × (K − 1)], head by head. For grades, a head computes one
score, and cut-points make its logits from that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn

from marginal_abuse import __version__
from marginal_abuse.encoding import Readout
from marginal_abuse.encoding.composite import encoder_from_config
from marginal_abuse.encoding.encoder import Encoder, length_limit
from marginal_abuse.encoding.features import Batching
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import Stored, upgraded, version_of
from marginal_abuse.models.batch import Batch, Outputs, check_scores, gathered, ranking_metrics
from marginal_abuse.models.checkpoint import (
    KEY,
    Crowd,
    TrainingSpec,
    plain_values,
    read_checkpoint,
    revive,
)
from marginal_abuse.models.links import CutPoints
from marginal_abuse.plugins import class_path, import_stored_class
from marginal_abuse.tasks.kinds import Binary, Floats, Logits, Task, dotted
from marginal_abuse.tasks.pooling import Pooling
from marginal_abuse.tasks.windows import WindowScores

Line = tuple[Floats, Floats]
"""A linear head: its weights [logits, width], and its biases."""
Groups = list[tuple[list[nn.Parameter], float]]
"""Parameters, with their peak learning rate."""

_CUT_RATE = 1e-2  # cut-points are few, and have far to move


class Classifier(LightningModule, ABC):
    """A text encoder with a head. A method supplies `make_head`, `loss` and perhaps `pool`.

    A method sees one question. For each further question the model holds another instance of the
    method, which shares the encoder. Set `any_question` if the method takes classes and grades.

    Attributes:
        spec: What the model and its data agree on. Only the first instance has it.
        encoder: From tokens to features. Only the first instance has it.
        max_length: That setting, or the encoder's limit if lower. Only the first instance has it.
        question: The name of the question that this instance answers.
        crowd: That question's training raters.
        task: That question's kind.
        head: From features to logits.
        outputs: What `describe` gave for the whole of the split that was scored last.
        is_warm: Whether the head was carried over from an earlier model.
        stage: What a Trainer is doing with the model, if anything: `fit`, `validate` and so on.
        out_of_fold: While a frozen model is cross-fitted, the validation windows' logits.
    """

    any_question: ClassVar[bool] = False
    hparams: Any  # the constructor's arguments, as attributes
    is_warm = False
    stage: str | None = None
    out_of_fold: Tensor | None = None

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
                default `auto-base`, a RoBERTa for the texts' languages, or the `warm_start`'s.
            learning_rate: The encoder's peak rate. By default it follows the encoder's width:
                1e-4 at 384, 3.5e-5 at 768, 2.3e-5 at 1024.
            head_learning_rate: The head's peak rate.
            weight_decay: AdamW's, on matrices only.
            warmup: The share of steps over which the rates rise. Then they fall to zero.
            max_length: The most tokens that are read at once. A longer text is read in windows.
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
        self.hparams.encoder = "auto-base" if encoder is None else encoder
        is_rate = learning_rate is None or learning_rate > 0
        if not (is_rate and head_learning_rate > 0 and weight_decay >= 0):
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
        self._scored: list[Outputs] = []  # each batch's, while a split is being scored

    # What a method supplies

    def make_head(self, width: int) -> nn.Module:
        """Return a module from features [items, width] to [items, heads × `task.n_scores`]."""
        return self.alike_heads(width, 1)

    def check_questions(self, tasks: dict[str, Task]) -> None:
        """Refuse questions that this method cannot learn. `tasks` has their kinds, by name."""
        if not self.any_question and (other := [t for t in tasks.values() if t != Binary()]):
            raise UserError(
                f"{type(self).__name__} learns yes/no questions only, and one here has the "
                f"{other[0].kind} {listed(other[0].classes)}. Say which are `positive`, or choose "
                "a method such as shared_rater or majority_soft."
            )

    @abstractmethod
    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the batch's loss as a scalar, from one question's logits.

        Reduce it with `batch.mean_over_items` or `batch.mean_over_votes`.
        """

    def pool(self) -> Pooling:
        """Return the rule that makes one score from the heads' logits."""
        return Pooling(task=self.task)

    def describe(self, logits: Logits, batch: Batch) -> Outputs:
        """Return one question's columns in the predictions, by name, for a batch's logits.

        Here that is only `score`: [items] of P(yes), or [items, classes] for classes and grades. A
        method may add more.
        """
        return {"score": self.pool()(logits)}

    def head_groups(self) -> Groups:
        """Return this question's parameters, less its cut-points, as (parameters, rate) pairs."""
        elsewhere = ("encoder.", "others.", "cuts.")
        parameters = [p for name, p in self.named_parameters() if not name.startswith(elsewhere)]
        return [(parameters, self.hparams.head_learning_rate)]

    # The layers

    @property
    def readout(self) -> Readout:
        """The readout in use. A frozen model also reads the middle layer, in place of the mean."""
        both = self.hparams.frozen and self.hparams.readout == "mean"
        return "middle_and_last" if both else self.hparams.readout

    @property
    def members(self) -> list[Self]:
        """The instance that answers each question. The first is this one."""
        return [self, *self.others]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.spec.tokenizer

    def build(self, spec: TrainingSpec, encoder: Encoder, starts: Mapping[str, Line] = {}) -> None:
        """Put a new head for each of the spec's questions on an encoder.

        `starts` has, by question, the weights and biases that a head should start from.
        """
        self.spec = spec
        self.encoder = encoder
        self.max_length = length_limit(encoder, self.hparams.max_length)
        self.others = nn.ModuleList(type(self)(**self.hparams) for _ in range(len(spec.crowds) - 1))
        for member, (question, crowd) in zip(self.members, spec.crowds.items(), strict=True):
            member.build_head(question, crowd, encoder.width, starts.get(question))

    def build_head(
        self, question: str, crowd: Crowd, width: int, start: Line | None = None
    ) -> None:
        """Make this instance the one that answers the named `question`, whose raters are `crowd`.

        `start` is the weights and biases to start from. With none, its head gives an average text
        the classes' shares of the votes.
        """
        self.question = question
        self.crowd = crowd
        self.task = crowd.task
        self.width = width
        shares = np.maximum(crowd.shares, 1e-3)
        logits = start[1] if start else self.task.logits(shares / shares.sum())
        self._start = start
        self._start_logits = torch.from_numpy(logits).float()
        self.scaler: Any = Scaler(width) if self.hparams.frozen else nn.Identity()
        self.head = self.make_head(width)
        with torch.random.fork_rng([]):
            self.n_heads = self.head(torch.zeros(2, width)).shape[1] // self.task.n_scores
        cut = self.task.n_logits > self.task.n_scores
        self.cuts: Any = CutPoints(self._start_logits, self.n_heads) if cut else nn.Identity()

    def alike_heads(self, width: int, n_heads: int) -> nn.Linear:
        """Return one linear layer from `width` features to `n_heads` × `task.n_scores` outputs.

        The heads start equal, so that raters' names and order change nothing.
        """
        size = self.task.n_scores
        weights = torch.randn(size, width) * 0.02
        if self._start:
            weights = torch.from_numpy(self._start[0][:size]).float()
        heads = nn.Linear(width, n_heads * size, device="meta")  # which draws no random numbers
        heads.weight = nn.Parameter(weights.repeat(n_heads, 1))
        heads.bias = nn.Parameter(self._start_logits[:size].repeat(n_heads))
        return heads

    def whole_head(self) -> nn.Module:
        """Return the module from the encoder's features to this question's logits."""
        return nn.Sequential(self.scaler, self.head, self.cuts)

    @torch.no_grad()
    def linear_head(self) -> Line:
        """Return `whole_head` as one layer: (weights [logits, width], biases [logits]).

        They are found from unit vectors, and are exact if the head is linear.
        """
        head = deepcopy(self.whole_head()).double().eval()
        units = torch.eye(self.width).double()
        bias = head(0 * units[:1])[0]
        return (head(units) - bias).T.numpy(), bias.numpy()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        """Return logits [items, logits], with the questions side by side as in `members`.

        The arguments are [items, tokens]. `token_type_ids` is 0 on a context and 1 on the text
        after it.
        """
        return self.head_logits(self.encoder(input_ids, attention_mask, token_type_ids))

    def head_logits(self, features: Tensor) -> Tensor:
        """Return `forward`'s logits from the encoder's features [items, width]."""
        device = "cpu" if features.is_meta else features.device.type  # `meta` has no autocast
        with torch.autocast(device, enabled=False):  # half-precision logits tie
            features = features.to(self.dtype)
            return torch.cat([member.whole_head()(features) for member in self.members], dim=1)

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        """Return `forward`'s logits as a tensor [items, heads × (K − 1)] for each question."""
        return list(logits.split([m.n_heads * m.task.n_logits for m in self.members], dim=1))

    def window_logits(self, batch: Batch) -> list[Tensor]:
        """Return the logits of a batch's windows, as `split_logits` does."""
        if self.stage == "validate" and self.out_of_fold is not None:
            return self.split_logits(self.out_of_fold[batch.window_row])
        if batch.features is not None:
            return self.split_logits(self.head_logits(batch.features))
        if len(batch.input_ids) == len(batch.row) or torch.is_grad_enabled():
            return self.split_logits(self._read(batch))
        # The windows may be many, and of any length.
        batching = Batching.on(self.device.type, None, self.encoder.width)
        passes = list(batching.split(batch.attention_mask.sum(1).cpu().numpy()))
        logits = torch.cat([self._read(batch.with_windows(rows)) for rows in passes])
        return self.split_logits(logits[np.concatenate(passes).argsort()])

    def _read(self, batch: Batch) -> Tensor:
        """Return `forward`'s logits for a batch's windows."""
        segments = [] if batch.token_type_ids is None else [batch.token_type_ids]
        return self(batch.input_ids, batch.attention_mask, *segments)

    def mean_scores(self, logits: Tensor, batch: Batch) -> WindowScores:
        """Return each window's score by the mean of this question's heads, whatever the pooling."""
        scores = Pooling(task=self.task)(logits.detach().float().cpu().numpy())
        return batch.window_scores(self.task, scores)

    def all_logits(self, batch: Batch) -> list[Tensor]:
        """Return each item's logits as `split_logits` does: those of its highest window.

        So a model learns from what it is scored by, as in multiple-instance learning. Only the
        windows that are picked need gradients.
        """
        if len(batch.input_ids) == len(batch.row):
            return self.window_logits(batch)
        was_training = self.encoder.training
        self.encoder.eval()
        with torch.no_grad():
            by_question = zip(self.members, self.window_logits(batch), strict=True)
            best = np.stack([m.mean_scores(logits, batch).best for m, logits in by_question])
        self.encoder.train(was_training)
        torch.clear_autocast_cache()  # whose copies of the weights have no gradient
        picked = np.unique(best)
        logits = self.window_logits(batch.with_windows(picked))
        return [part[rows] for part, rows in zip(logits, picked.searchsorted(best), strict=True)]

    # Training

    def setup(self, stage: str) -> None:
        """Before training, freeze or compile the encoder as the settings say."""
        self.stage = stage
        if stage != "fit":
            return
        if self.hparams.frozen:
            raise UserError(
                "A Trainer cannot train a frozen model. `training.fit` solves its head."
            )
        self.encoder.freeze_unused()
        if self.hparams.frozen_layers is not None:
            self.encoder.freeze_lower(self.hparams.frozen_layers)
        if self.hparams.compile:
            self.encoder.compile(dynamic=True)

    def teardown(self, stage: str) -> None:
        self.stage = None

    def configure_optimizers(self) -> Any:
        """Return ([AdamW], [its schedule]), as Lightning takes them.

        The rates rise and then fall to zero. Only matrices decay.
        """
        usual_rate = min(1e-3, 1e-4 * (384 / self.width) ** 1.5)  # wide encoders need small steps
        rated = [(list(self.encoder.parameters()), self.hparams.learning_rate or usual_rate)]
        for member in self.members:
            rated += [*member.head_groups(), (list(member.cuts.parameters()), _CUT_RATE)]
        groups: list[dict[str, Any]] = [
            {"params": chosen, "lr": rate, "weight_decay": decay}
            for parameters, rate in rated
            for matrix, decay in ((True, self.hparams.weight_decay), (False, 0.0))
            if (chosen := [p for p in parameters if p.requires_grad and (p.ndim > 1) == matrix])
        ]
        # With float16 the fused optimiser unscales gradients itself, too late for clipping.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimizer = torch.optim.AdamW(groups, fused=fused or None)  # False turns `foreach` off too
        total = self.trainer.estimated_stepping_batches
        if not 0 <= total < math.inf:
            raise UserError("The schedule needs an end: set --trainer.max_epochs or max_steps.")
        rising = round(self.hparams.warmup * total)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min((step + 1) / (rising + 1), (total - step) / max(total - rising, 1)),
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Clip as Lightning would. It refuses a fused optimiser, even if nothing is scaled."""
        plugin = self.trainer.precision_plugin
        by_value = gradient_clip_algorithm == "value"
        if gradient_clip_val:
            clip = plugin.clip_grad_by_value if by_value else plugin.clip_grad_by_norm
            clip(optimizer, gradient_clip_val)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the mean of the questions' losses."""
        by_question = zip(self.members, self.all_logits(batch), batch.by_item(), strict=True)
        return torch.stack(
            [member.loss(logits, votes) for member, logits, votes in by_question]
        ).mean()

    # Scoring a split

    def predict_step(self, batch: Batch, batch_idx: int) -> Outputs:
        """Return a batch's arrays by name: each item's `row` in the split, and `describe`'s.

        A named question's start with `<name>.`. After the last batch, `outputs` holds the whole
        split, in its order.
        """
        columns: Outputs = {"row": batch.row.cpu().numpy()}
        unlabelled = Batch.unlabelled(batch.input_ids, batch.attention_mask)
        by_question = zip(self.members, self.window_logits(batch), batch.by_item(), strict=True)
        for member, tensor, votes in by_question:
            logits = tensor.float().cpu().numpy()
            windows = batch.window_scores(member.task, member.describe(logits, unlabelled)["score"])
            described = member.describe(logits[windows.best], votes)
            described["score"] = member.task.compact(windows.distribution)
            if self.stage == "fit":  # items × raters is large, and nothing would write it
                described.pop("rater_scores", None)
            of_windows = windows.decision_scores() | {"windows": windows.by_text()}
            member._scored.append(of_windows | described | votes.labels())
            columns |= {dotted(member.question, name): value for name, value in described.items()}
        return columns

    def on_predict_epoch_end(self) -> None:
        """Gather every rank's batches in `outputs`."""
        for member in self.members:
            member.outputs = gathered(member._scored)
            member._scored = []
            check_scores(member.outputs)

    def on_validation_epoch_end(self) -> None:
        """Gather the batches, and log the ROC AUC and the PR AUC."""
        self.on_predict_epoch_end()
        split = "test" if self.stage == "test" else "val"
        for name, value in ranking_metrics([(m.task, m.outputs) for m in self.members]).items():
            self.log(f"{split}_{name}", value, prog_bar=name == "pr_auc")

    validation_step = test_step = predict_step
    on_test_epoch_end = on_validation_epoch_end

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Stored) -> None:
        """Add all that rebuilds the model with no other file, as plain values."""
        checkpoint["hyper_parameters"] = plain_values(self.hparams)
        score = self.trainer.callback_metrics.get("val_pr_auc")
        checkpoint[KEY] = {
            **checkpoint.get(KEY, {}),
            **version_of("checkpoint"),
            "written_by": __version__,
            "class_path": class_path(type(self)),
            "encoder_config": self.encoder.config_json,
            "val_pr_auc": None if score is None else float(score),
            "precision": self.trainer.precision,
        }
        self.spec.write(checkpoint)

    def on_load_checkpoint(self, checkpoint: Stored) -> None:
        """Build the network that a checkpoint's weights fit."""
        checkpoint[KEY] = upgraded("checkpoint", checkpoint[KEY])  # a user's Trainer has not
        if self.stage == "fit":  # it is set up already, and only its weights are replaced
            stored = TrainingSpec.read(checkpoint)
            self.spec = replace(self.spec, crowds=stored.crowds, tokenizer=stored.tokenizer)
            for member in self.members:
                member.crowd = stored.crowds[member.question]
            return
        encoder = encoder_from_config(checkpoint[KEY]["encoder_config"], self.readout)
        self.build(TrainingSpec.read(checkpoint), encoder)

    def restore(self, checkpoint: Stored) -> Self:
        """Return this model, given a checkpoint's architecture, raters and weights.

        It keeps its present settings.
        """
        self.on_load_checkpoint(checkpoint)
        try:
            self.load_state_dict(checkpoint["state_dict"])
        except RuntimeError as error:
            raise UserError(f"The checkpoint's weights do not fit the settings. {error}") from error
        return self

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **settings: Any
    ) -> Self:
        """Return the model in a checkpoint file. `settings` override the stored ones."""
        for name in ("strict", "weights_only"):  # Lightning's arguments; both always hold here
            settings.pop(name, None)
        return cls.from_checkpoint(read_checkpoint(checkpoint_path), **settings).to(map_location)

    @classmethod
    def from_checkpoint(cls, checkpoint: Stored, **settings: Any) -> Self:
        """Return the model in what `read_checkpoint` gave. `settings` override the stored ones."""
        method = import_stored_class(checkpoint[KEY]["class_path"], cls)
        return method(**revive(checkpoint["hyper_parameters"]) | settings).restore(checkpoint)


class Scaler(nn.Module):
    """Standardises a frozen encoder's features, so that one penalty suits them all."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        """Take the mean and the scale from the training features."""
        deviation, self.mean = torch.std_mean(features, dim=0, correction=0)
        # Some encoders have features that never vary. Scaled up, they would be rounding noise.
        self.scale = torch.where(deviation > 1e-2 * deviation.median(), 1 / deviation, 0)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale
