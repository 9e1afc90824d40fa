"""Convert an encoder to ONNX, in float32 and in int8. Only `export` imports this."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir, optimizer

from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.serving.backends import INPUTS

_OPSET = 20
_TOKEN_AXIS = 1  # of [texts, tokens, width]
_CONTRIB = "com.microsoft"
_WEIGHT_STEPS = 63  # with 8-bit weights, processors that lack VNNI overflow


def write_graph(encoder: Encoder, path: Path, max_length: int, paired: bool = False) -> None:
    """Write a graph from `input_ids` and `attention_mask` to `features`, for any batch and length.

    If texts are `paired` with a context, it takes `token_type_ids` too.
    """
    ids = torch.ones((2, min(8, max_length)), dtype=torch.long)
    mask = torch.ones_like(ids)
    mask[1, -1] = 0  # a model may skip a mask that hides nothing
    inputs = (ids, mask, (ids.cumsum(1) > 1).long()) if paired else (ids, mask)
    try:
        with silenced("torch.onnx"), torch.no_grad():  # it warns of its own internals
            program = torch.onnx.export(
                encoder,
                inputs,
                input_names=INPUTS[: len(inputs)],
                output_names=["features"],
                dynamic_shapes=[{0: "texts", 1: "tokens"} for _ in inputs],
                opset_version=_OPSET,
                verbose=False,
            )
            assert program is not None
            # Joined and transposed weights become constants, which can be quantised.
            optimizer.optimize(program.model, input_size_limit=2**40, output_size_limit=2**40)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch cannot convert this encoder to ONNX. Export with --no_onnx. ({reason})"
        ) from error
    _drop_unread_tokens(program.model.graph)
    _save(program.model, path)


def write_int8_graph(source: Path, path: Path) -> None:
    """Write a copy of a graph that does each product with a weight matrix in integers.

    Each token gets its own scale. ONNX Runtime's `quantize_dynamic` takes one for the whole
    batch, which makes a text's score depend on the texts beside it.
    """
    model = ir.load(source)
    for node in list(model.graph):
        weight = node.inputs[1] if node.op_type == "MatMul" else None
        if (
            weight
            and weight.const_value
            and _rank(weight) == 2
            and weight.dtype == ir.DataType.FLOAT
        ):
            _multiply_in_integers(model.graph, node, f"{weight.name}", weight.const_value.numpy())
    model.opset_imports[_CONTRIB] = 1
    _save(model, path)


def _multiply_in_integers(graph: ir.Graph, node: ir.Node, name: str, weight: Any) -> None:
    """Replace a product: scale each token to 8 bits, multiply, and scale the product back.

    `node` is a MatMul by the matrix `weight`. The new constants' names start with `name`.
    """
    constant = partial(_constant, graph)
    insert = partial(_insert, graph, node)
    step = constant("int8.step", np.float32(1 / 127))
    zero = constant("int8.zero", np.uint8(128))
    tokens = node.inputs[0]
    last_axis = constant("int8.last_axis", [-1])
    peaks = insert("ReduceMax", insert("Abs", tokens), last_axis)
    ranges = insert("Max", peaks, constant("int8.tiny", np.float32(1e-12)))
    scales = np.maximum(np.abs(weight).max(0), 1e-12) / _WEIGHT_STEPS
    product = insert(
        "MatMulIntegerToFloat",
        insert("QuantizeLinear", insert("Div", tokens, ranges), step, zero),
        constant(f"{name}.int8", np.round(weight / scales).astype(np.int8)),
        step,
        constant(f"{name}.scales", scales),
        zero,
        domain=_CONTRIB,
    )
    node.op_type = "Mul"
    node.replace_input_with(0, product)
    node.replace_input_with(1, ranges)


def _drop_unread_tokens(graph: ir.Graph) -> None:
    """Spare a graph the work on tokens that it goes on to discard.

    A classification head reads only the first token. After the last attention step, tokens no
    longer affect each other, so the others can be dropped there. That saves 3/4 of a layer.
    """
    narrowed: list[ir.Node] = []  # the steps that need only compute the first token
    for node in reversed(graph):
        output = node.outputs[0]
        if (
            _treats_tokens_apart(node)
            and not output.is_graph_output()
            and all(user in narrowed or _reads_first_token(user) for user, _ in output.uses())
        ):
            narrowed.append(node)
    for node in narrowed:
        for position, value in enumerate(node.inputs):
            if value and _rank(value) == 3 and value.producer() not in narrowed:
                index = _constant(graph, "first_token", [0])
                first = _insert(
                    graph, node, "Gather", value, index, attributes={"axis": _TOKEN_AXIS}
                )
                node.replace_input_with(position, first)
        node.outputs[0].shape = None  # the runtime works the new one out


def _treats_tokens_apart(node: ir.Node) -> bool:
    """Return whether a node's output for each token depends on that token alone."""
    ranks = [_rank(value) for value in node.inputs if value]
    if len(node.outputs) > 1 or 3 not in ranks:
        return False
    if node.op_type == "MatMul":
        return ranks == [3, 2]
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in (-1, 2)
    return node.op_type in ("Add", "Mul", "Gelu", "Relu") and set(ranks) <= {0, 1, 3}


def _reads_first_token(node: ir.Node) -> bool:
    """Return whether a node picks the first token of its input, and no other."""
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != _TOKEN_AXIS:
        return False
    index = node.inputs[1].const_value if node.inputs[1] else None
    return index is not None and not index.numpy().any()


def _insert(
    graph: ir.Graph, user: ir.Node, op_type: str, *inputs: ir.Value | None, **options: Any
) -> ir.Value:
    """Add a node of `op_type` on `inputs`, just before the node `user`, and return its output."""
    node = ir.node(op_type, inputs, **options)
    graph.insert_before(user, node)
    return node.outputs[0]


def _constant(graph: ir.Graph, name: str, value: Any) -> ir.Value:
    """Return the graph's constant called `name`, which is added with this `value` if it is new.

    Nodes share it, so that the runtime merges their equal steps.
    """
    if name not in graph.initializers:
        graph.register_initializer(ir.Value(name=name, const_value=ir.tensor(np.asarray(value))))
    return graph.initializers[name]


def _save(model: ir.Model, path: Path) -> None:
    """Write a graph without unused weights. Those of a very large one go to a second file."""
    optimizer.remove_unused_nodes(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    torch.onnx.ONNXProgram(model, None).save(path)


def _rank(value: ir.Value) -> int | None:
    """Return how many axes a value has, if that is known."""
    return None if value.shape is None else value.shape.rank()
