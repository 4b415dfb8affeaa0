"""The lines of a text file, whichever common encoding it was saved in."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from swe2_trl.errors import InputError
from swe2_trl.tables import records

CHUNK_BYTES = 2**20
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# A UTF-8 character, or a whole word of high bytes as in Cyrillic or Chinese: Windows-1252 would garble either.
NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")


def detect_encoding(path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with path.open("rb") as file:
        head = file.read(256)
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if 0 in head:
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) == 0:
            return "utf-16-be" if even else "utf-16-le"
        raise InputError(f"{path} is not a text file. Expected JSONL, JSON, CSV, TSV or Parquet.")
    if _first_bad_line(path, "utf-8") is None or any(map(NOT_WESTERN.search, _chunks(path))):
        return "utf-8"
    return "cp1252"


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, with their line ends."""
    limit = records.MAX_LINE_CHARACTERS
    try:
        with path.open(encoding=encoding, newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise InputError(f"{path}, line {number}: longer than the limit of {limit:,} characters.")
                yield line
    except UnicodeError as error:
        raise undecodable(path, encoding) from error


def undecodable(path: Path, encoding: str) -> InputError:
    """The error for a file that stops being text in `encoding`."""
    return InputError(
        f"{path}, line {_first_bad_line(path, encoding)}: the bytes are not {encoding} text. The file is cut short, "
        "or in another encoding, or in several. Save it as UTF-8."
    )


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None
