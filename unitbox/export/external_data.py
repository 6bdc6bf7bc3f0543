"""An ONNX graph that reads its weights from a safetensors checkpoint, so that the package holds them once."""

import json
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from unitbox.export.tracing import trace_network
from unitbox.nn.checkpoints import load_checkpoint

_HEADER_LENGTH_BYTES = 8
_DATA_TYPES = {"F16": TensorProto.FLOAT16, "F32": TensorProto.FLOAT}


def create_external_data_model(checkpoint: Path) -> onnx.ModelProto:
    """Return the graph of `forward_inference`, whose initialisers are byte ranges of `checkpoint`.

    The network must have no batch normalisation, which the exporter would fold into the kernels.
    """
    network, metadata = load_checkpoint(checkpoint)
    model = trace_network(network, coarse_distances=True)
    with checkpoint.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")))
        data_offset = file.tell()
    for tensor in model.graph.initializer:
        name = tensor.name
        if entry := header.get(name.removeprefix("network.")):
            start, stop = entry["data_offsets"]
            tensor.ClearField("raw_data")
            tensor.name = f"{name}.stored"
            tensor.data_type = _DATA_TYPES[entry["dtype"]]
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": checkpoint.name,
                "offset": data_offset + start,
                "length": stop - start,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    helper.set_model_props(model, metadata.to_metadata())
    return model
