"""Writing a bundle atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from agent.errors import NarratorError, StorageError
from agent.model.bundle import MANIFEST_FILE, Bundle, FileRecord, Manifest
from agent.utils.progress import report_progress


def require_empty_directory(directory: Path) -> None:
    """Raise NarratorError unless `directory` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise NarratorError(f"{directory} already exists. Choose a new directory, or remove that one.")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other processes that build in `directory`. An OSError in the block becomes a StorageError."""
    directory = directory.resolve()
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with report_progress("Waiting for another process to build the bundle"):
            lock = FileLock(directory.with_name(f".{directory.name}.lock")).acquire()
        with lock:
            yield
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"Cannot build in {directory}: {cause}. Set cache_dir to a writable directory.") from None


@contextmanager
def temporary_sibling_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory on the file system of `directory`, and delete it afterwards."""
    directory = directory.resolve()
    sibling = directory.with_name(f".{directory.name}.partial")
    try:
        shutil.rmtree(sibling, ignore_errors=True)  # A killed process leaves it behind.
        sibling.mkdir(parents=True)
        yield sibling
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"Cannot write {directory}: {cause}. Check its disk and permissions.") from None
    finally:
        shutil.rmtree(sibling, ignore_errors=True)


@contextmanager
def staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a directory that is renamed to `directory`, which must be absent or empty, if the block succeeds."""
    with temporary_sibling_directory(directory) as staging:
        yield staging
        staging.rename(directory.resolve())


@contextmanager
def extend_bundle(bundle: Bundle) -> Iterator[tuple[Path, Manifest]]:
    """Yield a directory for new files and a manifest to modify. `bundle` may be in use: its manifest changes last."""
    manifest = bundle.manifest.model_copy(deep=True)
    with temporary_sibling_directory(bundle.directory) as staging:
        yield staging, manifest
        write_manifest(staging, manifest, other_files=manifest.files)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST_FILE):
            path.replace(bundle.directory / path.name)


def write_manifest(directory: Path, manifest: Manifest, other_files: dict[str, FileRecord] | None = None) -> None:
    """Write `manifest`, listing `other_files` and the checksum of every file in `directory`."""
    paths = sorted(path for path in directory.iterdir() if path.name != MANIFEST_FILE)
    files = (other_files or {}) | {path.name: FileRecord.from_path(path) for path in paths}
    (directory / MANIFEST_FILE).write_text(manifest.model_copy(update={"files": files}).model_dump_json(indent=1))
