import numpy as np
import pytest

from agent.media.frames import Frame
from agent.media.motion import IdleDetector
from agent.media.quality import compute_thumbnail
from tests.support.media import load_photograph

ROOM = load_photograph("motorcycle_left.png").astype(np.float32)


def find_idle_seconds(images, idle_seconds=5):
    detector = IdleDetector(idle_seconds)
    frames = (Frame.from_rgb(image.clip(0, 255).astype(np.uint8)) for image in images)
    thumbnails = (compute_thumbnail(frame.to_rgb(224, 224)) for frame in frames)
    return [second for second, thumbnail in enumerate(thumbnails) if detector.update(thumbnail, second)]


def add_clock(second):
    image = ROOM.copy()
    image[4:14, 4:24] = 255 * (second % 2)
    return image


@pytest.mark.parametrize(
    "make_image",
    [
        lambda second: ROOM + np.random.default_rng(second).normal(0, 15, ROOM.shape),
        lambda second: ROOM * (1 - 0.1 * (second % 2)),
        add_clock,
    ],
    ids=["sensor noise", "exposure flicker", "burnt-in clock"],
)
def test_static_scene_becomes_idle(make_image):
    assert find_idle_seconds(map(make_image, range(8))) == [5, 6, 7]


def test_sway_of_two_pixels_is_never_idle():
    assert find_idle_seconds(np.roll(ROOM, 2 * (second % 2), axis=1) for second in range(12)) == []


def test_motion_ends_idleness_and_restarts_the_timeout():
    assert find_idle_seconds([ROOM] * 7 + [ROOM[::-1]] * 6) == [5, 6, 12]


def test_zero_disables_idle_detection():
    assert find_idle_seconds([ROOM] * 8, idle_seconds=0) == []


def test_motion_is_detected_after_a_black_frame():
    detector, thumbnails = IdleDetector(20), np.random.default_rng(0).uniform(0, 255, (40, 28, 28))
    thumbnails[1] = 0
    assert not any(detector.update(thumbnail, second) for second, thumbnail in enumerate(thumbnails))
