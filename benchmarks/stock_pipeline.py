"""transformers' text-classification pipeline with a bundle's weights, and none of our code."""

import json

import safetensors.torch
import transformers
from transformers.modeling_outputs import SequenceClassifierOutput


def stock_pipeline(bundle):
    """A function from texts, and the pipeline's settings, to the model's own scores."""
    manifest = json.loads((bundle / "bundle.json").read_text())
    head = safetensors.torch.load_file(bundle / "head.safetensors")
    if len(head.get("bias", ())) != 1 or manifest["readout"] not in ("native", "mean", "first"):
        raise SystemExit("Give a model with one yes/no head, that reads the encoder's last layer.")
    if not (bundle / "tokenizer" / "tokenizer_config.json").exists():
        raise SystemExit("The pipeline needs a pretrained encoder's tokenizer, not `scratch`.")
    config = transformers.AutoConfig.for_model(**json.loads((bundle / "encoder.json").read_text()))
    config.num_labels = 1
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    weights = safetensors.torch.load_file(bundle / "encoder.safetensors")
    head = {name: tensor.float() for name, tensor in head.items()}
    if manifest["readout"] == "native":  # the head is the one layer that the encoder lacks
        lacking = model.state_dict().keys() - weights.keys()
        weights |= {name: head[name.rpartition(".")[2]] for name in lacking}
        model.load_state_dict(weights, assign=True)
    else:
        missing = model.base_model.load_state_dict(weights, strict=False, assign=True)[0]
        assert all("pooler" in name for name in missing), missing
        model.forward = with_readout(model.base_model, manifest["readout"], **head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle / "tokenizer")
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=-1)
    limit = {"truncation": True, "max_length": manifest["max_length"]}
    return lambda texts, **settings: [row["score"] for row in pipeline(texts, **limit, **settings)]


def with_readout(encoder, readout, weight, bias):
    def forward(input_ids, attention_mask, **_):
        hidden = encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask.unsqueeze(-1)
        features = (hidden * mask).sum(1) / mask.sum(1) if readout == "mean" else hidden[:, 0]
        return SequenceClassifierOutput(logits=features @ weight.T + bias)

    return forward
