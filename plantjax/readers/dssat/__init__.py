"""DSSAT's files, each recognised by its `*` sections and its `@` rows of names."""

import re
from functools import partial
from pathlib import Path
from typing import NoReturn

from plantjax.core.exceptions import InputError
from plantjax.readers.dssat.experiment import read_experiment
from plantjax.readers.dssat.series import read_observations, read_simulated
from plantjax.readers.dssat.summary import read_summary
from plantjax.readers.dssat.weather import read_weather
from plantjax.readers.tables import Table

_TEXT = re.compile(rb"^ *(@ *(DATE|TRNO|YEAR)[ \t]|\*TREAT)", re.MULTILINE | re.IGNORECASE)


def without_padding(content: bytes) -> bytes:
    """A DSSAT file less the NULs that old editors padded it with; any other file as it is."""
    if b"\0" in content and _TEXT.search(content[:50_000]):
        return content.rstrip(b"\0\x1a").replace(b"\0", b" ")
    return content


def _refuse(kind: str, text: str, path: Path) -> NoReturn:
    raise InputError(
        f"{path}: this is a DSSAT {kind}, which plantjax does not read as a table. It reads an "
        "experiment (such as .MZX) with its soil, its observations (.MZT, .MZA) and weather (.WTH)"
    )


def _read_dated(text: str, path: Path) -> Table:
    """A T file, or else an A file that gives the date of its harvest."""
    is_summary = re.fullmatch(r"\.\w\wA", path.suffix, re.IGNORECASE)
    return read_summary(text, path) if is_summary else read_observations(text, path)


READERS = tuple(
    (re.compile(pattern, re.MULTILINE | re.IGNORECASE), read)
    for pattern, read in (
        (r"^\*TREAT.*\n(?: *!.*\n)* *@ *N\b", read_experiment),
        (r"^ *@ *TRNO[ \t](?:.*[ \t])?DATE\b", _read_dated),
        (r"^ *@ *YEAR +DOY +DAS\b", read_simulated),
        (r"^ *@ *(?:DATE|YEAR +DOY)[ \t]", read_weather),
        (r"^ *@ *TRNO[ \t]", read_summary),
        (r"^ *@ *RUNN?O?[ \t]", partial(_refuse, "summary of simulations")),
        (r"^\*SOILS\b|^@ *SLB[ \t]", partial(_refuse, "soil file")),
        (r"^@ *(?:VAR|ECO)#", partial(_refuse, "file of cultivars or ecotypes")),
        (r"^\*CLIMATE\b.*\n(?:!.*\n)*@", partial(_refuse, "file of monthly climate")),
    )
)
"""A pattern that the head of a file has, and the reader of such files."""
