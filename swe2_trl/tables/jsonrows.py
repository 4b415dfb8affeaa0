"""Rows in JSON: one object a line, or one document."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swe2_trl.errors import InputError
from swe2_trl.tables import records
from swe2_trl.tables.records import Records, plain, shown
from swe2_trl.tables.text import read_lines, undecodable

LINES_SUFFIXES = (".jsonl", ".ndjson")


def read_json(path: Path, encoding: str, columns: Sequence[str], opening: str) -> Records:
    """The rows of a file whose first character is `opening`. Its content decides the layout, not its name."""
    if opening != "[" and _holds_lines(path, encoding):
        return Records("line", _lines(path, encoding))
    if path.stat().st_size > records.MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path} is one JSON document of more than the limit of {records.MAX_DOCUMENT_BYTES:,} bytes. "
            "Save it as JSONL or Parquet."
        )
    try:
        document = _parse(path.read_text(encoding), path, None)
    except UnicodeError as error:
        raise undecodable(path, encoding) from error
    return Records("row", _objects(path, _unwrap(document, columns)))


def too_deep(where: str) -> InputError:
    """The error for a value nested past the limit."""
    return InputError(f"{where}: nested deeper than the limit of {records.MAX_DEPTH} levels. Flatten it.")


def _holds_lines(path: Path, encoding: str) -> bool:
    if path.suffix.lower() in LINES_SUFFIXES:
        return True
    with path.open(encoding=encoding, errors="replace") as file:
        first, *rest = file.read(2**22).strip().split("\n", 1)
    return bool(rest) and first.rstrip().endswith("}") and rest[0].lstrip().startswith("{")


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files joined end to end keep their byte order marks.
        if line := line.strip().lstrip("\ufeff"):
            row = _parse(line, path, number)
            if not isinstance(row, dict):
                raise InputError(f"{path}, line {number}: found {shown(row)}. Expected a JSON object on each line.")
            yield number, row


def _objects(path: Path, rows: list[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: found {shown(row)}. Expected a JSON object for each row.")
        yield number, row


def _unwrap(document: Any, columns: Sequence[str]) -> list[Any]:
    """A list of rows; such a list under one key; columns, as pandas writes them by default; or else one row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(map(str.isdigit, values[0])):
            return [{name: column[index] for name, column in document.items()} for index in values[0]]
    elif not set(map(plain, columns)).intersection(map(plain, document)):
        tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(tables) == 1:
            return tables[0]
    return [document]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {shown(key)} appears twice in {shown(mapping)}")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _parse(text: str, path: Path, line: int | None) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line or error.lineno}: not valid JSON at character {error.colno}: {error.msg}. "
            "Mend the line, or remove it if the file was cut short."
        ) from error
    except (ValueError, RecursionError) as error:
        where = f"{path}, line {line}" if line else str(path)
        raise (too_deep(where) if isinstance(error, RecursionError) else InputError(f"{where}: {error}.")) from None
