"""Finds the video files in a directory tree, such as a camera's memory card."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from agent.errors import NarratorError
from agent.media.limits import MAX_FILES

_VIDEO_NAME = re.compile(
    r".*\.(mp4|m4v|mov|qt|3gp|3g2|mkv|webm|avi|wmv|asf|flv|ogv|ts|mts|m2ts|mpg|mpeg|vob|mod|mxf|dv|y4m"
    r"|h264|264|h265|265|hevc|mjpeg|mjpg)",
    re.IGNORECASE | re.DOTALL,
)
# Hidden files, AppleDouble files, and the previews and thumbnails of GoPro, DJI, Insta360 and Sony cameras.
_SIDECAR_NAME = re.compile(r"\..*|.*\.(lrv|lrf|thm)|LRV_.*|.*C\d{4}S03\.MP4", re.IGNORECASE | re.DOTALL)
# Hidden directories, and those in which Windows, Linux and NAS systems keep deleted files and thumbnails.
_SYSTEM_DIRECTORY = re.compile(r"\..*|\$RECYCLE\.BIN|System Volume Information|lost\+found|@eaDir|#recycle", re.I)


def is_sidecar(path: Path) -> bool:
    return bool(_SIDECAR_NAME.fullmatch(path.name))


def find_videos(directory: Path, on_error: Callable[[NarratorError], None]) -> list[Path]:
    """Return the videos under `directory`, in natural order. Links to directories are not followed."""

    def report_error(error: OSError) -> None:
        on_error(NarratorError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions."))

    paths: list[Path] = []
    for parent, directory_names, file_names in os.walk(directory, onerror=report_error):
        directory_names[:] = [name for name in directory_names if not _SYSTEM_DIRECTORY.fullmatch(name)]
        candidates = (Path(parent, name) for name in file_names if _VIDEO_NAME.fullmatch(name))
        paths += [path for path in candidates if not is_sidecar(path) and not path.is_fifo()]
        if len(paths) > MAX_FILES:
            raise NarratorError(f"{directory} holds over {MAX_FILES:,} videos. Give one subdirectory at a time.")
    return sorted(paths, key=_get_natural_sort_key)


def _get_natural_sort_key(path: Path) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), str(path).casefold()), str(path)
