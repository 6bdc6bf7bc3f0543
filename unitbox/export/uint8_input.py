"""A uint8, channels-last input. For an INT8 graph, converting to float32 planes would cost a third of its time."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_NCHW_FROM_NHWC = [0, 3, 1, 2]


def use_uint8_input(model: onnx.ModelProto) -> None:
    """Replace the input `images`, float32 (n, 3, h, w), by `pixels`, uint8 (n, h, w, 3)."""
    graph = model.graph
    producers = {node.output[0]: node for node in graph.node}
    input_nodes = [
        helper.make_node("Transpose", ["pixels"], ["planes"], perm=_NCHW_FROM_NHWC),
        helper.make_node("Cast", ["planes"], ["images"], to=onnx.TensorProto.FLOAT),
    ]
    for node in graph.node:
        if node.op_type == "Shape" and _skip_quantisation(node.input[0], producers) == "images":
            node.input[0] = "planes"
    stem = next(node for node in graph.node if node.op_type == "Conv")
    if stem.input[0] != "images" and _skip_quantisation(stem.input[0], producers) == "images":
        attributes = {attribute.name: attribute for attribute in stem.attribute}
        weights = next(tensor for tensor in graph.initializer if tensor.name == producers[stem.input[1]].input[0])
        if list(attributes["strides"].ints) == weights.dims[2:] and not any(attributes["pads"].ints):
            input_nodes += _fold_columns_into_channels(graph, stem, attributes, weights)
    nodes = [*input_nodes, *graph.node]
    del graph.node[:], graph.input[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.input.append(helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["batch", "height", "width", 3]))


def _skip_quantisation(name: str, producers: dict[str, onnx.NodeProto]) -> str:
    while name in producers and producers[name].op_type in ("QuantizeLinear", "DequantizeLinear"):
        name = producers[name].input[0]
    return name


def _fold_columns_into_channels(
    graph: onnx.GraphProto, stem: onnx.NodeProto, attributes: dict[str, onnx.AttributeProto], weights: onnx.TensorProto
) -> list[onnx.NodeProto]:
    """Turn a k×k patch convolution into a k×1 one on 3k channels: the fast kernels need a multiple of 4 channels."""
    output_count, channel_count, _, kernel_size = weights.dims
    kernel = numpy_helper.to_array(weights).transpose(0, 3, 1, 2).reshape(output_count, -1, kernel_size, 1)
    weights.CopyFrom(numpy_helper.from_array(kernel, weights.name))
    for name in {"strides", "kernel_shape"} & attributes.keys():
        attributes[name].ints[1] = 1
    stem.input[0] = "folded_images"
    constants = {
        "patch_width": np.array([kernel_size]),
        "folded_shape": np.array([0, 0, -1, kernel_size * channel_count]),
        "first_column": np.array([0]),
        "width_axis": np.array([2]),
        "pixel_scale": np.array(1, np.float32),
        "pixel_zero_point": np.array(0, np.uint8),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    return [
        helper.make_node("Shape", ["pixels"], ["input_width"], start=2, end=3),
        helper.make_node("Div", ["input_width", "patch_width"], ["patch_count"]),
        helper.make_node("Mul", ["patch_count", "patch_width"], ["cropped_width"]),
        helper.make_node("Slice", ["pixels", "first_column", "cropped_width", "width_axis"], ["cropped_pixels"]),
        helper.make_node("Reshape", ["cropped_pixels", "folded_shape"], ["folded_pixels"]),
        helper.make_node("Transpose", ["folded_pixels"], ["folded_planes"], perm=_NCHW_FROM_NHWC),
        helper.make_node("DequantizeLinear", ["folded_planes", "pixel_scale", "pixel_zero_point"], ["folded_images"]),
    ]
