"""Convert an encoder to ONNX, in float32 and in int8. Only `export` imports this."""

from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxscript import ir, optimizer

from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.serving.backends import INPUTS

_OPSET = 20
_TOKEN_AXIS = 1  # of [texts, tokens, width]
_CONTRIB = "com.microsoft"
_LARGEST_FILE = 2**31 - 2**20  # protobuf's limit, with a margin
_WEIGHT_STEPS = 63  # with 8-bit weights, processors that lack VNNI overflow
_CONSTANTS: dict[str, NDArray[np.generic]] = {
    "int8.last_axis": np.array([-1], dtype=np.int64),
    "int8.tiny": np.array(1e-12, dtype=np.float32),
    "int8.step": np.array(1 / 127, dtype=np.float32),
    "int8.zero": np.array(128, dtype=np.uint8),
}


def write_graph(encoder: Encoder, path: Path, max_length: int, paired: bool = False) -> None:
    """Write a graph from `input_ids` and `attention_mask` to `features`, for any batch and length.

    If texts are `paired` with a context, it takes `token_type_ids` too.
    """
    ids = torch.ones((2, min(8, max_length)), dtype=torch.long)
    mask = torch.ones_like(ids)
    mask[1, -1] = 0  # a model may skip a mask that hides nothing
    inputs = (ids, mask, (ids.cumsum(1) > 1).long()) if paired else (ids, mask)
    free = torch.export.Dim.DYNAMIC
    try:
        with silenced("torch.onnx"), torch.no_grad():  # it warns of its own internals
            program = torch.onnx.export(
                encoder,
                inputs,
                input_names=INPUTS[: len(inputs)],
                output_names=["features"],
                dynamic_shapes=(
                    {0: "texts", 1: "tokens"},
                    *({0: free, 1: free} for _ in inputs[1:]),
                ),
                opset_version=_OPSET,
                dynamo=True,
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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def write_int8_graph(source: Path, path: Path) -> None:
    """Write a copy of a graph that does each product with a weight matrix in integers.

    Each token gets its own scale. ONNX Runtime's `quantize_dynamic` takes one for the whole
    batch, which makes a text's score depend on the texts beside it.
    """
    model = onnx.load(source)
    graph = model.graph
    matrices = {
        tensor.name: tensor
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT
    }
    nodes, constants = [], dict(_CONSTANTS)
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes.append(node)
            continue
        name = node.input[1]
        weight = numpy_helper.to_array(matrices[name])
        scales = np.maximum(np.abs(weight).max(0), 1e-12) / _WEIGHT_STEPS
        constants[f"{name}.int8"] = np.round(weight / scales).astype(np.int8)
        constants[f"{name}.scales"] = scales.astype(np.float32)
        nodes += _integer_product(node.input[0], name, node.output[0])
    del graph.node[:]
    graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    for position in reversed(range(len(graph.initializer))):
        name = graph.initializer[position].name
        if f"{name}.int8" in constants and name not in used:
            del graph.initializer[position]
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
    large = sum(len(tensor.raw_data) for tensor in graph.initializer) > _LARGEST_FILE
    onnx.save(model, path, save_as_external_data=large, location=f"{path.name}.data")


def _integer_product(inputs: str, weight: str, output: str) -> list[onnx.NodeProto]:
    """Return the nodes that scale each token to 8 bits, multiply, and scale the product back."""
    sizes, peaks, ranges, scaled, integers, product = (f"{output}.int8.{n}" for n in range(6))
    operands = [integers, f"{weight}.int8", "int8.step", f"{weight}.scales", "int8.zero"]
    return [
        helper.make_node("Abs", [inputs], [sizes]),
        helper.make_node("ReduceMax", [sizes, "int8.last_axis"], [peaks]),
        helper.make_node("Max", [peaks, "int8.tiny"], [ranges]),
        helper.make_node("Div", [inputs, ranges], [scaled]),
        helper.make_node("QuantizeLinear", [scaled, "int8.step", "int8.zero"], [integers]),
        helper.make_node("MatMulIntegerToFloat", operands, [product], domain=_CONTRIB),
        helper.make_node("Mul", [product, ranges], [output]),
    ]


def _drop_unread_tokens(graph: ir.Graph) -> None:
    """Spare a graph the work on tokens that it goes on to discard.

    A classification head reads only the first token. After the last attention step, tokens no
    longer affect each other, so the others can be dropped there. That saves 3/4 of a layer.
    """
    narrowed: dict[ir.Node, None] = {}  # the steps that need only compute the first token
    for node in reversed(graph):
        output = node.outputs[0]
        if (
            _treats_tokens_apart(node)
            and not output.is_graph_output()
            and all(user in narrowed or _reads_first_token(user) for user, _ in output.uses())
        ):
            narrowed[node] = None
    for node in narrowed:
        for position, value in enumerate(node.inputs):
            if value and _rank(value) == 3 and value.producer() not in narrowed:
                node.replace_input_with(position, _first_token(value, node, position, graph))
    for node in narrowed:
        node.outputs[0].shape = None  # the runtime works the new one out


def _treats_tokens_apart(node: ir.Node) -> bool:
    ranks = [_rank(value) for value in node.inputs if value]
    if len(node.outputs) > 1 or 3 not in ranks:
        return False
    if node.op_type == "MatMul":
        return ranks == [3, 2]
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in (-1, 2)
    return node.op_type in ("Add", "Mul", "Gelu", "Relu") and set(ranks) <= {0, 1, 3}


def _reads_first_token(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != _TOKEN_AXIS:
        return False
    index = node.inputs[1].const_value if node.inputs[1] else None
    return index is not None and not index.numpy().any()


def _first_token(value: ir.Value, user: ir.Node, position: int, graph: ir.Graph) -> ir.Value:
    """Return the first token of a value, from a new node that goes before its `user`."""
    name = f"{user.outputs[0].name}.first_token.{position}"
    index = ir.Value(name=f"{name}.index", const_value=ir.tensor(np.zeros(1, dtype=np.int64)))
    graph.register_initializer(index)
    output = ir.Value(name=name)
    gather = ir.node("Gather", [value, index], {"axis": _TOKEN_AXIS}, outputs=[output])
    graph.insert_before(user, gather)
    return output


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else value.shape.rank()
