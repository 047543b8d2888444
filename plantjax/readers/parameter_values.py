"""One value in a parameter file, of either format. It is checked only if the model asks for it."""

import math
import re
from typing import NamedTuple

from plantjax.core.exceptions import InputError

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eEdD][-+]?\d+)?")  # Fortran's exponent may be D


class Word(NamedTuple):
    text: str
    line: int


class FileValue(NamedTuple):
    """A name with its words: one for a number, and x, y, x, y, … for a table."""

    name: str
    words: list[Word]
    file: str
    line: int

    @property
    def source(self) -> str:
        return f"{self.file}, line {self.line}"

    def number(self) -> float:
        if len(self.words) != 1:
            cause = f"the model takes one number, but there are {len(self.words)}"
            raise self._fault(self.line, f"{cause} (the decimal mark is a point)")
        return self._parsed(self.words[0])

    def setting(self, default: object) -> object:
        """The value for a setting, of the type of its default where that is plain."""
        if isinstance(default, str) and len(self.words) == 1:
            return self.words[0].text
        if isinstance(default, bool) and self.words[0].text.lower() in ("true", "false"):
            return self.words[0].text.lower() == "true"
        value = self.number()
        if not isinstance(default, int):
            return value
        if value % 1:
            raise self._fault(self.line, f"the model takes a whole number, not {value:g}")
        return type(default)(value)

    def knots(self) -> tuple[list[float], list[float]]:
        """A table's x and y, less any zeros that pad it to a fixed length."""
        numbers = [self._parsed(word) for word in self.words]
        if len(numbers) % 2:
            cause = f"a table is pairs of x and y, but the count of numbers is {len(numbers)}"
            raise self._fault(self.line, cause)
        x, y = numbers[::2], numbers[1::2]
        for knot in range(1, len(x)):
            if x[knot] > x[knot - 1]:
                continue
            if not any(numbers[2 * knot :]):
                return x[:knot], y[:knot]
            cause = f"x must increase, but {x[knot]:g} comes after {x[knot - 1]:g}"
            raise self._fault(self.words[2 * knot].line, cause)
        return x, y

    def _parsed(self, word: Word) -> float:
        is_number = _NUMBER.fullmatch(word.text)
        value = float(word.text.lower().replace("d", "e")) if is_number else math.nan
        if not math.isfinite(value):
            raise self._fault(word.line, f"{word.text!r} is not a number")
        return value

    def _fault(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.file}, line {line}: {self.name}: {cause}")


Replacement = float | list[tuple[float, float]]
"""A new value: a number, or a table's knots."""


def written(number: float) -> str:
    """Digits that read back exactly, always with a point: YAML 1.1 takes 1e-05 for text."""
    digits, mark, exponent = repr(float(number)).partition("e")
    return f"{digits if '.' in digits else digits + '.0'}{mark}{exponent}"
