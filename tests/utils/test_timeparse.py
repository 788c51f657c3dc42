from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import NarratorError
from agent.utils.timeparse import extract_time_range, parse_time_range, parse_time_zone

ZONE = ZoneInfo("America/New_York")
NOW = datetime(2026, 3, 4, 12, tzinfo=ZONE).astimezone(UTC)  # A Wednesday.


def format_bound(bound):
    return bound and bound.astimezone(ZONE).strftime("%Y-%m-%d %H:%M").removeprefix("2026-").removesuffix(" 00:00")


@pytest.mark.parametrize(
    ("phrase", "since", "until"),
    [
        ("120m", "03-04 10:00", "03-04 10:00"),
        ("1.5 h", "03-04 10:30", "03-04 10:30"),
        ("5 mins ago", "03-04 11:55", "03-04 11:55"),
        ("7d", "02-25 12:00", "02-25 12:00"),
        ("two months ago", "01-04 12:00", "01-04 12:00"),
        ("9:30", "03-04 09:30", "03-04 09:30"),
        ("yesterday 9pm", "03-03 21:00", "03-03 21:00"),
        ("2026-01-31 9:30", "01-31 09:30", "01-31 09:30"),
        ("2026-01-31 09:30 PM", "01-31 21:30", "01-31 21:30"),
        ("2026-01-31T10:00:00.000Z", "01-31 05:00", "01-31 05:00"),
        ("2026-01-31 10:00+01:00", "01-31 04:00", "01-31 04:00"),
        ("2026-01-30", "01-30", "01-31"),
        (" Today ", "03-04", "03-05"),
        ("monday", "03-02", "03-03"),
        ("January 5", "01-05", "01-06"),
        ("24 Dec", "2025-12-24", "2025-12-25"),
        ("february", "02-01", "03-01"),
        ("last month", "02-01", "03-01"),
    ],
)
def test_parse_time_range_resolves_each_bound(phrase, since, until):
    assert format_bound(parse_time_range(phrase, None, NOW, ZONE).since) == since
    assert format_bound(parse_time_range(None, phrase, NOW, ZONE).until) == until


def test_parse_time_range_keeps_fractions_and_defaults_to_system_zone():
    now = datetime(2027, 1, 31, 12).astimezone()
    assert parse_time_range("9:30:06.094", "now", now) == (now - timedelta(minutes=150, seconds=-6.094), now)


def test_day_follows_daylight_saving_time():
    since, until = parse_time_range("2026-03-08", "2026-03-08", NOW, ZONE)
    assert until - since == timedelta(hours=23)


@pytest.mark.parametrize("phrase", ["soon", "", "15", "25:00", "2026-13-01", "January 45", "1/5/2026", "999999999d"])
def test_parse_time_range_error_names_key(phrase):
    with pytest.raises(NarratorError, match="given as --since"):
        parse_time_range(phrase, None, NOW)
    with pytest.raises(NarratorError, match="given as until"):
        parse_time_range(None, phrase, NOW, key_prefix="")


def test_parse_time_range_rejects_empty_range():
    with pytest.raises(NarratorError, match="--since is not before --until"):
        parse_time_range("today", "monday", NOW)


@pytest.mark.parametrize(
    ("phrase", "since", "until"),
    [
        ("last night", "03-03 18:00", "03-04 06:00"),
        ("on Monday morning", "03-02", "03-02 12:00"),
        ("last Wednesday", "02-25", "02-26"),
        ("the day before yesterday", "03-02", "03-03"),
        ("10 minutes ago", "03-04 11:48", "03-04 11:52"),
        ("5 mins ago", "03-04 11:54", "03-04 11:56"),
        ("2 days ago", "03-02", "03-03"),
        ("in the last 2 hours", "03-04 10:00", "03-04 12:00"),
        ("in the last week", "02-25 12:00", "03-04 12:00"),
        ("last week", "02-23", "03-02"),
        ("last weekend", "02-28", "03-02"),
        ("this week", "03-02", "03-09"),
        ("last month", "02-01", "03-01"),
        ("in January", "01-01", "02-01"),
        ("in 2025", "2025-01-01", "01-01"),
        ("on January 5", "01-05", "01-06"),
        ("on the 5th of January, 2025", "2025-01-05", "2025-01-06"),
        ("at 9:30", "03-04 09:29", "03-04 09:31"),
        ("yesterday at 7 in the evening", "03-03 18:45", "03-03 19:15"),
        ("between 9:29 and 9:30", "03-04 09:29", "03-04 09:30"),
        ("yesterday between 2 and 3 pm", "03-03 14:00", "03-03 15:00"),
        ("from 9:00 to 10:00 on Monday", "03-02 09:00", "03-02 10:00"),
        ("from 11 to 1", "03-04 11:00", "03-04 13:00"),
        ("from Monday to Tuesday", "03-02", "03-04"),
        ("since Monday", "03-02", None),
        ("before Monday", None, "03-02"),
        ("after 9pm yesterday", "03-03 21:00", "03-04"),
    ],
)
def test_extract_time_range_applies_phrase(phrase, since, until):
    text, time_range = extract_time_range(f"drill {phrase}?", NOW, ZONE)
    assert (text.strip(" ?"), *map(format_bound, time_range)) == ("drill", since, until)


@pytest.mark.parametrize(
    "text", ["may i use the second drill", "bake at 90 degrees", "my morning coffee", "when did i last cut 5 m of rope"]
)
def test_extract_time_range_leaves_other_text(text):
    assert extract_time_range(text, NOW) == (text, (None, None))


@pytest.mark.parametrize("phrase", ["tomorrow", "ages ago", "on 1/5/2026", "at 25:00", "today or on monday"])
def test_extract_time_range_rejects_unsupported_time(phrase):
    with pytest.raises(NarratorError, match="in the text"):
        extract_time_range(f"drill {phrase}", NOW)


def test_time_of_day_uses_default_day():
    assert format_bound(extract_time_range("after 9:30", NOW, ZONE, date(2026, 1, 5))[1].since) == "01-05 09:30"


TIME_WORDS = "at on in the last this between and to since ago now 0 5 31 2026 9:30 pm h months may monday night today"


@given(st.lists(st.sampled_from(TIME_WORDS.split()), max_size=7).map(" ".join))
def test_any_text_gives_ordered_range_or_narrator_error(text):
    with suppress(NarratorError):
        since, until = extract_time_range(text, NOW, ZONE)[1]
        assert not (since and until) or since <= until
    with suppress(NarratorError):
        assert parse_time_range(text, None, NOW, ZONE).since < NOW


@pytest.mark.parametrize("name", ["Mars/Olympus", "", "../zone", "Europe"])
def test_parse_time_zone_rejects_unknown_name(name):
    with pytest.raises(NarratorError, match="time_zone"):
        parse_time_zone(name)
