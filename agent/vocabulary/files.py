"""Reading and writing vocabulary files: text, CSV and JSON."""

import csv
import io
import json
import logging
import math
import random
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from agent.errors import NarratorError
from agent.utils.filesystem import write_private_file
from agent.utils.tables import Row, escape_formula, read_rows, read_text
from agent.vocabulary.entries import MAX_NARRATIONS, Entry, get_pair_parts, get_unique_texts, merge_entries
from agent.vocabulary.normalization import MAX_CHARACTERS, load_verb_lemmas, normalize_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TEXT_COLUMNS = ("narration", "narrations", "text")
_WEIGHT_COLUMNS = ("count", "weight", "frequency")
# Read as the narration column of a table that has exactly one of them and none of _TEXT_COLUMNS.
_FALLBACK_TEXT_COLUMNS = {"action", "actions", "activity", "activities", "description", "caption", "phrase"}
# Headers of a single column. Among several columns, most of these names would not identify the narration.
_LIST_HEADER = re.compile(
    r"(?:(?:narration|text|action|label|description|caption|step|task|phrase|name)s?|activit(?:y|ies)|vocabulary)"
    r"(?:[ _](?:text|name|label|description|list))?"
)
_MAX_TITLE_LINES = 10
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*["{])')
_TRAILING_COUNT = re.compile(r"[,;|]\s*\d+(?:\.\d+)?\s*$")
_COMMENT = re.compile(r"\s*#(?!\s*[CO] |[co] |unsure)|```|sep=.$")  # Also code fences and Excel's delimiter line.
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+")


def read_vocabulary(path: Path) -> list[Entry]:
    """Return the file's normalized entries. The weights of duplicates are summed."""
    entries = merge_entries(filter(None, map(_parse_entry, _iter_rows(path, read_text(path)))))
    if not entries:
        raise NarratorError(f"{path} holds no narrations. Write one on each line.")
    if len(entries) > MAX_NARRATIONS:
        raise NarratorError(f"{path} holds over {MAX_NARRATIONS:,} narrations, which is the limit. Use fewer.")
    return entries


def read_vocabularies(paths: Sequence[Path]) -> list[Entry]:
    """Return the merged entries of several files, most frequent first."""
    entries = merge_entries(entry for path in paths for entry in read_vocabulary(path))
    return sorted(entries, key=lambda entry: -entry.weight)


def validate_text(text: str, location: str) -> str:
    """Return the normalized text, or raise an error that starts with `location` if it is too long."""
    if len(text := normalize_text(text)) > MAX_CHARACTERS:
        raise NarratorError(f"{location}: the text is over {MAX_CHARACTERS} characters. Shorten it.")
    return text


def parse_narration(text: str) -> str:
    text = validate_text(text, "The narration")
    if not any(map(str.isalnum, text)):
        raise NarratorError('The narration has no words. Write it as a verb and its object: "feed the gecko".')
    return text


def _iter_rows(path: Path, text: str) -> Iterator[Row]:
    """Choose the parser. The content also counts, because files are often saved under another suffix."""
    suffix = path.suffix.lower()
    if suffix in (".toml", ".yaml", ".yml"):
        raise NarratorError(f"{path} is not a vocabulary file. Give text, CSV or JSON; `vocab export` writes one.")
    if suffix in (".jsonl", ".ndjson"):
        return _iter_jsonl_rows(path, text)
    if suffix == ".json" or _JSON_START.match(text):
        return _iter_json_rows(path, text)
    lines = {
        number: line for number, line in enumerate(text.split("\n"), 1) if line.strip() and not _COMMENT.match(line)
    }
    is_csv = suffix in (".csv", ".tsv")
    column_names = _find_text_columns(list(islice(lines.values(), _MAX_TITLE_LINES)))
    has_csv_header = is_csv and next(iter(lines.values()), "").strip('" ').lower() in column_names
    if has_csv_header or _is_table(list(lines.values()), is_csv=is_csv):
        return _iter_table_rows(path, text, column_names)
    return _iter_list_rows(path, lines, is_csv=is_csv)


def _find_text_columns(leading_lines: list[str]) -> Sequence[str]:
    cells = {cell.strip('" ').lower() for line in leading_lines for cell in re.split(r"[,;\t|]", line)}
    fallbacks = cells & _FALLBACK_TEXT_COLUMNS
    return list(fallbacks) if len(fallbacks) == 1 and cells.isdisjoint(_TEXT_COLUMNS) else _TEXT_COLUMNS


def _iter_table_rows(path: Path, text: str, column_names: Sequence[str]) -> Iterator[Row]:
    for row in read_rows(path, text, column_names):
        narration = next((row.cells[name] for name in column_names if row.cells.get(name)), "")
        if not narration.startswith("```"):
            yield Row(row.location, row.cells | {"narration": narration})


def _is_table(lines: list[str], *, is_csv: bool) -> bool:
    """Return whether these non-blank lines have several columns. In a text file, a comma may also be punctuation."""
    # Quoted delimiters and empty trailing cells leave a single column.
    if is_csv and any(re.search(r"[,;\t]", re.sub(r'"[^"]*"', "x", line).rstrip(",;\t ")) for line in lines):
        return True
    if len(lines) > 1 and all(_TRAILING_COUNT.search(line) for line in lines):
        return True
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        delimiter = max(",;\t|", key=line.strip().count)
        cells = [cell.strip('" ').lower() for cell in line.strip().rstrip(delimiter).split(delimiter)]
        if len(cells) > 1 and index == 0 and delimiter == "\t":
            return True
        next_lines = lines[index + 1 : index + 2]
        has_columns = any(delimiter in line for line in next_lines) or not {"scene", *_WEIGHT_COLUMNS}.isdisjoint(cells)
        if len(cells) > 1 and has_columns and any(map(_LIST_HEADER.fullmatch, cells)):
            return True
    return False


def _iter_list_rows(path: Path, lines: dict[int, str], *, is_csv: bool) -> Iterator[Row]:
    """Yield a row for each of the `lines`, by line number, except the header and headings such as "Kitchen:"."""
    texts = {number: _unquote(_LIST_MARKER.sub("", line).strip(",;\t ")) for number, line in lines.items()}
    header_number = _find_list_header(path, texts, is_csv=is_csv)
    header = texts.get(header_number)
    for number, text in texts.items():
        if number > header_number and text != header and not text.endswith(":"):
            yield Row(f"{path}, line {number}", {"text": text})


def _unquote(text: str) -> str:
    is_quoted = re.fullmatch(r'"(?:[^"]|"")*"', text)
    return text[1:-1].replace('""', '"').strip() if is_quoted else text


def _find_list_header(path: Path, texts: dict[int, str], *, is_csv: bool) -> int:
    """Return the line number of a single column's header, or 0 if there is none."""
    leading_texts = [(number, text) for number, text in islice(texts.items(), _MAX_TITLE_LINES) if text]
    for index, (number, text) in enumerate(leading_texts):
        name = text.lower()
        if not _LIST_HEADER.fullmatch(name):
            continue
        # Below the first line, a verb such as "text" or "label" is a narration.
        follows_title = name.startswith("narration") or (index <= 2 and not texts.get(number - 1))
        if index == 0 or (follows_title and name.startswith(("narration", "action", "activit", "description"))):
            return number
    if is_csv and len(leading_texts) > 2:
        number, first_text = leading_texts[0]
        is_noun = first_text.isalpha() and first_text.lower() not in load_verb_lemmas()
        if is_noun and all(" " in text for text in texts.values() if text and text != first_text):
            log.warning("%s, line %d: %r is read as the header, not as a narration.", path, number, first_text)
            return number
    return 0


def _iter_jsonl_rows(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            location = f"{path}, line {number}"
            yield _convert_json_item(location, _parse_json(path, line, first_line_number=number))


def _iter_json_rows(path: Path, text: str) -> Iterator[Row]:
    items = _parse_json(path, text)
    if isinstance(items, dict) and "narrations" in items:
        if items.get("format", FORMAT_VERSION) != FORMAT_VERSION:
            raise NarratorError(f"{path} has format {items['format']!r}, not {FORMAT_VERSION}. Upgrade vlog-narrator.")
        items = items["narrations"]
    if not isinstance(items, list):
        raise NarratorError(f'{path} must hold a list of narrations, or an object with one under "narrations".')
    for number, item in enumerate(items, 1):
        yield _convert_json_item(f"{path}, item {number}", item)


def _parse_json(path: Path, text: str, first_line_number: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        location = f"{path}, line {first_line_number + error.lineno - 1}, column {error.colno}"
        remedy = "If each line is one item, end the name in .jsonl." if path.suffix.lower() != ".jsonl" else ""
        raise NarratorError(f"{location}: not valid JSON: {error.msg}. Correct it. {remedy}".strip()) from None
    except (ValueError, RecursionError) as error:
        raise NarratorError(f"{path}, line {first_line_number}: not valid JSON: {error}. Correct it.") from None


def _convert_json_item(location: str, item: object) -> Row:
    fields = {key.strip().lower(): value for key, value in item.items()} if isinstance(item, dict) else {"text": item}
    if not any(isinstance(fields.get(name), str) for name in _TEXT_COLUMNS):
        raise NarratorError(f'{location}: no narration. Give a string, or an object with "text".')
    if isinstance(fields.get("scene"), list | dict):
        raise NarratorError(f'{location}: "scene" is not a string. Give one item for each scene.')
    cells = {key: str(value).strip() for key, value in fields.items() if value is not None}
    for name in _WEIGHT_COLUMNS:
        # A JSON number has no thousands separator. With a fourth decimal, it does not look as if it had one.
        if isinstance(fields.get(name), float) and _AMBIGUOUS_NUMBER.fullmatch(cells[name]):
            cells[name] += "0"
    return Row(location, cells)


def _parse_entry(row: Row) -> Entry | None:
    """Return None for a blank row, a separator such as "---", or a spreadsheet's total."""

    def get_cell(*names: str) -> str:
        return next((row.cells[name] for name in names if row.cells.get(name)), "")

    text = validate_text(get_cell(*_TEXT_COLUMNS), row.location)
    if not any(map(str.isalnum, text)) or text.rstrip(":") in ("total", "grand total", "subtotal"):
        return None
    return Entry(text, validate_text(get_cell("scene"), row.location), _parse_weight(row, get_cell(*_WEIGHT_COLUMNS)))


def _parse_weight(row: Row, raw_text: str) -> float:
    if not raw_text:
        return 1.0
    if _AMBIGUOUS_NUMBER.fullmatch(raw_text):
        raise row.create_error(
            f"the count {raw_text!r} may be thousands or a fraction. Write it without the separator."
        )
    try:
        weight = float(raw_text.replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 1e-12 <= weight <= 1e12:
        raise row.create_error(f"the count {raw_text[:20]!r} is not a plain number above zero. Correct it.")
    return weight


def require_new_output(path: Path, inputs: Sequence[Path], *, overwrite: bool) -> None:
    """Raise an error if `path` is one of `inputs`, or if it exists and `overwrite` is False."""
    if path.is_file() and any(map(path.samefile, inputs)):
        raise NarratorError(f"That would overwrite {path}, which is an input. Give another --out.")
    if path.is_file() and not overwrite:
        raise NarratorError(f"{path} already exists. Give another --out, or --overwrite.")


def write_vocabulary(path: Path, entries: Sequence[Entry]) -> None:
    formatters = {".json": format_json, ".csv": _format_csv, ".txt": _format_text}
    if path.suffix.lower() not in formatters:
        raise NarratorError(f"Cannot tell the format of {path}. End its name in .json, .csv or .txt.")
    write_private_file(path, formatters[path.suffix.lower()](entries))


def split_train_eval(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Return a deterministic 10:1 split into training and evaluation entries that share no narration."""
    narrations = sorted(get_unique_texts(entries))
    held_out = set(random.Random(0).sample(narrations, round(len(narrations) / 11)))
    train_entries = [entry for entry in entries if entry.text not in held_out]
    return train_entries, [entry for entry in entries if entry.text in held_out]


def format_json(entries: Sequence[Entry]) -> str:
    prefixes, postfixes = get_pair_parts(entries)
    document = {
        "format": FORMAT_VERSION,
        "narrations": [
            {"text": text, "scene": scene, "count": _round_weight(weight)} for text, scene, weight in entries
        ],
        "prefixes": prefixes,
        "postfixes": postfixes,
    }
    return json.dumps(document, ensure_ascii=False).replace('}, {"text": ', '},\n{"text": ') + "\n"


def _format_csv(entries: Sequence[Entry]) -> str:
    table = io.StringIO()
    rows = [(escape_formula(text), escape_formula(scene), _round_weight(weight)) for text, scene, weight in entries]
    csv.writer(table).writerows([("narration", "scene", "count"), *rows])
    return table.getvalue()


def _format_text(entries: Sequence[Entry]) -> str:
    return "".join(f"{text}\n" for text in get_unique_texts(entries))


def _round_weight(weight: float) -> float:
    # Never three decimals, which `_parse_weight` rejects as a possible thousands separator.
    rounded = float(round(weight, 2)) if weight >= 1 else float(f"{weight:.3g}")
    return int(rounded) if rounded.is_integer() else rounded
