import time
from datetime import datetime

import pytest

from agent.media.metadata import VideoMetadata
from agent.sources.filming_time import TimeSource, find_filming_time

NOW = datetime.fromisoformat("2027-01-08T12:00Z").timestamp()
MODIFICATION_TIME = datetime.fromisoformat("2026-12-24T18:01Z").timestamp()
TAG = {"creation_time": "2026-07-05T14:00:00.000000Z"}
GOPRO = TAG | {"handler_name": "\tGoPro H.265"}


@pytest.fixture(autouse=True)
def _berlin_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("tags", "name", "clock", "expected", "source"),
    [
        (TAG, "20200101_101010.mp4", "auto", "2026-07-05T14:00Z", "TAG"),
        (TAG, "a.mp4", "local", "2026-07-05T12:00Z", "LOCAL_TAG"),
        (GOPRO, "a.mp4", "auto", "2026-07-05T12:00Z", "LOCAL_TAG"),
        (GOPRO | {"timecode": "13:59:20:12"}, "a.mp4", "auto", "2026-07-05T12:00Z", "LOCAL_TAG"),
        (GOPRO | {"timecode": "14:08:51:00"}, "a.mp4", "auto", "2026-07-05T12:00Z", "LOCAL_TAG"),
        (GOPRO | {"timecode": "15:59:20;12"}, "a.mp4", "auto", "2026-07-05T14:00Z", "TAG"),
        (GOPRO, "a.mp4", "utc", "2026-07-05T14:00Z", "TAG"),
        (
            TAG | {"com.apple.quicktime.creationdate": "2026-07-01T09:00:00-0600"},
            "a",
            "auto",
            "2026-07-01T15:00Z",
            "TAG",
        ),
        (TAG | {"com.android.version": "15"}, "a.mp4", "auto", "2026-07-05T13:59Z", "TAG"),
        ({"creation_time": "2026-01-05 14:00:00"}, "a.avi", "auto", "2026-01-05T13:00Z", "LOCAL_TAG"),
        ({"creation_time": "2020-01-01T00:00:00Z"}, "a.mp4", "auto", "2020-01-01T00:00Z", "TAG"),
        ({"creation_time": "2015-01-01T00:03:00Z"}, "a.mp4", "utc", "2015-01-01T00:03Z", "TAG"),
        ({}, "VID_20260705_140000.mp4", "auto", "2026-07-05T12:00Z", "FILE_NAME"),
        ({}, "Video 2026-07-05 at 14.00.00.mp4", "auto", "2026-07-05T12:00Z", "FILE_NAME"),
        ({}, "PXL_20260705_140000123.mp4", "auto", "2026-07-05T14:00Z", "FILE_NAME"),
        ({}, "20261345_140000.mp4", "auto", "2026-12-24T18:00Z", "MODIFICATION_TIME"),
        ({"creation_time": "yesterday"}, "a.mp4", "auto", "2026-12-24T18:00Z", "MODIFICATION_TIME"),
        ({"creation_time": "0001-01-01T00:00:00"}, "a.mp4", "auto", "2026-12-24T18:00Z", "MODIFICATION_TIME"),
    ],
)
def test_find_filming_time_reads_camera_conventions(tags, name, clock, expected, source):
    result = find_filming_time(VideoMetadata(60, "", tags), name, MODIFICATION_TIME, clock, NOW)
    assert (result.start, result.source) == (datetime.fromisoformat(expected).timestamp(), TimeSource[source])


@pytest.mark.parametrize("date", ["1904-01-01", "1970-01-01", "2000-03-01", "2015-01-01", "2016-01-03", "2036-01-01"])
def test_find_filming_time_ignores_unset_clock(date):
    metadata = VideoMetadata(60, "", GOPRO | {"creation_time": f"{date}T00:00:07Z"})
    result = find_filming_time(metadata, "a.mp4", MODIFICATION_TIME, "auto", NOW)
    assert (result.start, result.source) == (MODIFICATION_TIME - 60, TimeSource.UNSET_CLOCK)
