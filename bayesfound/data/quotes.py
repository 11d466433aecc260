"""Which quotes in delimited text enclose a cell, and which are strays that must swallow no row."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LONGEST_CELL = 2**20
_SPARE_SPACES = re.compile(r'("[^"\n]*")|(?<!\S) +| +$', re.MULTILINE)
_NUMBER_OR_GAP = re.compile(r"\s*([+-]?[\d.,]+([eE][+-]?\d+)?|NA)?\s*")


def mended(text: str, separator: str, is_last: bool) -> tuple[str, list[int], str]:
    """Return whole lines as strict CSV, in which a line break inside a cell is a carriage return.

    Also return the lines that were so joined to the one above, and the end of the text if a cell
    is still open there.
    """
    text = _single_spaced(text) if separator == " " else text
    if '"' not in text:
        return text, [], ""
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
    mark = f"\\x{ord(separator):02x}"
    cell = f'(?:"(?:[^"]|"")*"|{" *" * (separator != " ")}(?:[^ "{mark}][^{mark}]*)?)'
    is_strict = pc.match_substring_regex(lines, f"^{cell}(?:{mark}{cell})*$")
    if not len(others := np.flatnonzero(~is_strict.to_numpy(zero_copy_only=False))):
        return text, [], ""
    starts = np.append(0, np.cumsum(pc.utf8_length(lines).to_numpy() + 1))
    parts, joined, done = [], list[int](), 0
    for line, start in zip(others.tolist(), starts[others].tolist(), strict=True):
        if start >= done:
            parts.append(text[done:start])
            if not (found := _record(text, start, separator, is_last)):
                return "".join(parts), joined, text[start:]
            cells, done = found
            parts.append(separator.join(cells).replace("\n", "\r") + "\n")
            joined += range(line + 1, line + text.count("\n", start, done))
    return "".join([*parts, text[done:]]), joined, ""


def split(text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Return each record's last line, and its cells with their quotes."""
    text = _single_spaced(text) if separator == " " else text
    records, start, line = [], 0, 0
    while start < len(text) and (found := _record(text, start, separator, True)):
        cells, end = found
        line, start = line + text.count("\n", start, end), end
        records.append((line, cells))
    return records


def _single_spaced(text: str) -> str:
    text = text.replace("\t", " ").replace('\\"', '""')  # R escapes a quote with a backslash.
    has_spare = text.startswith(" ") or any(pair in text for pair in ("  ", "\n ", " \n"))
    return _SPARE_SPACES.sub(r"\1", text) if has_spare else text


def _record(text: str, start: int, separator: str, is_last: bool) -> tuple[list[str], int] | None:
    """Return the cells and where the next record starts, or None if more text is needed."""
    if '"' not in (line := text[start : text.index("\n", start)]):
        return line.split(separator), start + len(line) + 1
    pad, end = " *" * (separator != " "), f"(?=[{separator}\n])"
    quoted = re.compile(rf'{pad}("(?:[^"]++|"")*+(?:"|\Z)){pad}(?:{end}|\Z)')
    escaped, bare = re.compile(rf'("(?:\\"|[^"\n])*+"){end}'), re.compile(f"[^{separator}\n]*")
    cells, place = [], start
    while True:
        found = quoted.match(text, place)
        is_open = found is not None and found.end() == len(text)
        if is_open and not is_last and len(text) - place < _LONGEST_CELL:
            return None
        if found and not is_open and not _holds_rows(text, start, found, separator):
            cells.append(found[1])
        elif found := escaped.match(text, place):
            cells.append(found[1].replace('\\"', '""'))
        elif found := bare.match(text, place):
            cells.append('"' + found[0].replace('"', '""') + '"' if '"' in found[0] else found[0])
        assert found is not None
        place = found.end() + 1
        if text[place - 1] == "\n":
            return cells, place


def _holds_rows(text: str, start: int, cell: re.Match[str], separator: str) -> bool:
    """Whether the lines between two quotes are laid out as the first is, numbers and all."""
    if "\n" not in cell[0]:
        return False
    lines = [x.split(separator) for x in text[start : text.index("\n", cell.end())].split("\n")]
    first, *others = ([bool(_NUMBER_OR_GAP.fullmatch(x)) for x in cells] for cells in lines)
    if any(is_number and x.strip() for x, is_number in zip(lines[0], first, strict=True)):
        return first in others
    return len(first) > 1 and len(others) > 1 and all(own == first for own in others)
