"""The cells of a row, cut where the names of its `@` row end."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from plantjax.readers.dssat.sections import Block
from plantjax.readers.spelling import MISSING_CODES
from plantjax.readers.stations import Row, table_of
from plantjax.readers.tables import Table, check_size

NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)

_WORD = re.compile(r"\S+")
_ALONE = re.compile(rf" +(?:{NUMBER.pattern})\s", re.ASCII)
_FLAG = re.compile(r"(?<=[\d.])(?![eE][-+]?\d\d?(?!\S))[A-Za-z]")  # and not an exponent
_LONE_FLAG = re.compile(r"(?<=[\d.])[A-Za-z](?!\S)")
_DIGITS = re.compile(r"[-+.,\d\s]+")
_MISSING = re.compile(r"-9[9.0]+")
_OVERHANG = 2
"""How far a value may reach beyond its name, as a date of seven digits does under `@DATE`."""


def stacked(blocks: Sequence[Block], path: Path, kind: str) -> Table:
    """Blocks of numbers, one under the other. A missing value, such as -99, is an empty cell."""
    places: dict[tuple[str, int], int] = {}
    layouts = []
    for block in blocks:
        # A name that a block has twice stays twice, and is refused only if it is asked for.
        seen: Counter[str] = Counter()
        layout = []
        for name in block.names:
            seen[name] += 1
            layout.append(places.setdefault((name, seen[name]), len(places)))
        layouts.append(layout)
    check_size(str(path), len(places) * sum(len(block.lines) for block in blocks), len(places))
    rows: list[Row] = []
    for block, layout in zip(blocks, layouts, strict=True):
        for number, line in block.lines:
            cells = [""] * len(places)
            for place, cell in zip(layout, cut_numbers(line, block.ends), strict=True):
                cells[place] = "" if is_missing(cell) else cell
            rows.append((number, cells))
    return table_of(path, kind, [name for name, _ in places], rows)


def is_missing(cell: str) -> bool:
    return (
        bool(_MISSING.fullmatch(cell) and NUMBER.fullmatch(cell)) and float(cell) in MISSING_CODES
    )


def cut_numbers(line: str, ends: Sequence[int]) -> list[str]:
    """A cell for each name. Values may touch or be blank, and a remark may follow the last.

    A row that was typed out of line is read too, if only one reading is possible. Otherwise the
    cells in doubt say so, which makes them no numbers.
    """
    line = _without_flags(line, ends)
    words = list(_WORD.finditer(line))
    values = [word[0] for word in words]
    cells = [line[begin:end].strip() for begin, end in itertools.pairwise([0, *ends])]
    numbers = len(list(itertools.takewhile(NUMBER.fullmatch, values)))
    tabbed = "\t" in line[: ends[-1]].rstrip()
    under = (w for w in words if w.start() < ends[-1] or w.end() <= ends[-1] + _OVERHANG)
    if not tabbed and {word.end() for word in under} <= {*ends}:
        only_last_is_beyond = all(cells[:-1]) and not cells[-1] and numbers == len(ends)
        return values[:numbers] if only_last_is_beyond else cells

    sure = _in_line(line, ends)
    in_order = all(values[i : i + 1] == [cells[i]] for i in sure)
    if in_order and numbers == len(ends):
        return values[:numbers]
    if not tabbed and (near := _near_their_names(line, ends)):
        return near
    if in_order and len(values) == len(ends):
        return values
    trusted = next(i for i in itertools.count(1) if i not in sure) if not tabbed else 1
    return values[:1] + [
        cell if i < trusted else f"{cell} (out of line)"
        for i, cell in enumerate(cells[1:], start=1)
    ]


def cut_text(line: str, ends: Sequence[int]) -> list[str]:
    """A cell for each name, where cells may hold words. A word belongs where it begins."""
    cuts = [0]
    for end in ends[:-1]:
        cut = max(end, cuts[-1])
        if line[cut - 1 : cut].strip() and (rest := _WORD.match(line, cut)):
            cut = rest.end()
        cuts.append(cut)
    return [line[begin:end].strip() for begin, end in itertools.pairwise([*cuts, len(line)])]


def without_words(line: str, block: Block, names: Sequence[str]) -> str:
    """A row with 0 in these columns of text, where A1 or I0I would pass for a value with a flag."""
    for name, (begin, end) in zip(block.names, itertools.pairwise([0, *block.ends]), strict=True):
        if name in names and "\t" not in line[:end] and not line[end : end + 1].strip():
            line = line[:begin].ljust(begin) + "0".rjust(end - begin) + line[end:]
    return line


def _without_flags(line: str, ends: Sequence[int]) -> str:
    """Less the letters that give a value's origin, as in 25.4A."""
    # A flag takes the place of the space, so the next value may touch it.
    places = {*ends}
    line = _FLAG.sub(lambda flag: " " if flag.start() in places else flag[0], line)
    return _LONE_FLAG.sub(" ", line)


def _in_line(line: str, ends: Sequence[int]) -> set[int]:
    """The columns after the first that hold one number where it belongs, if most of them do."""
    spans = enumerate(itertools.pairwise(ends), start=1)
    filled = {i: line[begin : end + 1].ljust(end + 1 - begin) for i, (begin, end) in spans}
    filled = {i: cell for i, cell in filled.items() if _DIGITS.fullmatch(cell[:-1].strip())}
    exact = {i for i, cell in filled.items() if _ALONE.fullmatch(cell)}
    return exact if 2 * len(exact) > len(filled) else set()


def _near_their_names(line: str, ends: Sequence[int]) -> list[str] | None:
    """The cells, if each word is under a name of its own."""
    cells = [""] * len(ends)
    shifted = any(line[end - 1 : end].strip() and line[end : end + 1].strip() for end in ends)
    for word in _WORD.finditer(line):
        column = bisect.bisect_left(ends, word.end() - _OVERHANG)
        if column == len(ends):
            return cells if word.start() > ends[-1] else None
        too_wide = column > 0 and word.start() < ends[column - 1] - 1
        maybe_the_next = word.start() > ends[column] and not shifted
        if cells[column] or too_wide or maybe_the_next:
            return None
        cells[column] = word[0]
    return cells
