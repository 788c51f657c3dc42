"""When a video file was filmed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum

from agent.config.capture import CameraClock
from agent.media.metadata import VideoMetadata

_DAY_SECONDS = 86_400
_MIN_YEAR = 2005
_LAST_FACTORY_YEAR = 2016
_ZONE_STEP_SECONDS = 900
_TIMECODE_TOLERANCE_SECONDS = 120
_NAME_TIME = re.compile(r"(?<!\d)(20\d\d)[-_.]?(\d\d)[-_.]?(\d\d)\D{0,4}(\d\d)[-_.:h]?(\d\d)[-_.:m]?(\d\d)")


class TimeSource(Enum):
    """Each value says what was assumed."""

    TAG = ""
    LOCAL_TAG = "its camera's clock is assumed to be in this machine's time zone"
    FILE_NAME = "it has no filming time, so the time in its name is assumed"
    MODIFICATION_TIME = "it has no filming time, so it is assumed to end by its modification time"
    UNSET_CLOCK = "its camera's clock was not set, so it is assumed to end by its modification time"


@dataclass(frozen=True, slots=True)
class FilmingTime:
    start: float
    """The Unix time of the first frame."""
    source: TimeSource

    @property
    def is_estimated(self) -> bool:
        """Whether it comes from the modification time, which copying the file may have replaced."""
        return self.source in (TimeSource.MODIFICATION_TIME, TimeSource.UNSET_CLOCK)


def find_filming_time(
    metadata: VideoMetadata, file_name: str, modification_time: float, clock: CameraClock, now: float
) -> FilmingTime:
    """Return the first plausible time among the tags, the file's name and its modification time."""
    tagged_time = _read_tagged_time(metadata, clock)
    if tagged_time and _is_plausible(tagged_time.start, now, trust_clock=clock != "auto"):
        return tagged_time
    if (start := _parse_file_name(file_name)) and _is_plausible(start, now, trust_clock=clock != "auto"):
        return FilmingTime(start, TimeSource.FILE_NAME)
    source = TimeSource.UNSET_CLOCK if tagged_time else TimeSource.MODIFICATION_TIME
    return FilmingTime(modification_time - metadata.duration, source)


def _read_tagged_time(metadata: VideoMetadata, clock: CameraClock) -> FilmingTime | None:
    tags = metadata.tags
    # Apple's tag has a UTC offset and survives an export, which rewrites creation_time.
    if apple_time := _parse_tag(tags.get("com.apple.quicktime.creationdate", "")):
        return FilmingTime(apple_time.timestamp(), TimeSource.TAG)
    if not (creation_time := _parse_tag(tags.get("creation_time", ""))):
        return None
    if clock == "utc":
        creation_time = creation_time.replace(tzinfo=creation_time.tzinfo or UTC)
    elif clock == "local" or _is_gopro_local_time(tags, creation_time):
        creation_time = creation_time.replace(tzinfo=None)
    is_end_time = any(key.startswith("com.android.") for key in tags)  # Android writes the header when it stops.
    start = creation_time.timestamp() - (metadata.duration if is_end_time else 0)
    return FilmingTime(start, TimeSource.TAG if creation_time.tzinfo else TimeSource.LOCAL_TAG)


def _parse_tag(text: str) -> datetime | None:
    try:
        value = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return value if 1 < value.year < 9999 else None  # A change of zone must not overflow.


def _is_gopro_local_time(tags: Mapping[str, str], creation_time: datetime) -> bool:
    """A GoPro with no time zone setting stores local time as UTC. One with the setting stores true UTC.

    The timecode is the local time of day in both, so in the second it differs from `creation_time` by a UTC offset.
    """
    if "gopro" not in (tags.get("handler_name", "") + tags.get("encoder", "")).lower():
        return False
    if not (timecode := re.match(r"(\d\d):(\d\d):(\d\d)", tags.get("timecode", ""))):
        return True
    timecode_seconds = 3600 * int(timecode[1]) + 60 * int(timecode[2]) + int(timecode[3])
    difference = timecode_seconds - creation_time.replace(tzinfo=UTC).timestamp()
    offset = round(difference / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    return offset % _DAY_SECONDS == 0 or abs(difference - offset) > _TIMECODE_TOLERANCE_SECONDS


def _parse_file_name(file_name: str) -> float | None:
    if not (match := _NAME_TIME.search(file_name)):
        return None
    try:
        value = datetime.strptime("".join(match.groups()), "%Y%m%d%H%M%S")
    except ValueError:
        return None
    return value.replace(tzinfo=UTC if file_name.startswith("PXL_") else None).timestamp()  # Pixel phones use UTC.


def _is_plausible(unix_time: float, now: float, *, trust_clock: bool) -> bool:
    """A clock that was never set counts from an epoch, or from the first of January of the camera's model year."""
    date = datetime.fromtimestamp(unix_time + _DAY_SECONDS, UTC)  # The added day covers any time zone.
    is_factory_date = date.year <= _LAST_FACTORY_YEAR and date.month == 1 and date.day <= 8
    return trust_clock or (date.year >= _MIN_YEAR and not is_factory_date and unix_time < now + _DAY_SECONDS)
