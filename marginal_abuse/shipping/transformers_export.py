"""Write a copy of a bundle's model that stock transformers loads, with its calibration."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from marginal_abuse.encoding.encoder import last_layer, quiet_transformers
from marginal_abuse.errors import UserError, listed
from marginal_abuse.models import Classifier
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import Bundle, Floats
from marginal_abuse.shipping.bundling import Reference
from marginal_abuse.tasks import Classes, dotted, sigmoid

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-4
_LONE_LABEL = "positive"


class _Outputs(NamedTuple):
    """Some rows of the last layer, and the probabilities that they must give for the reference."""

    labels: list[str]
    weight: Floats
    bias: Floats
    expected: Floats


def check_standard(model: Classifier, run: RunFolder) -> None:
    """Refuse a model that no stock architecture can hold."""
    if model.readout != "native":
        problem = "it was not trained with --model.readout native"
    elif any(own.n_heads > 1 or own.pool().kind != "mean" for own in model.members):
        problem = "it has a head for each rater"
    else:
        return
    raise UserError(
        f"{run} is not a standard classifier, because {problem}. Teach one to give its scores, and "
        f"export that:\n  marginal-abuse distil {run} --out STUDENT\n"
        "  marginal-abuse export STUDENT --out BUNDLE --transformers"
    )


def write_standard(reference: Reference, bundle: Bundle, folder: Path) -> dict[str, Any]:
    """Write the folder, load it as a user would, and return how far its scores are off."""
    softmax = len(bundle.heads) == 1 and isinstance(reference.model.task, Classes)
    parts = [
        _outputs(name, bundle, logits.astype(np.float64), softmax)
        for name, logits in zip(bundle.heads, reference.logits, strict=True)
    ]
    labels = [label for part in parts for label in part.labels]
    with quiet_transformers():
        classifier = _classifier(reference.model, labels, softmax)
        layer = classifier.get_submodule(last_layer(classifier))
        layer.weight.data = torch.from_numpy(np.vstack([part.weight for part in parts])).float()
        layer.bias.data = torch.from_numpy(np.hstack([part.bias for part in parts])).float()
        classifier.save_pretrained(folder)
        _add_former_keys(folder / "config.json")
        _write_tokenizer(bundle, folder)
        found, compared = _probabilities(folder, reference, softmax)
    gaps = np.abs(found - np.hstack([part.expected for part in parts]))[compared]
    if not (gap := float(gaps.max(initial=0))) <= _TOLERANCE:
        raise UserError(
            f"Loaded by transformers alone, this model's probabilities are off by up to {gap:.2g}. "
            "Export without --transformers, or `distil` it into BERT, RoBERTa or ModernBERT."
        )
    (folder / "README.md").write_text(_instructions(bundle, labels, softmax), encoding="utf-8")
    return {"n_texts": len(gaps), "largest_difference": gap}


def _outputs(question: str, bundle: Bundle, logits: Floats, softmax: bool) -> _Outputs:
    """Return the rows of the last layer that answer one question."""
    head = bundle.heads[question]
    task = head.task
    if softmax:  # the first class has the logit 0
        weight, bias = np.insert(head.weight, 0, 0, axis=0), np.insert(head.bias, 0, 0)
        return _Outputs(list(task.classes), weight, bias, task.link(logits))
    if isinstance(task, Classes):  # a sigmoid can only weigh each class against the first
        names = [dotted(question, f"{name}_over_{task.classes[0]}") for name in task.classes[1:]]
        return _Outputs(names, head.weight, head.bias, sigmoid(logits))
    # Each logit is that of one decision, and its calibrator is a straight line in that logit.
    lines = [bundle.calibrators[dotted(question, decision.name)] for decision in task.decisions]
    slopes, intercepts = np.array([(line.slope, line.intercept) for line in lines]).T
    return _Outputs(
        [dotted(question, decision.name) or _LONE_LABEL for decision in task.decisions],
        head.weight * slopes[:, None],
        head.bias * slopes + intercepts,
        np.column_stack([line(sigmoid(z)) for line, z in zip(lines, logits.T, strict=True)]),
    )


def _classifier(model: Classifier, labels: list[str], softmax: bool) -> Any:
    """Return the stock model, with all of the trained weights but those of its last layer."""
    config = AutoConfig.for_model(**json.loads(model.encoder.config_json))
    config.id2label, config.label2id = dict(enumerate(labels)), {n: i for i, n in enumerate(labels)}
    config.problem_type = "single_label_classification" if softmax else "multi_label_classification"
    config.pad_token_id = model.tokenizer.pad_id
    with torch.random.fork_rng([]):
        classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    classifier.load_state_dict(model.encoder.model.state_dict(), strict=False)
    return classifier


def _add_former_keys(path: Path) -> None:
    """Add the settings that other servers read, and that transformers 5 renamed or dropped."""
    config = json.loads(path.read_bytes())
    if config["model_type"] == "modernbert":
        ropes = config["rope_parameters"]
        config["global_rope_theta"] = ropes["full_attention"]["rope_theta"]
        config["local_rope_theta"] = ropes["sliding_attention"]["rope_theta"]
        later = [*config["layer_types"][1:], "full_attention"]
        config.setdefault("global_attn_every_n_layers", later.index("full_attention") + 1)
    elif config["model_type"].endswith(("bert", "roberta")):
        config.setdefault("position_embedding_type", "absolute")
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_tokenizer(bundle: Bundle, folder: Path) -> None:
    """Write a tokenizer that keeps a `[SEP]` in a text as text, and cuts a context's start."""
    stored = bundle.tokenizer
    settings = {
        "model_max_length": bundle.max_length,
        "split_special_tokens": True,
        "truncation_side": "left" if bundle.context else "right",
    }
    for name, content in stored.files.items():
        (folder / name).write_bytes(content.encode("latin-1"))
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
def _probabilities(folder: Path, reference: Reference, softmax: bool) -> tuple[Floats, Any]:
    """Return the folder's answers, and which of them can be compared with the bundle's.

    Unlike the bundle, transformers cuts a long text to make room for its context.
    """
    tokenizer = AutoTokenizer.from_pretrained(folder)
    classifier = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    model, texts, contexts = reference.model, reference.texts, reference.contexts
    compared = np.ones(len(texts), dtype=bool)
    if contexts is not None:
        tokens = model.tokenizer.encode(texts, model.max_length, contexts)
        lengths = np.array([*map(len, model.tokenizer.split(texts))])
        short = lengths <= model.tokenizer.room(model.max_length, paired=True) // 2
        compared = short | ~(tokens.truncated | tokens.context_cut)
        if not compared.all():
            logger.warning(
                f"On {np.sum(~compared)} of {len(texts)} validation texts, transformers would cut "
                "the text to make room for its context, and so give other scores than the bundle."
            )
    logits = []
    for parts in zip(*filter(None, (contexts, texts)), strict=True):
        inputs = tokenizer(*([part] for part in parts), truncation=True, return_tensors="pt")
        logits.append(classifier(**inputs).logits.double())
    joined = torch.cat(logits)
    return (joined.softmax(1) if softmax else joined.sigmoid()).numpy(), compared


def _instructions(bundle: Bundle, labels: list[str], softmax: bool) -> str:
    """Return the folder's README."""
    given = '{"text": "its context", "text_pair": "a text"}' if bundle.context else '"a text"'
    thresholds = {name or _LONE_LABEL: value for name, value in bundle.thresholds.items()}
    least = {label: thresholds[label] for label in labels if label in thresholds and not softmax}
    paragraphs = [
        "# A standard text classifier",
        "```python\nfrom transformers import pipeline\n\n"
        'classify = pipeline("text-classification", "THIS_FOLDER", top_k=None, truncation=True)\n'
        f"classify([{given}])\n```",
        "Its outputs are the model's own probability of each class, which the bundle calls "
        "`p_<class>`. They are not calibrated, so the bundle's thresholds do not apply to them."
        if softmax
        else "Each of these outputs is the calibrated `probability` of the bundle's torch backend. "
        "Flag a text if it reaches the threshold, where the validation items supported one:\n\n"
        f"```json\n{json.dumps(least, indent=2)}\n```",
        f"It reads at most {bundle.max_length} tokens, where the bundle reads all of a long text. "
        "The model card, in the folder above, describes the bundle.",
    ]
    if bundle.context:
        paragraphs.append(
            "Always give a pair, with an empty `text` if there is no context. The context is "
            f"{listed(bundle.context, 30)}, each on a line of its own, without the empty ones. If "
            "a pair is too long, its longer part loses its beginning. The bundle never cuts the "
            "text, so the two differ when the text fills more than half of the limit."
        )
    if not softmax and len(least) < len(labels):
        paragraphs.append(
            "An output named `A_over_B` is the chance of class A, if the class is either A or B. "
            "For every class's probability, take the softmax of 0 and that question's logits."
        )
    if not softmax and len(labels) > 1:
        paragraphs.append(
            "text-embeddings-inference takes a softmax over several outputs, which is wrong for "
            'these. Ask it for `"raw_scores": true`, and apply a sigmoid to each.'
        )
    return "\n\n".join(paragraphs) + "\n"
