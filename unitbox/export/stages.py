"""The stages of the standalone file that are traced from the shared pyramid code: planning, decoding and averaging.

A level runs on a crop: the image's `rows` and `columns` that the coarser level proposed, joined without gaps.
"""

import math
from functools import cache, partial
from itertools import islice
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from unitbox import boxes, pyramid
from unitbox.export.tracing import trace_function
from unitbox.nn.pyramid import MIN_SCORE, average_boxes, decode_level, propose_cells
from unitbox.pyramid import PyramidConfig, PyramidLevel

FIRST_LEVEL_INDEX = 7  # The coarser levels before it reduce the image up to 600 times.


def plan_levels(config: PyramidConfig, size_hw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table (n, 4) of `PyramidLevel` rows, from coarse to fine, and the start and stop of those in use."""
    height, width = size_hw.unbind()
    first_scale = pyramid.compute_first_scale(config, width * height)
    whole_levels = []
    coarser_count = torch.tensor(0)
    for level, is_coarsest in islice(
        pyramid.iterate_whole_levels(config, width, height, first_scale), FIRST_LEVEL_INDEX + 1
    ):
        max_size: Any = torch.where(is_coarsest, math.inf, level.max_size)
        whole_levels.append(level._replace(max_size=max_size))
        coarser_count = coarser_count + (~is_coarsest).long()
    levels = whole_levels[::-1] + pyramid.create_finer_levels(config, whole_levels[0], pyramid.MAX_FINER_LEVELS)
    table = torch.stack([torch.as_tensor(value, dtype=torch.float32) for level in levels for value in level])
    stop = FIRST_LEVEL_INDEX + 1 + pyramid.count_finer_levels(config, first_scale)
    return table.view(-1, 4), (FIRST_LEVEL_INDEX - coarser_count).clamp(min=0), stop


def decode_band(
    config: PyramidConfig,
    stride: int,
    has_focus: bool,
    scores: Tensor,
    distances_tblr: Tensor,
    focus: Tensor,
    level: Tensor,
    scale_hw: Tensor,
    band: Tensor,
    rows: Tensor,
    columns: Tensor,
    row_coverage: Tensor,
    column_coverage: Tensor,
    threshold: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the candidates (n, 5) of one horizontal band of a crop, and both coverages with its proposals added.

    `scale_hw` is in image pixels per level pixel. `band` holds three rows of the crop: where the network's input
    starts, and the start and stop of the cells that count. A coverage has a proposal count for each line of the image.
    """
    scale_y, scale_x = scale_hw.unbind()
    band_top, valid_top, valid_bottom = band.unbind()
    height, width = row_coverage.shape[0], column_coverage.shape[0]
    xyxy, weighted_scores, sizes = (
        values[0]
        for values in decode_level(
            scores, distances_tblr, stride, PyramidLevel._make(level.unbind()), config, (scale_x, scale_y)
        )
    )
    half_height, half_width = scale_y * (stride / 2), scale_x * (stride / 2)
    y = (torch.arange(scores.shape[2]) * 2 + 1) * half_height + band_top
    x = (torch.arange(scores.shape[3]) * 2 + 1) * half_width
    is_valid_row = (y + half_height > valid_top) & (y - half_height < valid_bottom)
    is_valid = (is_valid_row[:, None] & (x - half_width < columns.shape[0])).flatten()
    row_offsets, column_offsets = _compute_offsets(rows, height), _compute_offsets(columns, width)

    min_score = (threshold * boxes.AVERAGING_SCORE_RATIO).clamp(min=MIN_SCORE)
    cells = (is_valid & (weighted_scores >= min_score)).nonzero()[:, 0]
    left, top, right, bottom = xyxy.index_select(0, cells).unbind(1)
    tolerances = sizes.index_select(0, cells) * pyramid.EDGE_TOLERANCE
    left, right, is_whole_x = _map_intervals(left, right, tolerances * scale_x, column_offsets, width)
    top, bottom, is_whole_y = _map_intervals(
        top + band_top, bottom + band_top, tolerances * scale_y, row_offsets, height
    )
    candidates = torch.stack([left, top, right, bottom, weighted_scores.index_select(0, cells)], 1)
    candidates = candidates.index_select(0, (is_whole_x & is_whole_y).nonzero()[:, 0])

    is_proposed = propose_cells(scores, focus if has_focus else None, weighted_scores, sizes, config)
    cells = (is_valid & is_proposed).nonzero()[:, 0]
    radii = pyramid.compute_margins(sizes.index_select(0, cells), config) + stride / 2
    cell_rows = cells // scores.shape[3]
    y, x = y.index_select(0, cell_rows), x.index_select(0, cells - cell_rows * scores.shape[3])
    return (
        candidates,
        _add_coverage(row_coverage, y + _get_offsets(row_offsets[1:-1], y), radii * scale_y),
        _add_coverage(column_coverage, x + _get_offsets(column_offsets[1:-1], x), radii * scale_x),
    )


def _compute_offsets(lines: Tensor, length: int) -> Tensor:
    """Return the offset from crop to image of each of `lines`, between the offsets of the image's two borders."""
    count = lines.shape[0]
    offsets = F.pad(lines - torch.arange(count), (1, 0))
    return torch.cat([offsets, torch.full((1,), length - count)]).float()


def _get_offsets(offsets: Tensor, positions: Tensor) -> Tensor:
    return offsets.index_select(0, positions.clamp(0, offsets.shape[0] - 1).long())


def _map_intervals(
    starts: Tensor, stops: Tensor, tolerances: Tensor, offsets: Tensor, length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Map intervals from crop to image, and return which are a pixel long and not within `tolerances` of a seam."""
    start_offsets = _get_offsets(offsets, starts - tolerances + 1)
    is_contiguous = start_offsets == _get_offsets(offsets, stops + tolerances + 1)
    starts, stops = (starts + start_offsets).clamp(0, length), (stops + start_offsets).clamp(0, length)
    return starts, stops, is_contiguous & (stops - starts >= 1)


def _add_coverage(coverage: Tensor, centres: Tensor, radii: Tensor) -> Tensor:
    length = coverage.shape[0]
    edges = torch.cat([centres - radii, centres + radii]).clamp(0, length).long()
    ones = torch.ones_like(centres)
    return coverage + torch.zeros(length + 1).scatter_add(0, edges, torch.cat([ones, -ones])).cumsum(0)[:length]


def average_candidates(kept: Tensor, candidates: Tensor) -> Tensor:
    """Return the averaged boxes (m, 4) of the `kept` (m, 5) among `candidates` (n, 5)."""
    return average_boxes(kept[:, :4], kept[:, 4], candidates[:, :4], candidates[:, 4])


@cache
def trace_stages(config: PyramidConfig, stride: int, has_focus: bool) -> dict[str, onnx.ModelProto]:
    """Return the graph of each stage, by the name of its function."""
    map_axes = {2: "map_rows", 3: "map_columns"}
    decode_inputs = {
        "scores": (torch.zeros(1, 1, 7, 9), map_axes),
        "distances_tblr": (torch.zeros(1, 4, 7, 9), map_axes),
        "focus": (torch.zeros(1, 1, 7, 9), map_axes),
        "level": (torch.ones(4), {}),
        "scale_hw": (torch.ones(2), {}),
        "band": (torch.zeros(3), {}),
        "rows": (torch.arange(50), {0: "crop_height"}),
        "columns": (torch.arange(70), {0: "crop_width"}),
        "row_coverage": (torch.zeros(60), {0: "height"}),
        "column_coverage": (torch.zeros(80), {0: "width"}),
        "threshold": (torch.tensor(0.5), {}),
    }
    average_inputs = {"kept": (torch.ones(3, 5), {0: "faces"}), "candidates": (torch.ones(7, 5), {0: "cells"})}
    return {
        "plan_levels": trace_function(partial(plan_levels, config), {"size_hw": (torch.ones(2), {})}),
        "decode_band": trace_function(partial(decode_band, config, stride, has_focus), decode_inputs),
        "average_candidates": trace_function(average_candidates, average_inputs),
    }
