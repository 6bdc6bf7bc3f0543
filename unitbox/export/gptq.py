"""Kernels rounded to 7 bits so that their outputs change least.

Each weight's rounding error is propagated to the weights not yet rounded, as in GPTQ (Frantar and others, 2023), and
the bias corrects the remaining error of the mean.
"""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from unitbox.detection.backends.runtime import open_session
from unitbox.media.resizing import to_nchw_float

_MAX_LEVEL = 64  # On each side of zero, as in ONNX Runtime's quantiser with `reduce_range`.
_PATCHES_PER_BATCH = 1500
_MAX_BATCHES = 8
_DAMPING = 0.03
_MAX_FAN_IN = 1200  # Error propagation takes time cubic in the fan-in.


def round_weights_gptq(
    model: onnx.ModelProto, convolutions: Sequence[onnx.NodeProto], batches: Sequence[np.ndarray]
) -> None:
    """Round the kernels of `convolutions` in place, given calibration `batches` (n, h, w, 3)."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    # The correction needs a bias that only this node reads.
    inputs = [name for node in model.graph.node for name in node.input]
    convolutions = [node for node in convolutions if len(node.input) == 3 and inputs.count(node.input[2]) == 1]
    samples = _sample_patches(model, convolutions, batches[:: -(-len(batches) // _MAX_BATCHES)])
    for node, parts in zip(convolutions, zip(*samples, strict=True), strict=True):
        kernel, bias = (torch.tensor(numpy_helper.to_array(tensors[name])) for name in node.input[1:])
        weights = kernel.flatten(1)
        patches = torch.cat(parts).unflatten(1, (-1, weights.shape[1])).transpose(0, 1)  # (groups, n, inputs)
        grouped = weights.unflatten(0, (len(patches), -1))
        mean = patches.mean(dim=1, keepdim=True)
        rounded = _round_weights(grouped, patches - mean)
        bias += ((grouped - rounded) * mean).sum(dim=2).flatten()
        for name, values in zip(node.input[1:], (rounded.reshape(kernel.shape), bias), strict=True):
            tensors[name].CopyFrom(numpy_helper.from_array(values.numpy(), name))


def _round_weights(weights: Tensor, patches: Tensor) -> Tensor:
    """Return `weights` (groups, outputs, inputs) on their grid, for zero-mean `patches` (groups, n, inputs)."""
    max_magnitudes, max_indices = weights.abs().max(dim=2)
    step = max_magnitudes.clamp(min=1e-12) / _MAX_LEVEL
    if weights.shape[2] > _MAX_FAN_IN:
        return (weights / step[..., None]).round() * step[..., None]
    covariance = patches.mT @ patches
    damping = _DAMPING * covariance.diagonal(dim1=1, dim2=2).mean(dim=1) + 1e-6
    inverse = torch.linalg.inv(covariance.double() + damping[:, None, None] * torch.eye(weights.shape[2]))
    cholesky = torch.linalg.cholesky(inverse, upper=True).float()
    return torch.from_numpy(_propagate_errors(weights.numpy(), cholesky.numpy(), step.numpy(), max_indices.numpy()))


def _propagate_errors(
    weights: np.ndarray, cholesky: np.ndarray, step: np.ndarray, max_indices: np.ndarray
) -> np.ndarray:
    """Round `weights` (groups, outputs, inputs) input by input. NumPy has less overhead per call than PyTorch."""
    columns = weights.transpose(2, 0, 1).copy()  # The inputs that remain are then contiguous.
    extremes = np.sign(columns) * _MAX_LEVEL
    for index, column in enumerate(columns):
        levels = (column / step).round().clip(-_MAX_LEVEL, _MAX_LEVEL)
        # The largest weight is unchanged, because the quantiser derives the scale from it.
        value = np.where(max_indices == index, extremes[index], levels) * step
        error = (column - value) / cholesky[:, index, index, None]
        columns[index + 1 :] -= error * cholesky[:, index, index + 1 :].T[..., None]
        column[:] = value
    return columns.transpose(1, 2, 0).copy()


def _sample_patches(
    model: onnx.ModelProto, convolutions: Sequence[onnx.NodeProto], batches: Sequence[np.ndarray]
) -> Iterator[list[Tensor]]:
    """For each batch, yield a random sample (n, values) of each convolution's input patches."""
    probe = copy.deepcopy(model)
    names = sorted({node.input[0] for node in convolutions})
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    session = open_session(probe.SerializeToString(), 1)
    generator = torch.Generator().manual_seed(0)
    for pixels in batches:
        features = dict(zip(names, session.run(names, {"images": to_nchw_float(pixels)}), strict=True))
        parts = []
        for node in convolutions:
            kernel_height, kernel_width = shapes[node.input[1]][2:]
            top, left, bottom, right = helper.get_node_attr_value(node, "pads")
            planes = features[node.input[0]].swapaxes(0, 1)
            if top or left or bottom or right:
                planes = np.pad(planes, [(0, 0), (0, 0), (top, bottom), (left, right)])
            channel_count, image_count, height, width = planes.shape
            images, rows, columns = (
                torch.randint(count, [_PATCHES_PER_BATCH], generator=generator).numpy()
                for count in (image_count, height - kernel_height + 1, width - kernel_width + 1)
            )
            offsets = np.add.outer(np.arange(kernel_height) * width, np.arange(kernel_width))
            indices = np.add.outer(offsets, (images * height + rows) * width + columns)
            # Gathering channel by channel stays in the CPU cache, unlike gathering patch by patch.
            values = planes.reshape(channel_count, -1).take(indices, axis=1)
            parts.append(torch.from_numpy(values.reshape(-1, _PATCHES_PER_BATCH)).T)
        yield parts
