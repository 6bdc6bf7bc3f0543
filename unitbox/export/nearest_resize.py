"""An INT8 graph's nearest-neighbour Resize, as two Gathers of whole cells and rows.

ONNX Runtime's Resize copies byte by byte: a tenth of `lite`'s time, and over a third where a map's side is odd.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def replace_resize_with_gather(model: onnx.ModelProto) -> None:
    """Replace each up-sampling whose result is added to a lateral feature map.

    The output size is read from that map, so the exporter's shape arithmetic becomes unused.
    """
    graph = model.graph
    producers = {node.output[0]: node for node in graph.node}

    def get_producer(node: onnx.NodeProto | None, op_type: str, index: int = 0) -> onnx.NodeProto | None:
        producer = producers.get(node.input[index]) if node else None
        return producer if producer and producer.op_type == op_type else None

    nodes = []
    for node in graph.node:
        if node.op_type == "Add":
            lateral, upsampled = (get_producer(node, "DequantizeLinear", index) for index in range(2))
            resize = get_producer(get_producer(upsampled, "QuantizeLinear"), "Resize")
            coarse = get_producer(resize, "DequantizeLinear")
            if lateral and resize and coarse and helper.get_node_attr_value(resize, "mode") == b"nearest":
                # A Resize's input and output share one scale, so the quantised values pass unchanged.
                nodes += _create_gather_nodes(coarse, lateral.input[0], resize.output[0])
                node.input[1] = nodes[-1].output[0]
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _create_gather_nodes(dequantiser: onnx.NodeProto, lateral: str, prefix: str) -> list[onnx.NodeProto]:
    """Return nodes that resize the input of `dequantiser` to the size of `lateral`, and then dequantise it."""
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{prefix}/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    integers = [add_node("Constant", value=numpy_helper.from_array(np.array(value, np.int64))) for value in range(3)]
    # The INT8 kernels work channels-last, and the runtime cancels these transposes against its own.
    features, target = (add_node("Transpose", name, perm=[0, 2, 3, 1]) for name in (dequantiser.input[0], lateral))
    shapes = add_node("Shape", features), add_node("Shape", target)
    for axis in (2, 1):
        input_length, output_length = (add_node("Gather", shape, integers[axis]) for shape in shapes)
        numerators = add_node("Range", integers[0], add_node("Mul", input_length, output_length), input_length)
        features = add_node("Gather", features, add_node("Div", numerators, output_length), axis=axis)
    add_node("DequantizeLinear", add_node("Transpose", features, perm=[0, 3, 1, 2]), *dequantiser.input[1:])
    return nodes
