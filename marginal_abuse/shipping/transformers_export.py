"""Write a copy of a bundle's model that stock transformers loads, with its calibration."""

import json
import logging
import shutil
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

from marginal_abuse.data.annotations import Mask
from marginal_abuse.encoding.encoder import last_layer, quiet_transformers
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.render import render_markdown
from marginal_abuse.files import read_json, write_json
from marginal_abuse.models import Classifier
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import CARD, Bundle, Floats
from marginal_abuse.shipping.bundling import Reference
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Classes, dotted, sigmoid

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4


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


def write_standard(reference: Reference, bundle: Bundle, folder: Path) -> dict[str, Any]:
    """Write the folder, load it as a user would, and return how far its scores are off.

    `reference` holds the checkpoint's model and its logits for some texts, and `bundle` the
    calibrators and thresholds. The result has the `n_texts` that were compared, and the
    `largest_difference` in a probability.
    """
    model = reference.model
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
    if not (gap := gaps.max(initial=0)) <= _TOLERANCE:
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
    return {"n_texts": len(gaps), "largest_difference": gap}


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
