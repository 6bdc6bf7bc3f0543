"""PyTorch functions and networks to ONNX graphs, through `torch.export`."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
import torch.fx.config
from torch import Tensor, nn

from unitbox.detection.landmarks import CROP_SIZE
from unitbox.networks.base import Network, to_export_outputs

OPSET_VERSION = 18


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any], network: Network | None) -> None:
        super().__init__()
        self.function = function
        self.network = network

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence the exporter and the quantiser, whose warnings concern their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _disable_stack_traces() -> Iterator[None]:
    """Recording a stack trace for each node slows tracing, and `trace_function` discards them."""
    previous = getattr(torch.fx.config, "do_not_emit_stack_traces", False)  # Older releases lack the option.
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = previous


def trace_function(
    function: Callable[..., Any],
    inputs: Mapping[str, tuple[Tensor, Mapping[int, str]]],
    output_names: Sequence[str] | None = None,
    network: Network | None = None,
) -> onnx.ModelProto:
    """Trace `function`. `inputs` maps each name to an example and its dynamic axes.

    The parameters of `network` become initialisers named `network.<key of the state dict>`.
    """
    with suppress_warnings(), _disable_stack_traces():
        program = torch.onnx.export(
            _FunctionModule(function, network).eval(),
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(tuple(dict(axes) for _, axes in inputs.values()),),
            opset_version=OPSET_VERSION,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
    model = program.model_proto  # type: ignore[union-attr]
    graph = model.graph
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # They hold stack traces, with paths of the exporting machine.
    return model


def trace_network(network: Network, coarse_distances: bool = False) -> onnx.ModelProto:
    """Return the float32 graph of `network`; of its `forward_inference` if `coarse_distances` is true."""
    network = network.fuse_layers()  # Batch normalisation is slow to trace.
    forward = network.forward_inference if coarse_distances else network.forward
    is_detector = network.stride > 0
    example = torch.zeros(2, 3, *((133, 199) if is_detector else (CROP_SIZE, CROP_SIZE)))
    with torch.no_grad():
        output_names = list(to_export_outputs(forward(example[:1, :, :CROP_SIZE, :CROP_SIZE])))
    model = trace_function(
        lambda images: tuple(to_export_outputs(forward(images)).values()),
        {"images": (example, {0: "batch", 2: "height", 3: "width"} if is_detector else {0: "batch"})},
        output_names,
        network,
    )
    if is_detector:
        for output in model.graph.output:
            prefix = "coarse_" if coarse_distances and output.name == "distances_tblr" else ""
            for dimension, name in zip(output.type.tensor_type.shape.dim[2:], ("rows", "columns"), strict=True):
                dimension.dim_param = prefix + name
    return model
