"""A result's values, written into a copy of a parameter file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError, listed
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.shares import Knots, normalised, wholes
from plantjax.core.table_layout import TableLayout
from plantjax.problem.parameter_files import ParameterFile, matched
from plantjax.readers.files import read_text
from plantjax.readers.parameter_values import FileValue, Replacement
from plantjax.results.report.words import known


def write_parameter_file(
    summary: Mapping[str, Any],
    knots: pd.DataFrame | None,
    source: str,
    destination: Path,
    levels: Sequence[str],
    force: bool,
) -> list[str]:
    """See `Result.save_parameters`."""
    file = ParameterFile.named(source)
    text, _ = read_text(Path(file.path))
    fitted = _Fitted(summary, knots, levels)
    old = matched(file.read(text), sorted(fitted.names))
    if not old:
        raise InputError(f"{source}: it has none of this result's parameters")
    new = {name: fitted.value(name) for name in old}
    changed = {
        old[name].name: value
        for name, value in new.items()
        if value is not None and _differs(old[name], value)
    }
    copy = file.rewritten(text, changed)
    if destination.exists() and (not force or destination.samefile(file.path)):
        advice = "choose another name" if force else "choose another name, or give force=True"
        raise InputError(f"{destination} exists already; {advice}")
    try:
        destination.write_text(copy, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{destination}: {error.strerror}") from None
    return list(changed)


def _differs(old: FileValue, value: Replacement) -> bool:
    try:
        if isinstance(value, list):
            return value != list(zip(*old.knots(), strict=True))
        return value != old.number()
    except InputError:  # the fit took this value from elsewhere
        return True


class _Fitted:
    """The values that a result has for some levels. The estimates hold only with the fixed ones."""

    def __init__(
        self, summary: Mapping[str, Any], knots: pd.DataFrame | None, levels: Sequence[str]
    ) -> None:
        self.knots, self.levels = knots, levels
        records = summary.get("interpolation_tables", {})
        self.tables = {name: TableLayout.from_record(name, own) for name, own in records.items()}
        settings = summary["config"].get("settings", {})
        self.fixed = {name: own for name, own in settings.items() if isinstance(own, int | float)}
        self.fixed |= {name: row["value"] for name, row in summary["fixed"].items()}
        self.estimates: dict[str, dict[ParameterId, float]] = {}
        for name, row in summary["parameters"].items():
            own = ParameterId.parse(name)
            self.estimates.setdefault(own.parameter, {})[own] = row["estimate"]
        for name, row in summary["fixed"].items():
            if (own := ParameterId.parse(name)).level is not None:
                self.estimates.setdefault(own.parameter, {})[own] = row["value"]
        self.names = {*self.tables, *self.fixed, *self.estimates}

    def value(self, name: str) -> Replacement | None:
        """None for what is read from a column, and so has no one value."""
        if name in self.tables:
            layout = self.tables[name]
            return self._share(layout) if layout.share_of else self._table(layout)
        if name not in self.estimates:
            return self.fixed[name] if known(self.fixed[name]) else None
        options = {
            ", ".join(filter(None, (own.level, own.group))): value
            for own, value in self.estimates[name].items()
        }
        return self._finite(name, options[self._level(name, list(options))])

    def _share(self, layout: TableLayout) -> Knots | None:
        """A share has no one value if another share of its whole has none."""
        [whole] = (own for own in wholes(self.tables.values()) if layout in own)
        if not any(own.parameters for own in whole):
            return self._table(layout)
        tables = {own.name: knots for own in whole if (knots := self._table(own))}
        return normalised(tables)[layout.name] if len(tables) == len(whole) else None

    def _table(self, layout: TableLayout) -> Knots | None:
        if self.estimates.keys().isdisjoint(layout.parameters):
            if not all(known(self.fixed.get(name)) for name in layout.parameters):
                return None
            return list(zip(layout.x, map(float, layout.knots(self.fixed, np)), strict=True))
        if self.knots is None:
            raise InputError(f"{layout.name}: this result has no `knots`; use that of the fit")
        rows = self.knots[self.knots["table"] == layout.name]
        rows = rows[rows["level"] == self._level(layout.name, list(rows["level"].unique()))]
        values = [self._finite(layout.name, value) for value in rows["estimate"]]
        return list(zip(layout.x, values, strict=True))

    def _level(self, name: str, labels: list[str]) -> str:
        """The label that the chosen levels make up."""
        fitting = [
            label
            for label in labels
            if label in self.levels or set(label.split(", ")) <= set(self.levels)
        ]
        if labels == [""] or (len(labels) == 1 and not self.levels):
            return labels[0]
        if len(fitting) != 1:
            raise InputError(f"{name} has several estimates; choose a `level`: {listed(labels)}")
        return fitting[0]

    @staticmethod
    def _finite(name: str, value: float | None) -> float:
        if value is None or not known(value):
            raise InputError(f"the fit has no estimate of {name} to write")
        return value
