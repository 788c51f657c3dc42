"""Tracks a run's recordings in the journal: which to skip, which earlier imports they replace, and progress."""

import asyncio
import hashlib
import logging
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from agent.config.settings import Settings
from agent.journal.imports import ImportRecord
from agent.sinks.publisher import Publisher
from agent.sources.file import ImportSource
from agent.sources.recordings import Recording, VideoFile, escape_path
from agent.utils.progress import LOG_INTERVAL_SECONDS

log = logging.getLogger(__name__)

_NOT_RESUMABLE = "finished"
"""A token that no run computes: the import's events count, and the file is narrated whenever it is given."""


@dataclass(eq=False)
class ImportJob:
    source: ImportSource
    recording: Recording
    token: str = ""
    """Stored on completion. A later run that computes the same token skips the recording."""
    record_ids: list[str] = field(default_factory=list)
    is_skipped: bool = False


class ImportHistory:
    """The imports that the journal held when the run started."""

    def __init__(self, records: Iterable[ImportRecord]) -> None:
        self._by_fingerprint: defaultdict[str, list[ImportRecord]] = defaultdict(list)
        self._by_path: defaultdict[str, list[ImportRecord]] = defaultdict(list)
        for record in records:
            self._by_fingerprint[record.fingerprint].append(record)
            self._by_path[record.file].append(record)

    def find_completed(self, file: VideoFile, token: str) -> str | None:
        return next((record.id for record in self._by_path[file.absolute_path] if record.token == token), None)

    def find_replaced(self, file: VideoFile) -> set[ImportRecord]:
        """Return the earlier imports of `file`.

        Two of the video, the path and the filming time must match, because a reused memory card repeats paths. The
        video alone is enough if the file has been moved.
        """
        start = file.filming_time.start
        same_path = [record for record in self._by_path[file.absolute_path] if record.recorded_at == start]
        same_video = [
            record
            for record in self._by_fingerprint[file.fingerprint]
            if record.file == file.absolute_path or record.recorded_at == start or not os.path.exists(record.file)  # noqa: PTH110
        ]
        return {*same_path, *same_video}


class ImportCoordinator:
    def __init__(self, settings: Settings, sources: Sequence[ImportSource], publisher: Publisher) -> None:
        self._settings = settings
        self._publisher = publisher
        self._history = ImportHistory(())
        jobs = [ImportJob(source, recording) for source in sources for recording in source.recordings]
        self.jobs = sorted(jobs, key=lambda job: job.recording.filming_time.start)
        self._shows_progress = len(jobs) > 1 or any(source.is_directory for source in sources)
        # Decided now, because the run creates its outputs.
        self._can_resume = not settings.overwrite and all(
            path.suffix.lower() == ".jsonl" and path.exists() for path in settings.outputs
        )
        self._started_count = 0
        self._failed_count = sum(len(source.errors) for source in sources)
        self._finished_seconds = 0.0
        self._positions: dict[str, float] = {}

    async def load_history(self) -> None:
        """Skip the jobs that an earlier run completed or that were erased, and load the others' edits."""
        self._history = ImportHistory(await self._publisher.read_imports())
        settings_key = _hash_settings(self._settings)
        run_key = _hash_values([job.recording.files[0].absolute_path for job in self.jobs])
        for job in self.jobs:
            files = [(file.fingerprint, file.size, file.filming_time.start) for file in job.recording.files]
            job.token = _hash_values(settings_key, job.source.name, files, job.source.is_directory or run_key)
            record_ids = [self._history.find_completed(file, job.token) for file in job.recording.files]
            if self._can_resume and any(record_ids):
                job.is_skipped, job.record_ids = True, list(filter(None, record_ids))
            else:
                await self._load_edits(job)
                job.is_skipped = job.recording.is_erased
            if job.is_skipped:
                self._started_count += 1
                self._finished_seconds += job.recording.duration
        if self._shows_progress:
            log.info("Importing %s.", _format_total(self.jobs))
        if completed_jobs := [job for job in self.jobs if job.record_ids]:
            log.info("Skipping %s, already imported. --overwrite narrates all again.", _format_total(completed_jobs))
        if erased_jobs := [job for job in self.jobs if job.recording.is_erased]:
            log.info("Skipping %s, erased from the journal. Give one alone to restore it.", _format_total(erased_jobs))

    async def start_job(self, job: ImportJob) -> None:
        """Call it before the job's first event is published."""
        await self._load_edits(job)  # Again, because the user may have edited the journal during a long run.
        self._started_count += 1
        self._log_job(job)
        if job.recording.is_erased:  # It yields no clip, and its path must not be stored.
            return
        for file in job.recording.files:
            record, replaced_ids = _create_record(file), {old.id for old in self._history.find_replaced(file)}
            self._publisher.begin_import(record, job.source.name, replaces=replaced_ids)
            job.record_ids.append(record.id)

    def record_position(self, camera: str, seconds: float) -> None:
        self._positions[camera] = seconds

    def finish_job(self, job: ImportJob, *, has_failed: bool) -> None:
        """Call it after the job's last event is published."""
        if not has_failed:
            self._publisher.finish_import(job.record_ids, job.token)
        elif all(os.access(file.path, os.R_OK) for file in job.recording.files):
            # If the card has been removed instead, the earlier import must not be replaced.
            self._publisher.finish_import(job.record_ids, _NOT_RESUMABLE)
        else:
            job.record_ids.clear()
        self._failed_count += has_failed
        self._finished_seconds += job.recording.duration
        self._positions.pop(job.source.name, None)

    def finish_run(self) -> None:
        """Only an interrupted run of individual files resumes, so that a finished command can be repeated."""
        record_ids = {record_id for job in self.jobs if not job.source.is_directory for record_id in job.record_ids}
        self._publisher.finish_import(record_ids, _NOT_RESUMABLE)
        if self._shows_progress:
            failures = f". Damaged or unreadable: {self._failed_count:,}" if self._failed_count else ""
            log.info("Imported %s%s.", _format_total([job for job in self.jobs if not job.is_skipped]), failures)

    async def report_progress(self) -> None:
        """Log periodically. A progress bar would be overwritten by the narrations on the same terminal."""
        total_seconds = sum(job.recording.duration for job in self.jobs)
        while self._shows_progress and total_seconds:
            await asyncio.sleep(LOG_INTERVAL_SECONDS)
            seconds = min(total_seconds, self._finished_seconds + sum(self._positions.values()))
            percentage = 100 * seconds / total_seconds
            log.info("Importing: %s of %s (%d%%).", *map(_format_duration, (seconds, total_seconds)), percentage)

    async def _load_edits(self, job: ImportJob) -> None:
        """A recording that was erased entirely is restored if it is the run's only one, and not in a directory."""
        recording, edits = job.recording, []
        for file in recording.files:
            records = [_create_record(file), *self._history.find_replaced(file)]
            file_start = file.filming_time.start - recording.filming_time.start
            for edit in await self._publisher.read_file_edits(records):
                end = file.duration if math.isinf(edit.end) else edit.end
                edits.append(replace(edit, start=file_start + edit.start, end=file_start + end))
        job.recording = replace(recording, edits=tuple(edits))
        if job.recording.is_erased and len(self.jobs) == 1 and not job.source.is_directory:
            log.info("%s was erased from the journal, and is imported again.", escape_path(recording.files[0].path))
            job.recording = replace(recording, edits=())
            for file in recording.files:
                await self._publisher.delete_tombstones(_create_record(file))

    def _log_job(self, job: ImportJob) -> None:
        recording = job.recording
        assumption = recording.filming_time.source.value
        if self._shows_progress or assumption:
            log.info(
                "%s%s: %s%s, filmed %s%s.",
                f"[{self._started_count}/{len(self.jobs)}] " if self._shows_progress else "",
                escape_path(recording.files[0].path),
                _format_duration(recording.duration),
                f" in {len(recording.files)} chapters" if len(recording.files) > 1 else "",
                f"{datetime.fromtimestamp(recording.filming_time.start).astimezone():%Y-%m-%d %H:%M:%S %Z}",
                f" ({assumption})" if assumption else "",
            )
        if recording.edits:
            log.info(
                "%s: keeping what was corrected or erased in an earlier import.", escape_path(recording.files[0].path)
            )


def _create_record(file: VideoFile) -> ImportRecord:
    return ImportRecord(uuid.uuid4().hex, file.absolute_path, file.fingerprint, file.filming_time.start)


def _hash_settings(settings: Settings) -> str:
    """Hash the settings that change which events a recording gives, or which files receive them."""
    values = settings.model_dump(
        include={"outputs", "per_clip", "vocabulary", "activities", "model"}, exclude={"model": {"device", "threads"}}
    )
    vocabulary_time = settings.vocabulary.stat().st_mtime_ns if settings.vocabulary else None
    return _hash_values(values, vocabulary_time, settings.capture.frames_per_clip)


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _format_total(jobs: Sequence[ImportJob]) -> str:
    duration = _format_duration(sum(job.recording.duration for job in jobs))
    return f"{len(jobs):,} recording{'' if len(jobs) == 1 else 's'} ({duration})"


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
