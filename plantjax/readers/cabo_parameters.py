"""CABO's parameter files, which the Fortran WOFOST reads.

** a comment
TSUM1  = 650.         ! a remark
SLATB  = 0.00, 0.0020,
         2.00, 0.0020
"""

import re
from collections.abc import Iterator, Mapping

from plantjax.core.exceptions import InputError
from plantjax.readers.parameter_values import FileValue, Replacement, Word, written

_TOKEN = re.compile(
    r"""
    ^[ \t]*\*.*  |  !.*
    | (?P<name>[A-Za-z]\w*)[ \t]*=
    | (?P<quoted>'[^'\n]*'|"[^"\n]*")
    | (?:(?P<repeats>\d{1,3})\*)?(?P<word>[^\s,;!\x1a]+)
    """,
    re.MULTILINE | re.VERBOSE,
)
_LINE_END = re.compile(r"\r\n?")

Token = tuple[re.Match[str], int]  # with its line


def read_cabo(text: str, file: str) -> dict[str, FileValue]:
    values: dict[str, FileValue] = {}
    for (head, line), tokens in _statements(_LINE_END.sub("\n", text), file):
        name = head["name"]
        if name in values:
            raise InputError(f"{file}, line {line}: {name} is already on line {values[name].line}")
        words = [word for token in tokens for word in _words(*token)]
        values[name] = FileValue(name=name, words=words, file=file, line=line)
    return values


def rewrite_cabo(text: str, file: str, replacements: Mapping[str, Replacement]) -> str:
    """The same text, with other values for these names. Its comments stay."""
    text = _LINE_END.sub("\n", text)
    for (head, _), tokens in reversed(list(_statements(text, file))):
        if head["name"] not in replacements:
            continue
        start = tokens[0][0].start() if tokens else head.end()
        end = tokens[-1][0].end() if tokens else head.end()
        margin = " " * (start - text.rfind("\n", 0, start) - 1)
        remarks = re.findall("!.*", text[start:end])
        text = text[:start] + _lines(replacements[head["name"]], margin, remarks) + text[end:]
    return text


def _statements(text: str, file: str) -> Iterator[tuple[Token, list[Token]]]:
    """Each `NAME =`, with the values that follow it."""
    head: Token | None = None
    tokens: list[Token] = []
    line, counted = 1, 0
    for match in _TOKEN.finditer(text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        if match["name"]:
            if head:
                yield head, tokens
            head, tokens = (match, line), []
        elif match.lastgroup and head:
            tokens.append((match, line))
        elif match.lastgroup:
            raise InputError(
                f"{file}, line {line}: expected NAME = value, as in a CABO file, or a comment "
                "after * or !; a YAML file's name must end in .yaml"
            )
    if head:
        yield head, tokens


def _words(match: re.Match[str], line: int) -> list[Word]:
    """`3*0.5` stands for three values."""
    text = match["word"] or match["quoted"][1:-1]
    return [Word(text, line)] * int(match["repeats"] or 1)


def _lines(value: Replacement, margin: str, remarks: list[str]) -> str:
    """A knot on each line, with the old lines' remarks."""
    if not isinstance(value, list):
        return written(value)
    *rows, last = (f"{written(x)}, {written(y)}" for x, y in value)
    padded = [*remarks, *[""] * len(rows)]
    lines = [f"{row},  {remark}".rstrip() for row, remark in zip(rows, padded, strict=False)]
    return f"\n{margin}".join([*lines, last])
