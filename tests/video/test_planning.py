"""The pure decisions, without a video."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwen_vl_safe import Options
from qwen_vl_safe._loader.making import current_rules
from qwen_vl_safe._request.requests import parse
from qwen_vl_safe._video.pyav.layout import DecodeRun, PacketTable, lay_out
from qwen_vl_safe._video.sampling import sample_evenly

OPEN_GOPS = [0, 3, 1, 2, 6, 4, 5, 9, 7, 8]  # I P B B | I B B P B B, as stored


def layout(pts, keys, broken=(), holes=(), **more):
    count = len(pts)
    numbers, ones = np.arange(count), np.ones(count, np.int64)
    masks = [np.isin(numbers, marked) for marked in (keys, (), broken, holes)]
    return lay_out(
        PacketTable((1, 25), np.array(pts), numbers - 1, ones, ones, numbers, *masks, 25.0, **more)
    )


def test_each_run_stops_at_its_last_wanted_packet():
    plain = layout(range(100), range(0, 100, 10))
    assert plain.runs([3, 7, 50, 99]) == [
        DecodeRun(0, 7, {3: 3, 7: 7}),
        DecodeRun(50, 50, {50: 50}),
        DecodeRun(90, 99, {99: 99}),
    ]


def test_timestamps_in_doubt_make_a_run_go_on_but_not_past_a_keyframe():
    doubted = layout(range(30), range(0, 30, 10), may_reorder=True)
    assert [doubted.runs([frame])[0].stop for frame in (0, 7, 8, 9, 10, 29)] == [2, 9, 9, 9, 12, 29]
    assert doubted.runs([9, 10]) == [DecodeRun(0, 9, {9: 9}), DecodeRun(10, 12, {10: 10})]
    all_called_keyframes = layout(range(30), range(30), may_reorder=True)
    assert all_called_keyframes.runs([9]) == [DecodeRun(9, 11, {9: 9})]


def test_leading_frames_start_at_the_previous_keyframe():
    groups = layout(OPEN_GOPS, [0, 4])
    assert groups.runs([7]) == [DecodeRun(4, 8, {8: 7})]
    assert groups.runs([4, 7]) == [DecodeRun(0, 8, {5: 4, 8: 7})]


def test_damage_spoils_what_depends_on_it():
    assert np.flatnonzero(layout(OPEN_GOPS, [0, 4], broken=[1]).timeline.lost).tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_gap_is_a_hole_only_beside_missing_bytes():
    pts = [*range(20), *range(30, 50)]
    assert not layout(pts, [0, 20]).timeline.lost.any()
    timeline = layout(pts, [0, 20], holes=[20]).timeline
    assert len(timeline) == 50 and np.flatnonzero(timeline.lost).tolist() == list(range(19, 30))


def test_duplicate_timestamps_rule_seeking_out():
    assert not layout([0, 0, 2, 2], [0, 2]).seekable


@pytest.mark.parametrize(("total", "count"), [(100_001, 64), (199_999, 768)])
def test_indices_are_spaced_in_float32(total, count):
    import torch

    timeline = layout(range(total), [0]).timeline
    indices = sample_evenly(
        timeline,
        parse({"video": "a", "nframes": count}, "video"),
        current_rules(),
        Options(),
    ).indices
    assert indices == torch.linspace(0, total - 1, count).round().long().tolist()


@given(st.integers(1, 120), st.floats(0, 9), st.integers(1, 40), st.floats(0, 4), st.floats(8, 16))
def test_tolerance_keeps_its_promises(interval, tolerance, pairs, start, end):
    timeline = layout(range(400), range(0, 400, interval)).timeline
    request, rules = (
        parse(
            {"video": "a", "nframes": 2 * pairs, "video_start": start, "video_end": end}, "video"
        ),
        current_rules(),
    )
    exact = sample_evenly(timeline, request, rules, Options()).indices
    moved = sample_evenly(timeline, request, rules, Options(frame_tolerance_s=tolerance)).indices
    assert (
        all(a < b for a, b in pairwise(moved)) and exact[0] <= moved[0] and moved[-1] <= exact[-1]
    )
    assert np.abs(np.array(moved) - exact).max() / 25 <= tolerance + 1e-9
