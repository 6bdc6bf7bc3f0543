"""One graph from an image's `pixels` to its final `boxes`, `scores` and `landmarks`, for any ONNX runtime."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from unitbox.errors import UnitBoxError
from unitbox.export import control_flow
from unitbox.export.stages import trace_stages
from unitbox.export.tracing import OPSET_VERSION
from unitbox.export.uint8_input import use_uint8_input
from unitbox.metadata import ModelMetadata

_IR_VERSION = 9
_OPSETS = [helper.make_opsetid("", OPSET_VERSION), helper.make_opsetid(control_flow.DOMAIN, 1)]


def create_standalone_model(detector: onnx.ModelProto, landmarks: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """Compose the exported networks `detector` and `landmarks` with the pyramid that the detector's metadata sets."""
    properties = {entry.key: entry.value for entry in detector.metadata_props}
    metadata = ModelMetadata.from_metadata(properties, "detector")
    if metadata.network == "landmarks":
        raise UnitBoxError("--standalone requires a face detector, got a landmark model")
    detector = copy.deepcopy(detector)
    if detector.graph.input[0].name == "images":
        use_uint8_input(detector)
    has_focus = any(output.name == "focus" for output in detector.graph.output)
    if not has_focus:
        detector.graph.node.append(helper.make_node("Identity", ["scores"], ["focus"]))
    stages = trace_stages(metadata.pyramid, metadata.stride, has_focus)
    functions = [_convert_to_function(name, stage) for name, stage in stages.items()]
    functions.append(_convert_to_function("run_detector", detector, ["scores", "distances_tblr", "focus"]))
    scripts: list[Any] = [control_flow.resize_rgb, control_flow.find_candidates, control_flow.detect_faces]
    nodes = [helper.make_node("detect_faces", ["pixels", "threshold"], ["boxes", "scores"], domain=control_flow.DOMAIN)]
    output_shapes: dict[str, list[str | int]] = {"boxes": ["faces", 4], "scores": ["faces"]}
    if landmarks is not None:
        functions.append(_convert_to_function("run_landmarks", landmarks, ["landmarks"]))
        scripts.append(control_flow.locate_landmarks)
        nodes.append(
            helper.make_node("locate_landmarks", ["pixels", "boxes"], ["landmarks"], domain=control_flow.DOMAIN)
        )
        output_shapes["landmarks"] = ["faces", 5, 2]
    graph = helper.make_graph(
        nodes,
        "standalone",
        [
            helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["height", "width", "channels"]),
            helper.make_tensor_value_info("threshold", TensorProto.FLOAT, []),
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in output_shapes.items()],
        [numpy_helper.from_array(np.array(metadata.threshold, np.float32), "threshold")],  # Makes the input optional.
    )
    functions += [script.to_function_proto() for script in scripts]
    model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=_OPSETS, functions=functions)
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]
    remove_unused_nodes(model)
    _simplify_nodes(model)
    helper.set_model_props(model, properties)
    return model


def _convert_to_function(name: str, model: onnx.ModelProto, outputs: Sequence[str] = ()) -> onnx.FunctionProto:
    graph = model.graph
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    inputs = [value.name for value in graph.input]
    outputs = outputs or [value.name for value in graph.output]
    return helper.make_function(control_flow.DOMAIN, name, inputs, outputs, [*constants, *graph.node], _OPSETS[:1])


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_graphs(attribute.g)


def _simplify_nodes(model: onnx.ModelProto) -> None:
    """Remove node names and source locations, and replace CastLike, which ONNX Runtime warns of, by Cast."""
    data_types = {
        value.name: value.type.tensor_type.elem_type
        for graph in _iterate_graphs(onnx.shape_inference.infer_shapes(model).graph)
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for graph in _iterate_graphs(model.graph):
        for node in graph.node:
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
            if node.op_type == "CastLike":
                node.CopyFrom(helper.make_node("Cast", node.input[:1], node.output, to=data_types[node.input[1]]))
