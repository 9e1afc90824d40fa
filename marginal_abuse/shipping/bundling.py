"""Write each form of a run's model into a bundle's folder, and check it against the checkpoint.

The forms are the bundle's own files for torch, the ONNX graphs, and the standard copy, which stock
transformers loads.
"""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from marginal_abuse.data.annotations import Mask, text_inputs
from marginal_abuse.encoding.encoder import last_layer, quiet_transformers
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions
from marginal_abuse.evaluation.render import render_markdown
from marginal_abuse.files import read_json, write_json
from marginal_abuse.models import Classifier
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.backends import load_backend
from marginal_abuse.serving.bundle import CARD, GRAPHS, STANDARD, Bundle, Floats
from marginal_abuse.serving.checkpoints import LOGIT_TOLERANCE, MethodRunner
from marginal_abuse.serving.runs import checked_sample
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Classes, dotted, sigmoid

logger = logging.getLogger(__name__)

_BATCH_SIZE = 8
_STANDARD_TOLERANCE = 1e-4  # in a probability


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
        checks: For each form that was written, the `n_texts` that were compared, and the
            `largest_difference` between its scores and the checkpoint's.
    """

    def __init__(self, run: RunFolder, validation: Predictions) -> None:
        runner = MethodRunner(run.best)
        self.model = model = runner.model
        self.bundle = runner.as_bundle()
        if self.bundle.plugin:
            raise self._refusal(runner.why_not_plain())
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

    def write(self, bundle: Bundle, folder: Path) -> None:
        """Write the bundle, once it is calibrated, into `folder`, and check its torch backend."""
        for name in bundle.files.entries:
            (folder / name).write_bytes(bundle.files.content(name))
        self.bundle = replace(bundle, path=folder)
        self._check("torch")

    def add_onnx(self, int8: bool) -> None:
        """Add the ONNX backend and check it. With `int8`, add an 8-bit copy, which is unchecked."""
        from marginal_abuse.serving.graphs import write_graph, write_int8_graph

        logger.info("Converting to ONNX.")
        bundle = self.bundle
        graph = bundle.path / GRAPHS["onnx"]
        write_graph(self.model.encoder, graph, bundle.max_length, bool(bundle.context))
        if int8:
            write_int8_graph(graph, bundle.path / GRAPHS["int8"])
        self._check("onnx")

    def _check(self, backend: str) -> None:
        """Write the manifest, and read the bundle back, which frees the files' copies in memory.

        If `backend` (`torch` or `onnx`) gives other logits than the checkpoint, raise `UserError`.
        Otherwise record in `checks` how close it comes.
        """
        self.bundle.write()
        self.bundle = bundle = Bundle.read(self.bundle.path)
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

    def _refusal(self, reason: str | None) -> UserError:
        """Return the error for a method that no bundle can hold."""
        return UserError(
            f"Cannot export {type(self.model).__name__}: {reason}. A bundle holds an encoder, "
            "linear heads and a pooling, and no code. `score` and `serve` take the run itself."
        )


# The standard copy


def check_standard(model: Classifier, run: RunFolder) -> None:
    """Refuse a model that no stock architecture can hold."""
    if model.readout != "native":
        problem = "it was not trained with --model.readout native"
    elif any(member.n_heads > 1 or member.pool().kind != "mean" for member in model.members):
        problem = "it has a head for each rater"
    else:
        return
    raise UserError(
        f"{run} is not a standard classifier, because {problem}. Teach one to give its scores, and "
        f"export that:\n  marginal-abuse distil {run} --out STUDENT\n"
        "  marginal-abuse export STUDENT --out BUNDLE --transformers"
    )


def add_standard(reference: Reference) -> None:
    """Add the standard copy, with its calibration, and check it as a user would load it."""
    model = reference.model
    bundle = reference.bundle
    folder = bundle.path / STANDARD
    labels, lines, thresholds = _outputs(bundle)
    slopes, intercepts = np.array([(line.slope, line.intercept) for line in lines]).T
    weight = np.vstack([head.weight for head in bundle.heads.values()]) * slopes[:, None]
    bias = np.hstack([head.bias for head in bundle.heads.values()]) * slopes + intercepts
    logits = np.hstack(reference.logits)
    expected = np.column_stack([line(p) for line, p in zip(lines, sigmoid(logits.T), strict=True)])
    if softmax := len(bundle.heads) == 1 and isinstance(model.task, Classes):
        labels = list(model.task.classes)
        expected = model.task.link(logits)
        weight = np.insert(weight, 0, 0, axis=0)  # the first class's
        bias = np.insert(bias, 0, 0)
    with quiet_transformers():
        classifier = _classifier(model, labels, softmax)
        layer = classifier.get_submodule(last_layer(classifier))
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        classifier.save_pretrained(folder)
        _configure_servers(folder, bundle.max_length)
        for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask
            shutil.copymode(folder / "config.json", weights)
        _write_tokenizer(bundle, folder)
        gaps = np.abs(_probabilities(folder, reference, softmax) - expected)[_comparable(reference)]
    if not (gap := gaps.max(initial=0)) <= _STANDARD_TOLERANCE:
        raise UserError(
            f"Loaded by transformers alone, this model's probabilities are off by up to {gap:.2g}. "
            "Export without --transformers, or `distil` it into BERT, RoBERTa or ModernBERT."
        )
    readme = render_markdown(
        "transformers.md",
        bundle=bundle,
        labels=labels,
        thresholds=thresholds,
        softmax=softmax,
        encoder=model.hparams["encoder"],
    )
    (folder / CARD).write_text(readme, encoding="utf-8")
    reference.checks[STANDARD] = {"n_texts": len(gaps), "largest_difference": gap}


def _outputs(bundle: Bundle) -> tuple[list[str], list[Calibrator], dict[str, float | None]]:
    """Return each logit's label, each logit's calibrator, and the thresholds by label.

    A calibrator is a straight line in the logit, so the last layer can take it in.

    The logits of unordered classes have no entry among the thresholds.
    """
    labels = []
    lines = []
    thresholds = {}
    for question, head in bundle.heads.items():
        if isinstance(head.task, Classes):  # a sigmoid can only weigh a class against the first
            first, *others = head.task.classes
            labels += [dotted(question, f"{name}_over_{first}") for name in others]
            lines += [Calibrator() for _ in others]
            continue
        for decision in head.task.decisions:
            name = dotted(question, decision.name)
            labels.append(name or "positive")
            lines.append(bundle.calibrators[name])
            thresholds[labels[-1]] = bundle.thresholds[name]
    return labels, lines, thresholds


def _classifier(model: Classifier, labels: list[str], softmax: bool) -> Any:
    """Return the stock model, with all of the trained weights but those of its last layer.

    `labels` names its outputs. With `softmax` they are one question's classes, and otherwise each
    has a sigmoid of its own.
    """
    config = AutoConfig.for_model(**json.loads(model.encoder.config_json))
    config.id2label = dict(enumerate(labels))
    config.label2id = {n: i for i, n in enumerate(labels)}
    config.problem_type = "single_label_classification" if softmax else "multi_label_classification"
    config.pad_token_id = model.tokenizer.pad_id
    with torch.random.fork_rng([]):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    classifier.load_state_dict(model.encoder.model.state_dict(), strict=False)
    return classifier


def _configure_servers(folder: Path, max_length: int) -> None:
    """Add the settings that other servers read, and that transformers 5 does not write."""
    # text-embeddings-inference takes its length limit from here, and not from the tokenizer.
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length})
    config = read_json(path := folder / "config.json")
    config["num_labels"] = len(config["id2label"])  # or it gives ModernBERT's head one output
    if config["model_type"] == "modernbert":
        ropes = config["rope_parameters"]
        config["global_rope_theta"] = ropes["full_attention"]["rope_theta"]
        config["local_rope_theta"] = ropes["sliding_attention"]["rope_theta"]
        later = [*config["layer_types"][1:], "full_attention"]
        config.setdefault("global_attn_every_n_layers", later.index("full_attention") + 1)
    elif config["model_type"].endswith(("bert", "roberta")):
        config.setdefault("position_embedding_type", "absolute")
    write_json(path, config)


def _write_tokenizer(bundle: Bundle, folder: Path) -> None:
    """Write a tokenizer that keeps a `[SEP]` in a text as text, and cuts a context's start."""
    stored = bundle.tokenizer
    settings = {
        "model_max_length": bundle.max_length,
        "split_special_tokens": True,
        "truncation_side": "left" if bundle.context else "right",
    }
    stored.save(folder)
    tokenizer: Any
    if "tokenizer_config.json" in stored.files:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)
    else:  # the `scratch` encoder's is a bare vocabulary
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        last, first = ((str(backend.id_to_token(i)), i) for i in (*stored.suffix, *stored.prefix))
        backend.post_processor = tokenizers.processors.BertProcessing(last, first)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            pad_token=backend.id_to_token(stored.pad_id),
            model_input_names=["input_ids", "token_type_ids", "attention_mask"],
            **settings,
        )
    if tokenizer.is_fast:  # other servers would obey the settings of its last call
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _probabilities(folder: Path, reference: Reference, softmax: bool) -> Floats:
    """Return the folder's probabilities as [reference's texts, labels], from transformers alone.

    They are the softmax of the logits or, without `softmax`, each logit's sigmoid.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder)
    classifier = AutoModelForSequenceClassification.from_pretrained(folder)
    rows = []
    for parts in reference.inputs:  # a pair has the context first
        inputs = tokenizer(*([part] for part in parts[::-1]), truncation=True, return_tensors="pt")
        rows.append(classifier(**inputs).logits)
    logits = torch.cat(rows).double()
    return (logits.softmax(1) if softmax else logits.sigmoid()).numpy()


def _comparable(reference: Reference) -> Mask:
    """Return a mask of the reference's texts that transformers reads as the bundle does.

    Unlike the bundle, it cuts a long text to make room for its context.
    """
    bundle = reference.bundle
    tokens = reference.tokens
    if not bundle.context:
        return np.ones(len(reference.inputs), dtype=bool)
    lengths = np.array([*map(len, bundle.tokenizer.split([text for text, _ in reference.inputs]))])
    long = lengths > bundle.tokenizer.room(bundle.max_length, paired=True) // 2
    if (cut := long & (tokens.truncated | tokens.context_cut)).any():
        logger.warning(
            f"On {cut.sum()} of {len(cut)} validation texts, transformers would cut the text to "
            "make room for its context, and so give other scores than the bundle."
        )
    return ~cut
