"""A leaner forward pass over the weights of BERT and its close relatives.

It makes queries, keys and values in one product, uses the kernels beside it, never waits for the
device, and can skip the last layer's unused positions.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from marginal_abuse.encoding.kernels import dropout, linear

_BERT = (
    "encoder.layer",
    attrgetter(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.self.dropout.p",
        "attention.output.dense",
        "attention.output.dropout.p",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "intermediate.intermediate_act_fn",
        "output.dense",
        "output.dropout.p",
        "output.LayerNorm",
    ),
)
_LAYOUTS: dict[str, tuple[str, Any]] = {
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "camembert": _BERT,
    "distilbert": (
        "transformer.layer",
        lambda layer: (
            *attrgetter("q_lin", "k_lin", "v_lin", "dropout.p", "out_lin")(layer.attention),
            0.0,
            layer.sa_layer_norm,
            *attrgetter("lin1", "activation", "lin2", "dropout.p")(layer.ffn),
            layer.output_layer_norm,
        ),
    ),
}


def lean_forward(model: Any, input_ids: Tensor, mask: Tensor, first_only: bool) -> Tensor:
    """The last hidden states, [texts, tokens, width]; with `first_only`, of one token."""
    path, parts = _LAYOUTS[model.config.model_type]
    layers = attrgetter(path)(model)
    hidden = model.embeddings(input_ids=input_ids)
    bias = (1 - mask[:, None, None, :].to(hidden.dtype)) * -1e4
    for depth, layer in enumerate(layers, 1):
        n_queries = 1 if first_only and depth == len(layers) else None
        heads = model.config.num_attention_heads
        hidden = _layer(parts(layer), hidden, bias, heads, n_queries, model.training)
    return hidden


def supports_lean(model: Any) -> bool:
    """Whether the lean pass gives this model's own output on a padded batch."""
    if model.config.model_type not in _LAYOUTS:
        return False
    mask = (torch.arange(6) < torch.tensor([[6], [3]])).long()
    input_ids = torch.arange(5, 17).view(2, 6) % model.config.vocab_size
    training = model.training
    model.eval()
    try:
        with torch.no_grad():
            own = model(input_ids=input_ids, attention_mask=mask)[0]
            lean = lean_forward(model, input_ids, mask, first_only=False)
        return torch.allclose(own[mask.bool()], lean[mask.bool()], atol=1e-4, rtol=1e-4)
    except (AttributeError, TypeError):  # a release of transformers that names its parts otherwise
        return False
    finally:
        model.train(training)


def _layer(
    parts: Any, hidden: Tensor, bias: Tensor, heads: int, n_queries: int | None, training: bool
) -> Tensor:
    query, key, value, attention_rate, merge, merge_rate, merge_norm = parts[:7]
    expand, activation, reduce, reduce_rate, reduce_norm = parts[7:]

    def project(inputs: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        weight = torch.cat([layer.weight for layer in layers])
        outputs = linear(inputs, weight, torch.cat([layer.bias for layer in layers]))
        return outputs.unflatten(-1, (len(layers), heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def dense(inputs: Tensor, layer: Any, rate: float = 0.0) -> Tensor:
        outputs = linear(inputs, layer.weight, layer.bias)
        return dropout(outputs, rate) if training and rate else outputs

    if n_queries is None:
        queries, keys, values = project(hidden, query, key, value)
    else:
        keys, values = project(hidden, key, value)
        hidden = hidden[:, :n_queries]
        (queries,) = project(hidden, query)
    attended = _attend(queries, keys, values, bias, attention_rate if training else 0.0)
    hidden = merge_norm(hidden + dense(attended.transpose(1, 2).flatten(2), merge, merge_rate))
    return reduce_norm(hidden + dense(activation(dense(hidden, expand)), reduce, reduce_rate))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, rate: float) -> Tensor:
    bias = bias.to(queries.dtype)
    if not rate or queries.device.type != "cpu":
        return functional.scaled_dot_product_attention(queries, keys, values, bias, rate)
    # torch's fused CPU attention has no dropout, and its fallback draws slowly.
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-1, -2) + bias
    return dropout(scores.softmax(-1), rate) @ values
