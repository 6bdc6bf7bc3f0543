"""Static INT8 quantisation of an ONNX model's convolutions."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from unitbox.detection.backends import runtime  # noqa: F401 (First, because it switches off ONNX Runtime's telemetry.)
from unitbox.export.gptq import round_weights_gptq
from unitbox.export.nearest_resize import replace_resize_with_gather
from unitbox.export.tracing import suppress_warnings
from unitbox.export.uint8_input import use_uint8_input
from unitbox.media.resizing import to_nchw_float

# isort: split
from onnxruntime import quantization

_PIXEL_QUANTISATION = {"scale": np.array(1, np.float32), "zero_point": np.array(0, np.uint8)}


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[np.ndarray]) -> None:
        self._inputs = ({"images": to_nchw_float(pixels)} for pixels in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantise_model(model: onnx.ModelProto, batches: Sequence[np.ndarray], heads: Sequence[str]) -> onnx.ModelProto:
    """Return an INT8 copy of `model`, with the input `pixels`, calibrated on `batches` (n, h, w, 3).

    The layers named in `heads` stay in float32: one scale cannot serve both scores and distances.
    """
    model = copy.deepcopy(model)
    float_values = {f"network.{name}.weight" for name in heads}
    _merge_heads(model.graph, float_values)
    float_nodes = []
    for node in model.graph.node:
        if float_values.intersection(node.input):
            float_nodes.append(node.name)
            float_values.update(node.output)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv" and node.name not in float_nodes]
    round_weights_gptq(model, convolutions, batches)
    with tempfile.TemporaryDirectory() as directory, suppress_warnings():
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, float_path)
        quantization.quantize_static(
            float_path,
            int8_path,
            _CalibrationReader(batches),
            op_types_to_quantize=["Conv", "Relu", "Add", "Resize", "MaxPool"],
            nodes_to_exclude=float_nodes,
            per_channel=True,
            reduce_range=True,  # Without VNNI, full 8-bit weights overflow the processor's 16-bit sums.
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": {"images": [_PIXEL_QUANTISATION]}},
        )
        model = onnx.load(int8_path)
    replace_resize_with_gather(model)
    use_uint8_input(model)
    remove_unused_nodes(model)
    return model


def _merge_heads(graph: onnx.GraphProto, kernel_names: set[str]) -> None:
    """Merge heads that read the same features into one Conv and a Split, so that those are dequantised once."""
    first, *others = (node for node in graph.node if kernel_names.intersection(node.input))
    if not others or any(node.input[0] != first.input[0] or node.attribute != first.attribute for node in others):
        return
    heads = [first, *others]
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    channel_counts = np.array([tensors[node.input[1]].dims[0] for node in heads])
    graph.initializer.append(numpy_helper.from_array(channel_counts, "head_channel_counts"))
    for index in (1, 2):
        values = np.concatenate([numpy_helper.to_array(tensors[node.input[index]]) for node in heads])
        tensors[first.input[index]].CopyFrom(numpy_helper.from_array(values, first.input[index]))
    split = helper.make_node(
        "Split", ["heads", "head_channel_counts"], [node.output[0] for node in heads], "split_heads", axis=1
    )
    first.output[0] = "heads"
    for node in others:
        for name in node.input[1:]:
            graph.initializer.remove(tensors[name])
        graph.node.remove(node)
    graph.node.insert(list(graph.node).index(first) + 1, split)
