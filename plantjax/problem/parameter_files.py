"""The config's `parameter_files`: which of their values the model takes."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, Self

from plantjax.core.exceptions import InputError, listed
from plantjax.problem.crop_calendars import Calendars, calendar_variety
from plantjax.problem.sources import Sources
from plantjax.readers.cabo_parameters import read_cabo, rewrite_cabo
from plantjax.readers.parameter_values import FileValue, Replacement
from plantjax.readers.pcse_parameters import DefaultVariety, read_pcse, rewrite_pcse

Files = Sequence[dict[str, FileValue]]

_YAML = re.compile(r"(.*\.ya?ml)(?::(.*))?", re.IGNORECASE | re.DOTALL)


class ParameterFile(NamedTuple):
    """A file as the user names it: `ec3.soil`, `site.yaml` or `potato.yaml:Fontane`."""

    path: str
    is_yaml: bool
    variety: str | None

    @classmethod
    def named(cls, name: str) -> Self:
        if found := _YAML.fullmatch(name):
            return cls(path=found[1], is_yaml=True, variety=(found[2] or "").strip() or None)
        return cls(path=name, is_yaml=False, variety=None)

    def read(
        self, text: str, default_variety: DefaultVariety = lambda _: None
    ) -> dict[str, FileValue]:
        if self.is_yaml:
            return read_pcse(text, self.path, self.variety, default_variety)
        return read_cabo(text, self.path)

    def rewritten(self, text: str, replacements: dict[str, Replacement]) -> str:
        if self.is_yaml:
            return rewrite_pcse(text, self.path, self.variety, replacements)
        return rewrite_cabo(text, self.path, replacements)


def matched(values: dict[str, FileValue], names: Collection[str]) -> dict[str, FileValue]:
    """A file's values under the model's names. Case counts only where it tells two apart."""
    unclaimed = {name.casefold(): value for name, value in values.items() if name not in names}
    found = {name: values.get(name) or unclaimed.get(name.casefold()) for name in names}
    return {name: value for name, value in found.items() if value}


def read_parameter_files(
    files: Sequence[str], sources: Sources, calendars: Calendars
) -> list[dict[str, FileValue]]:
    named = [ParameterFile.named(file) for file in files]
    return [
        file.read(sources.text(file.path), partial(calendar_variety, calendars, file.path))
        for file in named
    ]


def merged(files: Files, names: Collection[str]) -> dict[str, FileValue]:
    """Later files override earlier ones. A value that is left empty is not given."""
    pairs = (pair for values in files for pair in matched(values, names).items())
    return {name: value for name, value in pairs if value.words}


def unused_values(
    names: Sequence[str], files: Files, known: Collection[str], declared: Collection[str] = ()
) -> list[str]:
    """A note on what the model lacks. A file of which it takes nothing is refused, unless it has
    one of the `declared` names, which the model would take with other settings.
    """
    unused: dict[str, None] = {}
    for name, values in zip(names, files, strict=True):
        used = {value.name for value in matched(values, known).values()}
        if not (used or matched(values, declared)):
            raise InputError(
                f"{name}: none of its names ({listed(values) or 'there are none'}) is a parameter "
                f"of this model ({listed(known)})"
            )
        unused |= dict.fromkeys(own for own in values if own not in used)
    return [f"In the parameter files, but not in this model: {listed(unused)}."] if unused else []
