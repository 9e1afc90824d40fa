"""Convert an encoder to ONNX, in float32 and in int8. Only `export` imports this."""

from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxscript import optimizer

from marginal_abuse.encoding.encoder import Encoder
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.serving.backends import INPUTS
from marginal_abuse.serving.first_token import drop_unread_tokens

_OPSET = 20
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
    """A graph from `input_ids` and `attention_mask` to `features`, for any batch and length.

    If texts are `paired` with a context, it takes `token_type_ids` too.
    """
    ids = torch.ones((2, min(8, max_length)), dtype=torch.long)
    mask = torch.ones_like(ids)
    mask[1, -1] = 0  # a model may skip a mask that hides nothing
    segments = [(ids.cumsum(1) > 1).long()] * paired
    free = torch.export.Dim.DYNAMIC
    try:
        with silenced("torch.onnx"), torch.no_grad():  # it warns of its own internals
            program = torch.onnx.export(
                encoder,
                (ids, mask, *segments),
                input_names=INPUTS[: 2 + paired],
                output_names=["features"],
                dynamic_shapes=({0: "texts", 1: "tokens"}, *[{0: free, 1: free}] * (1 + paired)),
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
    drop_unread_tokens(program.model.graph)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


def write_int8_graph(source: Path, path: Path) -> None:
    """Do each product with a weight matrix in integers.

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
