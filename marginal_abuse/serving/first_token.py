"""Spare an ONNX graph the work on tokens that it goes on to discard.

A classification head reads only the first token. After the last attention step, tokens no longer
affect each other, so the others can be dropped there. That saves three quarters of a layer.
"""

import numpy as np
from onnxscript import ir

_TOKEN_AXIS = 1  # of [texts, tokens, width]


def drop_unread_tokens(graph: ir.Graph) -> None:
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
    name = f"{user.outputs[0].name}.first_token.{position}"
    index = ir.Value(name=f"{name}.index", const_value=ir.tensor(np.zeros(1, dtype=np.int64)))
    graph.register_initializer(index)
    output = ir.Value(name=name)
    gather = ir.node("Gather", [value, index], {"axis": _TOKEN_AXIS}, outputs=[output])
    graph.insert_before(user, gather)
    return output


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else value.shape.rank()
