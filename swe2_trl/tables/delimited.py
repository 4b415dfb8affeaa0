"""CSV and its relatives. Every cell stays text, since only the caller knows what a column means."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from swe2_trl.errors import InputError
from swe2_trl.tables import records
from swe2_trl.tables.records import Records, match_columns, plain, shown
from swe2_trl.tables.text import read_lines

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read_delimited(path: Path, encoding: str, columns: Sequence[str]) -> Records:
    """The rows below the header, which is the first line that names the most of `columns`."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    header = _find_header(head, columns, DELIMITERS[::-1] if path.suffix.lower() == ".tsv" else DELIMITERS)
    if header is None:
        return Records("line", iter(()))
    names = _names(header, columns, f"{path}, line {header.line}")
    padded = f"{header.delimiter} " in head[header.line - 1]
    parsed = _parse(path, chain(head[header.line :], lines), header, padded)
    return Records("line", _rows(path, parsed, header, names), semicolons=header.delimiter == ";")


def _rows(
    path: Path, parsed: Iterator[tuple[int, list[str]]], header: Header, names: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, cells in parsed:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(names)}: {shown(cells)}. Give "
                f"every row a cell for each column, and put quotes around any that holds {header.delimiter!r}."
            )
        # Joining files end to end repeats the header. Under a lone column, though, the same word may be data.
        if len(names) == 1 or cells[1:] != header.cells[1:] or plain(cells[0]) != plain(header.cells[0]):
            yield number, dict(zip(names, cells, strict=False))


def _parse(path: Path, lines: Iterable[str], header: Header, padded: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=padded)
    number = header.line + 1
    try:
        with _long_cells():
            for cells in reader:
                yield number, cells
                number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Close every quoted cell, and double each quote inside one."
        ) from error


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's limit is global, and too low for a long prompt."""
    before = csv.field_size_limit(records.MAX_LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _find_header(head: list[str], columns: Sequence[str], delimiters: str) -> Header | None:
    candidates = []
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if any(map(str.strip, cells)):
                    candidates.append(Header(number, delimiter, cells))
    wanted = set(map(plain, columns))

    def merit(header: Header) -> tuple[int, bool, int]:
        # A title fills one cell. Among lines that name none of the columns, any that fills more comes before it.
        named = [cell for cell in map(plain, header.cells) if cell]
        matches = len(wanted.intersection(named)) if len(named) > 1 or len(wanted) == 1 else 0
        return matches, not matches and len(named) > 1, -header.line

    return max(candidates, key=merit, default=None)


def _names(header: Header, columns: Sequence[str], where: str) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{position}" for position, name in enumerate(names, 1)]
    match_columns(names, columns, where)
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise InputError(f"{where}: {times} columns are named {shown(name)}. Rename or remove all but one.")
    return names
