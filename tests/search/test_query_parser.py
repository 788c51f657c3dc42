from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from agent.errors import NarratorError
from agent.journal.reader import JournalFilter
from agent.search.query_parser import apply_time_filter, parse_subject
from agent.search.words import extract_stems
from tests.support.journal_data import NOON, get_time

UTC_ZONE = ZoneInfo("UTC")


def test_extract_stems_joins_inflections_only():
    families = [
        *("tap taps tapped tapping", "tape tapes taped taping", "car cars", "care caring", "glass glasses"),
        *("fry fries fried", "dumpling dumplings", "knife knives", "eat ate eaten", "cut chopped slicing"),
    ]
    stems = [extract_stems(family) for family in families]
    assert {len(family_stems) for family_stems in stems} == {1} and len(set().union(*stems)) == len(stems)


@pytest.mark.parametrize(
    ("text", "phrase", "required_keywords"),
    [
        ("where did she put the keys?", "put keys", "keys"),
        ("did i sort the laundry?", "sort laundry", "sort laundry"),
        ("did i do any laundry?", "do laundry", "laundry"),
        ("did i take out the trash?", "take out trash", "out trash"),
        ("have i ever eaten pizza?", "eat pizza", "eaten pizza"),
        ("did i have breakfast?", "have breakfast", "breakfast"),
        ("did i go shopping?", "shop", "shopping"),
        ("did i use the saw?", "use saw", "saw"),
        ("the drill", "handle drill", "drill"),
        ("drilling", "drill", "drilling"),
    ],
)
def test_parse_subject_finds_phrase_and_keywords(text, phrase, required_keywords):
    subject = parse_subject(text)
    assert (subject.phrase, " ".join(subject.required_keywords)) == (phrase, required_keywords)


def test_time_in_text_narrows_filter():
    text, filters = apply_time_filter("drill in the last 2 hours", JournalFilter(camera="desk"), NOON)
    assert (text.strip(), filters) == ("drill", JournalFilter(get_time(-7200), NOON, "desk"))
    _, filters = apply_time_filter("drill yesterday", JournalFilter(get_time(-86_400)), NOON, UTC_ZONE)
    assert filters == JournalFilter(get_time(-86_400), get_time(-43_200))
    with pytest.raises(NarratorError, match="outside the range"):
        apply_time_filter("drill yesterday", JournalFilter(get_time(-60)), NOON, UTC_ZONE)


def test_time_of_day_falls_on_filtered_day():
    day = JournalFilter(datetime(2026, 1, 5, tzinfo=UTC_ZONE), datetime(2026, 1, 6, tzinfo=UTC_ZONE))
    _, filters = apply_time_filter("between 9:29 and 9:30", day, NOON, UTC_ZONE)
    assert filters == JournalFilter(day.since.replace(hour=9, minute=29), day.since.replace(hour=9, minute=30))


def test_today_follows_time_zone():
    assert apply_time_filter("today", JournalFilter(), NOON, ZoneInfo("Asia/Tokyo"))[1].since == get_time(-21 * 3600)
