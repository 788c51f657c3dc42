from dataclasses import replace

import numpy as np
import pytest

from agent.model.calibration import NoveltyCalibration
from agent.upgrade.detection import AMBIGUOUS_EVIDENCE, WINDOW_CLIPS, NovelFrame, NoveltyWindow


def make_frame(scene, sharpness=1.0):
    return NovelFrame(np.eye(8, dtype=np.float32)[[scene, scene]], f"{scene} {sharpness}".encode(), sharpness)


@pytest.mark.parametrize(
    ("scenes", "expected_index"),
    [("11111", 4), ("11.2111", 6), ("..1111.....1111.....", None), ("1234567123456712345671", None)],
)
def test_window_detects_only_a_persistent_scene(scenes, expected_index):
    """Each digit is a novel clip of that scene, and each dot is a clip that the vocabulary covers."""
    window, detections = NoveltyWindow(NoveltyCalibration()), []
    for index, scene in enumerate(scenes):
        window.add(None if scene == "." else make_frame(int(scene)))
        if window.detect_new_scene():
            detections.append(index)
        assert window.pending_clip_count <= WINDOW_CLIPS
    assert min(detections, default=None) == expected_index


def test_window_needs_more_ambiguous_clips_than_uncovered_ones():
    window, detections = NoveltyWindow(NoveltyCalibration()), []
    for _ in range(7):
        window.add(replace(make_frame(1), evidence=AMBIGUOUS_EVIDENCE))
        detections.append(window.detect_new_scene() is not None)
    assert detections == [False] * 6 + [True]


def test_window_returns_the_clusters_sharpest_frame_and_counts_pending_clips():
    window = NoveltyWindow(NoveltyCalibration())
    window.add(None)
    assert window.pending_clip_count == 0
    for scene, sharpness in [(1, 1), (1, 3), (2, 9), (1, 2), (1, 1), (1, 1)]:
        window.add(make_frame(scene, sharpness))
    assert window.pending_clip_count == 6
    assert window.detect_new_scene().jpeg == b"1 3"
