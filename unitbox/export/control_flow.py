# mypy: ignore-errors
"""The loops of the standalone file, which `torch.export` cannot trace: their state changes shape in each iteration.

These functions are ONNX Script: they are compiled to ONNX, never called. Each `stages` operator is a traced graph, and
has one call site, so the file holds each network once.
"""

import math

from onnx import TensorProto
from onnxscript import opset18 as op
from onnxscript import script, values

from unitbox.boxes import NMS_IOU_THRESHOLD
from unitbox.detection.landmarks import CROP_SIDES, CROP_SIZE, MAX_UPRIGHT_ROLL
from unitbox.export.stages import FIRST_LEVEL_INDEX
from unitbox.export.tracing import suppress_warnings
from unitbox.media.resizing import PADDING_MULTIPLE

DOMAIN = "unitbox"
stages = values.Opset(DOMAIN, 1)

FLOAT, INT64, UINT8 = TensorProto.FLOAT, TensorProto.INT64, TensorProto.UINT8
_BAND_PIXELS = 3e6  # A level runs in horizontal bands of this size, so that the network's memory stays bounded.
_MIN_BAND_HEIGHT = 512.0
_BAND_MARGIN = 96.0
_MAX_IOU_PAIRS = 2**20
_MIN_UPRIGHT_COSINE = math.cos(MAX_UPRIGHT_ROLL)
_CROP_SIZE = float(CROP_SIZE)
_CROP_SHAPE = [1, CROP_SIZE, CROP_SIZE, 3]
_GRID_SHAPE = [1, CROP_SIZE, CROP_SIZE, 1]
_PATCH_RADIUS = 0.75  # Of a crop's side: the patch contains the crop at any rotation.

with suppress_warnings():  # ONNX Script warns of each operator that has no schema.

    @script(stages)
    def resize_rgb(image, size_hw):
        """Halve, then interpolate, as `media.resizing.resize` does, from uint8 (h, w, 3 or 4) to (1, *size_hw, 3)."""
        batch = op.Unsqueeze(image, [0])
        shape = op.Shape(batch, start=1, end=3)
        needs_halving = op.ReduceMin(shape / size_hw, keepdims=0) >= 2
        while needs_halving:
            shape = shape / 2
            batch = op.Resize(batch, None, None, shape, mode="linear", axes=[1, 2])
            needs_halving = op.ReduceMin(shape / size_hw, keepdims=0) >= 2
        batch = op.Resize(batch, None, None, size_hw, mode="linear", axes=[1, 2])
        # The Reshape restores the rank after the loop, without which the runtime does not optimise the network.
        return op.Reshape(op.Slice(batch, [0], [3], [3]), [1, 0, 0, 3])

    @script(stages)
    def find_candidates(pixels, threshold):
        """Run the pyramid from coarse to fine, and return rows (n, 5) of left, top, right, bottom and score."""
        size_hw = op.Shape(pixels, end=2)
        float_size_hw = op.Cast(size_hw, to=FLOAT)
        levels, index, stop = stages.plan_levels(float_size_hw)
        rows = op.Range(0, size_hw[0], 1)
        columns = op.Range(0, size_hw[1], 1)
        candidates = op.ConstantOfShape([0, 5])
        has_level = index < stop
        while has_level:
            level = op.Gather(levels, index)
            scale_hw = op.Gather(level, [1, 0]) / float_size_hw
            scale_y = op.Gather(scale_hw, 0)
            crop_height = op.Cast(op.Size(rows), to=FLOAT)
            level_width = op.Cast(op.Size(columns), to=FLOAT) * op.Gather(scale_hw, 1)
            band_height = op.Max(op.Div(_BAND_PIXELS, level_width), _MIN_BAND_HEIGHT) / scale_y
            margin = op.Div(_BAND_MARGIN, scale_y)
            # A level before the first proposes every line.
            initial_coverage = op.Cast(index < FIRST_LEVEL_INDEX, to=FLOAT)
            row_coverage = op.Expand(initial_coverage, op.Shape(pixels, end=1))
            column_coverage = op.Expand(initial_coverage, op.Shape(pixels, start=1, end=2))
            for band_index in range(op.Cast(op.Ceil(crop_height / band_height), to=INT64)):
                valid_top = op.Unsqueeze(op.Cast(band_index, to=FLOAT) * band_height, [0])
                valid_bottom = op.Min(valid_top + band_height, crop_height)
                band_top = op.Floor(op.Relu(valid_top - margin))
                band_rows = op.Slice(rows, op.Cast(band_top, to=INT64), op.Cast(valid_bottom + margin, to=INT64))
                crop = op.Gather(pixels, band_rows)
                if op.Size(columns) < size_hw[1]:
                    crop = op.Gather(crop, columns, axis=1)
                crop_hw = op.Cast(op.Shape(crop, end=2), to=FLOAT)
                resized_hw = op.Max(op.Round(crop_hw * scale_hw), 1.0)
                input_hw = op.Cast(resized_hw, to=INT64)
                padding = op.Concat([0, 0], op.Mod(-input_hw, PADDING_MULTIPLE), axis=0)
                scores, distances, focus = stages.run_detector(
                    op.Pad(resize_rgb(crop, input_hw), padding, None, [1, 2])
                )
                band = op.Concat(band_top, valid_top, valid_bottom, axis=0)
                band_candidates, row_coverage, column_coverage = stages.decode_band(
                    scores,
                    distances,
                    focus,
                    level,
                    crop_hw / resized_hw,
                    band,
                    rows,
                    columns,
                    row_coverage,
                    column_coverage,
                    threshold,
                )
                candidates = op.Concat(candidates, band_candidates, axis=0)
            rows = op.Squeeze(op.NonZero(row_coverage), [0])
            columns = op.Squeeze(op.NonZero(column_coverage), [0])
            index = index + 1
            has_level = op.And(index < stop, op.Size(rows) * op.Size(columns) > 0)
        return candidates

    @script(stages)
    def detect_faces(pixels, threshold):
        """Return the boxes (n, 4) and scores (n,) after NMS with box averaging."""
        candidates = op.Reshape(find_candidates(pixels, threshold), [-1, 5])
        candidate_count = op.Shape(candidates, end=1)
        selected = op.NonMaxSuppression(
            op.Unsqueeze(op.Slice(candidates, [0], [4], [1]), [0]),
            op.Unsqueeze(op.Gather(candidates, 4, axis=1), [0, 1]),
            candidate_count,
            NMS_IOU_THRESHOLD,
            threshold,
        )
        kept = op.Gather(candidates, op.Gather(selected, 2, axis=1))
        chunk_size = op.Div(_MAX_IOU_PAIRS, candidate_count + 1) + 1
        boxes = op.ConstantOfShape([0, 4])
        for chunk_index in range(op.Squeeze((op.Shape(kept, end=1) + chunk_size - 1) / chunk_size)):
            chunk = op.Slice(kept, chunk_index * chunk_size, (chunk_index + 1) * chunk_size)
            boxes = op.Concat(boxes, stages.average_candidates(chunk, candidates), axis=0)
        return boxes, op.Gather(kept, 4, axis=1)

    @script(stages)
    def locate_landmarks(pixels, boxes):
        """Return the points (n, 5, 2). As in `detection.landmarks`, a face far from upright gets a second pass."""
        size_xy = op.Cast(op.Gather(op.Shape(pixels), [1, 0]), to=FLOAT)
        landmarks = op.ConstantOfShape([0, 5, 2])
        offsets = (op.Range(0.0, _CROP_SIZE, 1.0) + 0.5) / _CROP_SIZE - 0.5
        grid_x = op.Expand(op.Reshape(offsets, [1, 1, -1, 1]), _GRID_SHAPE)
        grid = op.Concat(grid_x, op.Transpose(grid_x, perm=[0, 2, 1, 3]), axis=3)
        for face_index in range(op.Gather(op.Shape(boxes), 0)):
            top_left, bottom_right = op.Split(op.Gather(boxes, face_index), num_outputs=2)
            centre = (top_left + bottom_right) / 2.0
            side = op.ReduceMax(bottom_right - top_left) * CROP_SIDES
            patch_start = op.Floor(op.Relu(centre - side * _PATCH_RADIUS))
            patch_size = op.Ceil(op.Min(centre + side * _PATCH_RADIUS, size_xy)) - patch_start
            patch = op.Slice(
                pixels, op.Cast(patch_start, to=INT64), op.Cast(patch_start + patch_size, to=INT64), [1, 0]
            )
            resized_xy = op.Cast(op.Ceil(patch_size * op.Min(op.Div(_CROP_SIZE, side), 1.0)), to=INT64)
            planes = op.Cast(
                op.Transpose(resize_rgb(patch, op.Gather(resized_xy, [1, 0])), perm=[0, 3, 1, 2]), to=FLOAT
            )
            down = op.Constant(value_floats=[0.0, 1.0])  # The unit vector from the eyes to the mouth.
            points = op.ConstantOfShape([1, 5, 2])
            pass_count = op.Constant(value_int=0)
            needs_pass = pass_count < 1
            while needs_pass:
                right = op.Gather(down, [1, 0]) * op.Constant(value_floats=[1.0, -1.0])
                axes = op.Reshape(op.Concat(right, down, axis=0), [2, 2]) * side
                samples = op.MatMul(grid, axes * 2.0 / patch_size) + ((centre - patch_start) * 2.0 / patch_size - 1.0)
                crop = op.Cast(op.GridSample(planes, samples) + 0.5, to=UINT8)
                crop = op.Reshape(op.Transpose(crop, perm=[0, 2, 3, 1]), _CROP_SHAPE)
                points = op.MatMul(stages.run_landmarks(crop) / _CROP_SIZE - 0.5, axes) + centre
                down = op.Squeeze(op.MatMul(op.Constant(value_floats=[-1.0, -1.0, 0.0, 1.0, 1.0]), points))
                down = down / op.ReduceL2(down)
                pass_count = pass_count + 1
                needs_pass = op.And(pass_count < 2, op.Gather(down, 1) < _MIN_UPRIGHT_COSINE)
            landmarks = op.Concat(landmarks, points, axis=0)
        return landmarks
