"""Turns the files and directories of a run into cameras."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from agent.config.capture import CaptureSettings
from agent.errors import NarratorError
from agent.sources.discovery import find_videos, is_sidecar
from agent.sources.file import ImportSource
from agent.sources.names import sanitize_name
from agent.sources.recordings import (
    Recording,
    VideoFile,
    escape_path,
    group_chapters,
    inspect_file,
    remove_copies,
    resolve_overlaps,
)
from agent.utils.progress import track_progress

log = logging.getLogger(__name__)


def create_import_sources(inputs: Sequence[tuple[str | None, Path]], settings: CaptureSettings) -> list[ImportSource]:
    """Return one source for each directory, and one for each recording among the files. `inputs` may have names.

    A file that cannot be opened becomes an error of its source. Raises NarratorError if there is no video at all.
    """
    sources: list[ImportSource] = []
    paths_by_name: defaultdict[str | None, list[Path]] = defaultdict(list)
    for name, path in inputs:
        if path.is_dir():
            sources.append(_create_directory_source(name, path, settings))
        else:
            paths_by_name[name].append(path)
    for name, paths in paths_by_name.items():
        # A shell's `*` also matches the previews and thumbnails.
        sources += _create_file_sources(name, [path for path in paths if not is_sidecar(path)] or paths, settings)
    if sources and not any(source.recordings for source in sources):
        raise sources[0].errors[0]
    return sources


def _create_directory_source(name: str | None, directory: Path, settings: CaptureSettings) -> ImportSource:
    errors: list[NarratorError] = []
    files, file_errors = _inspect_files(find_videos(directory, errors.append), settings)
    errors += file_errors.values()
    if not files and not errors:
        raise NarratorError(f"There is no video in {directory} or its subdirectories. Check the path.")
    all_recordings = group_chapters(files)
    recordings = resolve_overlaps(remove_copies(all_recordings))
    if copy_count := len(all_recordings) - len(recordings):
        log.info("Ignoring %d of the recordings in %s, which are copies of others.", copy_count, escape_path(directory))
    recordings.sort(key=lambda recording: recording.filming_time.start)
    camera = name or sanitize_name(Path(os.path.abspath(directory)).name)  # noqa: PTH100
    return ImportSource(camera, tuple(recordings), settings, True, name is not None, tuple(errors))


def _create_file_sources(name: str | None, paths: Sequence[Path], settings: CaptureSettings) -> list[ImportSource]:
    def create_source(path: Path, recordings: tuple[Recording, ...], *errors: NarratorError) -> ImportSource:
        return ImportSource(name or sanitize_name(path.stem), recordings, settings, False, name is not None, errors)

    files, errors = _inspect_files(paths, settings)
    recordings = resolve_overlaps(group_chapters(files))
    sources = [create_source(recording.files[0].path, (recording,)) for recording in recordings]
    return sources + [create_source(path, (), error) for path, error in errors.items()]


def _inspect_files(
    paths: Sequence[Path], settings: CaptureSettings
) -> tuple[list[VideoFile], dict[Path, NarratorError]]:
    files, errors = [], {}
    for path in track_progress(paths, "Reading the files' headers"):
        try:
            files.append(inspect_file(path, settings))
        except NarratorError as error:
            errors[path] = NarratorError(str(error))  # Without the traceback, which holds the file's reader.
    return files, errors
