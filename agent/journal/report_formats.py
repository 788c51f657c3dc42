"""A report's rows, and their output as a table, CSV or JSON."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import chain, islice, repeat
from typing import Literal

from agent.events import format_json
from agent.utils.redaction import sanitize_text
from agent.utils.tables import escape_formula

Grouping = Literal["activity", "narration", "scene", "segment", "episode"]
ReportFormat = Literal["table", "csv", "json"]
type Cell = str | float | None

MEDIA_TYPES = {"table": "text/plain", "csv": "text/csv", "json": "application/json"}
# A table is streamed, so only its first rows determine the column widths.
WIDTH_SAMPLE_ROWS = 5000

_TIME_COLUMNS = ("first", "last", "start", "end")
_DURATION_COLUMNS = ("seconds", "file_offset")
_RIGHT_ALIGNED_COLUMNS = (*_DURATION_COLUMNS, "count", "confidence")
_TABLE_HEADINGS = {"seconds": "duration", "file_offset": "offset"}


@dataclass(frozen=True, slots=True)
class Report:
    columns: Sequence[str]
    rows: Iterator[tuple[Cell, ...]]

    def iter_dicts(self) -> Iterator[dict[str, Cell]]:
        return (dict(zip(self.columns, row, strict=True)) for row in self.rows)


def format_report(report: Report, output_format: ReportFormat, zone: tzinfo | None = None) -> Iterator[str]:
    """Yield the output in pieces. A table's times are in `zone` (default: the system's), and the others' in UTC."""
    if output_format == "table":
        return _format_table(report, zone)
    return _format_csv(report) if output_format == "csv" else _format_json_array(report)


def _format_csv(report: Report) -> Iterator[str]:
    for row in chain[Sequence[Cell]]([report.columns], report.rows):
        line = io.StringIO()
        csv.writer(line).writerow(escape_formula(_format_text(cell)) if isinstance(cell, str) else cell for cell in row)
        yield line.getvalue()


def _format_json_array(report: Report) -> Iterator[str]:
    yield "["
    for index, row in enumerate(report.iter_dicts()):
        yield f"{',' if index else ''}\n{format_json(row)}"
    yield "\n]\n"


def _format_table(report: Report, zone: tzinfo | None) -> Iterator[str]:
    rows = (list(map(_format_cell, report.columns, row, repeat(zone))) for row in report.rows)
    sample = list(islice(rows, WIDTH_SAMPLE_ROWS))
    headings = [_TABLE_HEADINGS.get(column, column).upper() for column in report.columns]
    widths = [max(map(len, cells)) for cells in zip(headings, *sample, strict=True)]
    template = "  ".join(
        f"{{:{'>' if column in _RIGHT_ALIGNED_COLUMNS else '<'}{width}}}"
        for column, width in zip(report.columns, widths, strict=True)
    )
    for row in chain([headings], sample, rows):
        yield template.format(*row).rstrip() + "\n"


def _format_cell(column: str, cell: Cell, zone: tzinfo | None) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        if column in _TIME_COLUMNS:
            return datetime.fromisoformat(cell).astimezone(zone).isoformat(" ")[:19]
        return _format_text(cell)
    if column in _DURATION_COLUMNS:
        minutes, seconds = divmod(round(cell), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return f"{cell:.0%}" if column == "confidence" else str(cell)


def _format_text(text: str) -> str:
    """Remove control characters, and escape the lone surrogates of a file name that is not UTF-8."""
    return sanitize_text(text).encode(errors="backslashreplace").decode()
