"""Reading user-supplied text files and CSV tables."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from agent.errors import NarratorError

MAX_FILE_MEGABYTES = 256
_MAX_HEADER_LINE = 10


@dataclass(frozen=True, slots=True)
class Row:
    location: str
    """The file and line number, for error messages."""
    cells: dict[str, str]
    """Values by lower-case column name."""
    delimiter: str = ","

    def create_error(self, message: str) -> NarratorError:
        return NarratorError(f"{self.location}: {message}")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a BOM, and normalize its line endings."""
    try:
        if path.stat().st_size > MAX_FILE_MEGABYTES * 2**20:
            raise NarratorError(f"{path} is over the limit of {MAX_FILE_MEGABYTES} MB. Use a smaller file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NarratorError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise NarratorError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).")
    return text


def _find_header(path: Path, text: str, column_names: Collection[str]) -> tuple[int, str]:
    """Return the line index and the delimiter of the first line that has one of `column_names`."""
    for line_index, line in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]):
        delimiter = max(",;\t|", key=line.count)
        if any(cell.strip().strip('"').strip().lower() in column_names for cell in line.split(delimiter)):
            return line_index, delimiter
    raise NarratorError(f"{path} has no column named {' or '.join(column_names)}. Add a header row.")


def read_rows(path: Path, text: str, column_names: Collection[str]) -> Iterator[Row]:
    """Parse the CSV `text` of `path` from the header that has one of `column_names`, skipping titles and blank rows."""
    header_index, delimiter = _find_header(path, text, column_names)
    lines = io.StringIO(text.split("\n", header_index)[-1])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        header = [name.strip().lower() for name in next(reader)]
        if duplicates := [name for name in header if name and header.count(name) > 1]:
            raise NarratorError(f"{path} has two columns named {duplicates[0]}. Rename one.")
        for values in reader:
            cells = [value.strip() for value in values]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            location = f"{path}, line {header_index + reader.line_num}"
            row = Row(location, dict(zip(header, cells, strict=False)), delimiter)
            if any(cells[len(header) :]):
                raise row.create_error(f"more cells than the header has. Quote text that contains {delimiter!r}.")
            yield row
    except csv.Error as error:
        raise NarratorError(f"{path}, line {header_index + reader.line_num}: {error}. Check its quotes.") from None


def escape_formula(text: str) -> str:
    """Prevent CSV injection: a spreadsheet evaluates text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
