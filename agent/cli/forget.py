"""`narrator forget`."""

import time
from datetime import UTC, datetime, timedelta
from math import inf
from pathlib import Path
from typing import Annotated

from typer import Option

from agent.cli.options import CameraOption, ConfigOption, SinceOption, StateDirOption, UntilOption
from agent.erasure_record import ErasureRecord
from agent.errors import NarratorError
from agent.events import format_timestamp
from agent.utils.timeparse import parse_time_range

MAX_TRUSTED_CLOCK_GAP = timedelta(days=90)


def forget(
    since: SinceOption = None,
    until: UntilOption = None,
    camera: CameraOption = None,
    everything: Annotated[bool, Option("--all", help="Erase the events of all time.")] = False,
    embeddings: Annotated[bool, Option("--embeddings", help="Erase every image embedding, but no event.")] = False,
    config: ConfigOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Erase a time range, or everything, and what was learned in it. Works beside a running agent; cannot be undone."""
    from agent.config.loader import load_settings
    from agent.journal.erasure import erase_embeddings
    from agent.mqtt.retained import clear_retained_narrations
    from agent.runtime.erasure import erase_history

    if embeddings:
        if any(value is not None for value in (since, until, camera)) or everything:
            raise NarratorError("--embeddings takes no --all, range or camera. Erased events lose theirs anyway.")
        erased_count = erase_embeddings(load_settings(config, state_dir=state_dir).state_dir)
        print(f"Erased {_format_count(erased_count, 'image embedding')}.")
        return
    if everything == (since is not None or until is not None):
        raise NarratorError("Give either --all, or a time range with --since, --until or both.")
    now = datetime.fromtimestamp(time.time(), UTC)
    start, end = parse_time_range(since, until, now)
    settings = load_settings(config, state_dir=state_dir)
    if start and not end:
        # An unbounded range would include the whole journal whenever the clock is behind.
        end = now
        if start >= now:
            raise NarratorError(f"The clock reads {now:%Y-%m-%d}, which is before --since. Set it, or give --until.")
    elif end and end != parse_time_range(None, until, now + timedelta(days=1))[1]:
        _check_clock(settings.state_dir, end, now)  # --until is relative to the clock.
    record = ErasureRecord(start.timestamp() if start else -inf, end.timestamp() if end else inf, camera)
    try:
        summary = erase_history(settings, record)
    except NarratorError as error:  # Without a journal, a broker may still retain a narration.
        failures = [str(error)]
    else:
        failures = summary.failures
        print(_format_counts(summary.events, summary.learned_narrations, summary.taught_examples), flush=True)
        if failures:
            failures.append(f"Remove the cause, then repeat the command with {_format_range(start, end)}.")
    try:
        clear_retained_narrations(settings, record)
    except NarratorError as error:
        failures.append(str(error))
    if failures:
        raise NarratorError(" ".join(failures))


def _check_clock(state_dir: Path, end: datetime, now: datetime) -> None:
    """Raise NarratorError if `end` lies in a clock gap above MAX_TRUSTED_CLOCK_GAP: the clock may be far ahead."""
    from agent.journal.retention import read_clock_gaps
    from agent.journal.schema import get_journal_path, open_journal

    if not get_journal_path(state_dir).exists():
        return
    with open_journal(state_dir) as db:
        gaps = read_clock_gaps(db, now.timestamp())
    for gap_start, gap_end in gaps:
        gap = timedelta(seconds=gap_end - gap_start)
        if gap > MAX_TRUSTED_CLOCK_GAP and gap_start < end.timestamp() < gap_end:
            raise NarratorError(
                f"The clock reads {now:%Y-%m-%d}, after {gap.days} days without any activity in the journal, so it may "
                "be wrong. Nothing was erased. Give --until as a date."
            )


def _format_counts(event_count: int, learned_count: int, taught_count: int) -> str:
    counts = {"event": event_count, "learned narration": learned_count, "taught example": taught_count}
    phrases = [_format_count(count, noun) for noun, count in counts.items() if count or noun == "event"]
    return f"Erased {' and '.join(phrases)}."


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_range(start: datetime | None, end: datetime | None) -> str:
    """Return options with absolute times, since a relative range moves before the command is repeated."""
    bounds = {"--since": start, "--until": end}
    return " ".join(f"{option} {format_timestamp(value)}" for option, value in bounds.items() if value) or "--all"
