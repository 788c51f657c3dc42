"""The time grammar of `--since`, `--until` and queries. `zone` is the user's time zone; None means the system's."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dateutil import parser
from dateutil.relativedelta import relativedelta

from agent.errors import NarratorError
from agent.utils.clock import MIN_VALID_TIME

TIME_HELP = "A day, a time or how long ago: 2027-01-31, 'January 5', monday, 'yesterday 14:00', 9pm, 15m, 2h, 7d"

_UNIT_PATTERNS = {
    "seconds": "seconds?|secs?|s",
    "minutes": "minutes?|mins?|m",
    "hours": "hours?|hrs?|h",
    "days": "days?|d",
    "weeks": "weeks?|w",
    "months": "months?",
    "years": "years?",
}
_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_COUNTS = {"half an": 0.5, "a couple of": 2, "a few": 3, "few": 3, "an": 1, "a": 1} | {
    word: count for count, word in enumerate(_NUMBER_WORDS, 1)
}
_DAYS_AGO = {"day before yesterday": 2, "yesterday": 1, "today": 0}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_PERIOD_HOURS = {"morning": (0, 12), "afternoon": (12, 18), "evening": (17, 24), "night": (18, 30)}
_NAMED_CLOCK_TIMES = {"noon": "12:00", "midnight": "0:00"}
_CLOCK_TOLERANCE = timedelta(minutes=1)

_UNIT = "|".join(_UNIT_PATTERNS.values())
_COUNT = rf"\d{{1,9}}(?:\.\d+)? ?|(?:{'|'.join(_COUNTS)}) "
_DURATION = rf"(?:{_COUNT})(?:{_UNIT})"
_ROLLING = rf"(?:last|past) {_DURATION}|(?:the last|past) (?:day|week|month|year)|(?:last|past) (?:minute|hour)"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|(?:nov|dec)(?:ember)?)"
)
_MONTH_DAY = r"\d\d?(?:st|nd|rd|th)?(?!:| ?[ap]m\b)"
_WEEKDAY = f"(?:{'|'.join(_WEEKDAYS)})"
_DATE = rf"\d{{4}}-\d\d?-\d\d?|(?:{_MONTH}\.? (?:the )?{_MONTH_DAY}|{_MONTH_DAY} (?:of )?{_MONTH})\b(?:,? \d{{4}})?"
_DAYS = (
    rf"(?:{_WEEKDAY},? )?(?:{_DATE})|{'|'.join(_DAYS_AGO)}|(?:last |this )?{_WEEKDAY}"
    rf"|(?:last|this) (?:week(?:end)?|month|year)|{_MONTH} \d{{4}}|^{_MONTH}(?= *$)"
    rf"|(?:(?<=\bin )|(?<=since )|(?<=during )){_MONTH}|(?<=in )20\d\d"
)
_PERIOD = rf"(?:(?:this |last |to)|(?<=in the )|(?<=day )|(?<=at ))(?:{'|'.join(_PERIOD_HOURS)})"
_CLOCK = r"\d\d?(?::\d\d){0,2} ?[ap]\.?m\b|\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?|noon|midnight"
_TIMESTAMP = r"\d{4}-\d\d-\d\d[t ]\d\d[:\d.]*(?:z|[+-]\d\d(?::?\d\d)?)?(?![\d:.]| ?[ap]\.?m\b)"
_PREPOSITION = "(?:(?:on|at|in|during|around|over|within) )?(?:the )??"
_PART = rf"{_PREPOSITION}(?:{_DAYS}|{_PERIOD}|{_CLOCK})\b"
_PHRASE = rf"{_PREPOSITION}(?:{_TIMESTAMP}|{_DURATION} ago|{_ROLLING})\b|{_PART}(?:,? {_PART}){{0,2}}"

# An hour without minutes is a time only in context: "at 9", "between 9 and 10 pm", but not "at 9 degrees".
_BARE_HOUR = (
    r"((?:\b(?:at|around|between|from|since|after|before|until|till)|(?<=\d)(?: ?[ap]m)? (?:and|to)) \d\d?)"
    rf"(?: o'?clock|(?=\W*$| (?:and|to) \d| {_PART}))"
)
_RANGE = rf"\b(?:between |from )?({_PHRASE})(?: (?:and|to|until|till) | ?[-\u2013] ?)({_PHRASE}|now)"
_OPEN_RANGE = rf"\b(?<!the day )(since|after|before|until|till) ({_PHRASE})"
_UNSUPPORTED = (
    rf"\b(?:(?:\w+ ){{0,2}}ago|tomorrow|next (?:week|month|year|{_WEEKDAY})|\d+/\d+/\d+|\d+\.\d+\.\d+|on \d+/\d+"
    rf"|on the \d+(?:st|nd|rd|th)(?=\W*$)|(?:last|this) (?:spring|summer|autumn|fall|winter|{_MONTH})"
    rf"|(?:on|at|over) the weekend|{_PHRASE})\b"
)


class TimeRange(NamedTuple):
    """A half-open range in UTC. None is an open end."""

    since: datetime | None
    until: datetime | None


@dataclass(frozen=True, slots=True)
class _Span:
    """What a phrase covers in a query. One that names an instant covers a tolerance around it."""

    start: datetime
    end: datetime
    instant: datetime | None = None

    @property
    def lower_bound(self) -> datetime:
        return self.instant or self.start

    @property
    def upper_bound(self) -> datetime:
        return self.instant or self.end


def parse_time_zone(name: str | None) -> tzinfo | None:
    """Parse an IANA name such as "Europe/Berlin". None, the system's zone, stays None."""
    try:
        return None if name is None else ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise NarratorError(f"time_zone: {name[:80] if name else name!r} is not a name like Europe/Berlin.") from None


def parse_time_range(
    since: str | None, until: str | None, now: datetime, zone: tzinfo | None = None, *, key_prefix: str = "--"
) -> TimeRange:
    """Parse `--since` and `--until`. A day as `until` includes that day. Errors name `key_prefix` and the key."""
    start = None if since is None else _parse_bound(since, now, zone, f"{key_prefix}since").lower_bound
    end = None if until is None else _parse_bound(until, now, zone, f"{key_prefix}until").upper_bound
    # With an unset clock, stored events lie in its future.
    if start and start >= (end or now) and (end or now.timestamp() >= MIN_VALID_TIME):
        limit = f"{key_prefix}until" if end else "now"
        raise NarratorError(f"{key_prefix}since is not before {limit}, so the range is empty.")
    return TimeRange(start, end)


def extract_time_range(
    text: str, now: datetime, zone: tzinfo | None = None, default_day: date | None = None
) -> tuple[str, TimeRange]:
    """Return `text` in lower case without its time phrase, and that phrase's range.

    A time of day without a day is on `default_day`, or else today. An unsupported time raises NarratorError.
    """
    text = re.sub(_BARE_HOUR, r"\1:00", _normalize_text(text))
    match = re.search(_RANGE, text) or re.search(_OPEN_RANGE, text)
    remainder = text.replace(match[0], " ", 1) if match else text
    context = re.search(rf"\b(?:{_PHRASE})", remainder)
    remainder = remainder.replace(context[0], " ", 1) if context else remainder
    phrase = " ".join(found[0] for found in (match, context) if found)
    if unsupported := re.search(_UNSUPPORTED, remainder):
        raise NarratorError(f"Cannot apply the time {unsupported[0]!r} in the text. Give one time. {TIME_HELP}.")
    grammar = _Grammar(now, zone, default_day or now.astimezone(zone).date())
    try:
        if match:
            time_range = grammar.parse_range(match[1], match[2], context[0] if context else "")
        elif context:
            span = grammar.parse_span(context[0])
            time_range = TimeRange(span.start, span.end)
        else:
            time_range = TimeRange(None, None)
    except ValueError, OverflowError:
        raise NarratorError(f"Cannot read the time {phrase!r} in the text. {TIME_HELP}.") from None
    return remainder, time_range


def _parse_bound(text: str, now: datetime, zone: tzinfo | None, key: str) -> _Span:
    phrase = _normalize_text(text)
    try:
        if not re.fullmatch(f"now|{_DURATION}|{_PHRASE}", phrase):
            raise ValueError(phrase)
        return _Grammar(now, zone, now.astimezone(zone).date()).parse_span(phrase)
    except ValueError, OverflowError:
        raise NarratorError(f"Cannot read the time {text[:80]!r} given as {key}. {TIME_HELP}.") from None


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().replace("\u2019", "'").split())


@dataclass(frozen=True, slots=True)
class _Grammar:
    """Resolves phrases that match `_PHRASE`. An impossible date or time raises ValueError."""

    now: datetime
    zone: tzinfo | None
    default_day: date

    def parse_range(self, first: str, second: str, context: str) -> TimeRange:
        """Resolve two phrases, or a preposition and a phrase. `context` is a further phrase that names their day."""
        if context and not all(re.fullmatch(_CLOCK, part) or part.isalpha() for part in (first, second)):
            raise ValueError(context)
        if re.fullmatch("since|after|before|until|till", first):
            span = self.parse_span(f"{second} {context}")
            day = self._get_day_span(span.lower_bound)
            day_start, day_end = (day.start, day.end) if re.search(_CLOCK, second) else (None, None)
            return {
                "since": TimeRange(span.lower_bound, None),
                "after": TimeRange(span.upper_bound, day_end),
                "before": TimeRange(day_start, span.lower_bound),
            }.get(first, TimeRange(day_start, span.upper_bound))
        # A bare time of day takes the day from the other end: "from 9:00 to 10:00 yesterday".
        first_day = re.sub(_CLOCK, "", second) if re.fullmatch(_CLOCK, first) and second != "now" else ""
        second_day = re.sub(_CLOCK, "", first) if re.fullmatch(_CLOCK, second) else ""
        start = self.parse_span(f"{first} {first_day} {context}").lower_bound
        end = self.parse_span(f"{second} {second_day} {context}".strip()).upper_bound
        half_day = timedelta(hours=12)
        if re.fullmatch(r"[\d:]+", first) and re.search(r"\d ?p\.?m", second) and start + half_day < end:
            start += half_day  # "between 2 and 3 pm"
        if end <= start and re.match(_CLOCK, second):  # "from 11 to 1", or "from 23:00 to 1:00"
            end += half_day if end + half_day > start else 2 * half_day
        if end <= start:
            raise ValueError(second)
        return TimeRange(start, end)

    def parse_span(self, phrase: str) -> _Span:
        if phrase == "now":
            return _Span(self.now, self.now, self.now)
        if match := re.search(_TIMESTAMP, phrase):
            return self._get_clock_span(datetime.fromisoformat(match[0].upper()))
        if match := re.search(rf"\b(?:{_ROLLING})\b", phrase):
            return _Span(self._subtract_duration(*_parse_duration(match[0])), self.now)
        if re.fullmatch(_DURATION, phrase) or "ago" in phrase.split():
            return self._parse_elapsed(*_parse_duration(phrase))
        return self._parse_calendar(phrase)

    def _parse_elapsed(self, count: float, unit: str) -> _Span:
        instant = self._subtract_duration(count, unit)
        if unit == "days":
            day = self._get_day_span(instant)
            return _Span(day.start, day.end, instant)
        tolerance = (self.now - instant) * max(0.5 / max(count, 1), 0.2)  # "10 minutes ago" is approximate.
        return _Span(instant - tolerance, instant + tolerance, instant)

    def _parse_calendar(self, phrase: str) -> _Span:
        days, period, clock = (re.search(rf"\b(?:{pattern})\b", phrase) for pattern in (_DAYS, _PERIOD, _CLOCK))
        if len(re.findall(rf"\b(?:{_DAYS})\b", phrase)) > 1 or len(re.findall(_CLOCK, phrase)) > 1:
            raise ValueError(phrase)
        today = self.now.astimezone(self.zone).date()
        first_day, length = _parse_days(days[0], today) if days else (self.default_day, relativedelta(days=1))
        if period and not days and period[0].startswith(("this", "last", "to")):
            first_day = today - timedelta(days=period[0].startswith("last"))
        midnight = datetime.combine(first_day, time())
        if not (period or clock):
            return _Span(self._to_utc(midnight), self._to_utc(midnight + length))
        if length != relativedelta(days=1):
            raise ValueError(phrase)
        hours = next((hours for name, hours in _PERIOD_HOURS.items() if period and name in period[0]), (0, 24))
        start, end = (midnight + timedelta(hours=hour) for hour in hours)
        if not clock:
            return _Span(self._to_utc(start), self._to_utc(end))
        instant = parser.parse(_NAMED_CLOCK_TIMES.get(clock[0], clock[0]), default=midnight)
        while instant < start:  # "at 7 in the evening"
            instant += timedelta(hours=12)
        return self._get_clock_span(instant)

    def _subtract_duration(self, count: float, unit: str) -> datetime:
        is_calendar_unit = unit in ("months", "years")
        return self.now - (relativedelta(**{unit: count}) if is_calendar_unit else timedelta(**{unit: count}))

    def _get_clock_span(self, value: datetime) -> _Span:
        instant = self._to_utc(value)
        tolerance = _CLOCK_TOLERANCE * (1 if value.minute or value.second else 15)  # "At 9" is approximate.
        return _Span(instant - tolerance, instant + tolerance, instant)

    def _get_day_span(self, instant: datetime) -> _Span:
        return self._parse_calendar(instant.astimezone(self.zone).date().isoformat())

    def _to_utc(self, value: datetime) -> datetime:
        return value.replace(tzinfo=value.tzinfo or self.zone).astimezone(UTC)


def _parse_duration(phrase: str) -> tuple[float, str]:
    """Return the count, which defaults to 1, and the unit as a keyword of `timedelta`."""
    ((count, unit),) = re.findall(rf"\b({_COUNT})?({_UNIT})\b", phrase)
    name = next(name for name, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, unit))
    return _COUNTS.get(count.strip()) or float(count or 1), name


def _parse_days(phrase: str, today: date) -> tuple[date, relativedelta]:
    """Return the first day and the length of a match of `_DAYS`. Without a year, it is the latest that has begun."""
    qualifier, _, name = phrase.rpartition(" ")
    is_previous, one_day = qualifier == "last", relativedelta(days=1)
    if phrase in _DAYS_AGO:
        return today - timedelta(days=_DAYS_AGO[phrase]), one_day
    if name in _WEEKDAYS or name == "weekend":
        weekday, length = (5, 2) if name == "weekend" else (_WEEKDAYS.index(name), 1)
        days_ago = (today.weekday() - weekday) % 7
        return today - timedelta(days=days_ago + 7 * (is_previous and days_ago < length)), one_day * length
    current_periods = {
        "week": (today - timedelta(days=today.weekday()), relativedelta(weeks=1)),
        "month": (today.replace(day=1), relativedelta(months=1)),
        "year": (today.replace(month=1, day=1), relativedelta(years=1)),
    }
    if name in current_periods:
        first_day, period = current_periods[name]
        return first_day - period * is_previous, period
    if phrase.isdigit():
        return date(int(phrase), 1, 1), relativedelta(years=1)
    if iso_date := re.search(r"(\d{4})-(\d+)-(\d+)", phrase):  # dateutil would read 2027-13-01 as 13 January.
        return date(*map(int, iso_date.groups())), one_day
    day_number = re.search(r"\b(\d\d?)(?!\d)", phrase)
    day = parser.parse(phrase.replace("the ", ""), default=datetime(today.year, 1, 1)).date()
    if day_number and day.day != int(day_number[1]):  # dateutil would read "January 45" as a month of 2045.
        raise ValueError(phrase)
    if day > today and not re.search(r"\d{4}", phrase):
        day -= relativedelta(years=1)
    return day, one_day if day_number else relativedelta(months=1)
